"""8-bit matrix products on oneDNN, with a scale per weight row and per input row, so that rows are independent."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...memory_hierarchy.models.linear import Linear, PackedLinear, make_probe_tensor, probe_operator

SPREAD_BLOCK = 32

# Adding 1.5 x 2^23 to a small float rounds it into the low bits. The extra 128 gives the kernel's unsigned input.
_ROUNDING_BIAS = torch.tensor(1.5 * 2**23 + 128)
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.int64)


def rotate_channels(x: Tensor) -> Tensor:
    """An orthogonal map of the last axis that spreads each channel over all: random signs, then a Hartley transform."""
    spectrum = torch.fft.fft(x * _get_random_signs(x.shape[-1]), norm="ortho")
    return spectrum.real - spectrum.imag


class Int8Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None, spread_input: bool = False) -> None:
        """`spread_input` rotates input blocks at run time, where the rotation cannot be folded into earlier weights."""
        self._block_size = math.gcd(weight.shape[1], SPREAD_BLOCK)
        self._input_rotation = None
        if spread_input:
            self._input_rotation = PackedLinear(rotate_channels(torch.eye(self._block_size)).t().contiguous())
            weight = self._input_rotation(weight.reshape(-1, self._block_size)).view(weight.shape)
        has_onednn = _probe_onednn()
        scales = weight.abs().amax(1).clamp_(min=1e-30) / (_detect_weight_limit() if has_onednn else 127)
        self._matmul = (_pack_onednn if has_onednn else _pack_float32)((weight / scales[:, None]).round_(), scales)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self._input_rotation is not None:
            x = self._input_rotation(x.view(-1, self._block_size)).view(x.shape)
        input_scales = x.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(127)
        quantized_values = (x / input_scales).add_(_ROUNDING_BIAS).view(torch.int32).to(torch.uint8)
        y = self._matmul(quantized_values).mul_(input_scales)
        return y if self._bias is None else y.add_(self._bias)


def _pack_onednn(integer_weight: Tensor, scales: Tensor) -> Linear:
    """The function `(x - 128) @ integer_weight.T * scales`, for uint8 `x`."""
    weight = torch.ops.onednn.qlinear_prepack(
        integer_weight.to(torch.int8).contiguous(), [128, integer_weight.shape[1]]
    )
    offsets = -128 * integer_weight.sum(1) * scales
    return lambda x: torch.ops.onednn.qlinear_pointwise.default(
        x, 1.0, 0, weight, scales, _NO_ZERO_POINT, offsets, 1.0, 0, torch.float32, "none", [], ""
    )


def _pack_float32(integer_weight: Tensor, scales: Tensor) -> Linear:
    """`_pack_onednn` on public operators. Integer sums below 2^24 are exact in any order, so rows stay independent."""
    return lambda x: linear(x.float().sub_(128), integer_weight).mul_(scales)


@cache
def _probe_onednn() -> bool:
    """Uses 7-bit weights, which no processor overflows."""
    weight = make_probe_tensor(64, 64, seed=0).mul_(30).round_().clamp_(-63, 63)
    x = make_probe_tensor(8, 64, seed=1).mul_(60).add_(128).clamp_(0, 255).to(torch.uint8)
    scales = make_probe_tensor(64, seed=2).exp_()
    return probe_operator(
        "onednn.qlinear_pointwise",
        lambda: [_pack_onednn(weight, scales)(x)],
        lambda: [_pack_float32(weight, scales)(x)],
    )


@cache
def _detect_weight_limit() -> int:
    """Processors without VNNI add pairs of products in 16 bits, which only 7-bit weights never overflow."""
    sums = _pack_onednn(torch.full((64, 64), 127.0), torch.ones(64))(torch.full((8, 64), 255, dtype=torch.uint8))
    return 127 if bool((sums == 64 * 127 * 127).all()) else 63


@cache
def _get_random_signs(size: int) -> Tensor:
    return torch.randint(2, (size,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
