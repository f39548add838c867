"""Matrix products with frozen weights, on the fastest kernels that torch has for each case.

torch dispatches float32 CPU matmuls to MKL, which reaches half the peak throughput of an AMD processor. oneDNN, also
bundled with torch, selects kernels by instruction set rather than by vendor. These kernels are private
operators, so each is used only after `probe_operator` has compared it with a public one.
"""

import logging
import os
import platform
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

type Linear = Callable[[Tensor], Tensor]

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
# With AVX2 alone, MKL is as fast on a weight that is not packed, and faster on a transposed one.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"

# oneDNN and torch's wrapper of it each cache generated code for 1,024 shapes, up to 0.5 GB with varied batch sizes.
# One step uses a few dozen shapes. Both read their capacity at the first matmul.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def probe_operator[Result: Sequence[Tensor]](
    name: str, run_private: Callable[[], Result], run_public: Callable[[], Result], tolerance: float = 1e-4
) -> bool:
    """Whether a private torch operator runs, and matches the public one within a relative error of `tolerance`.

    Logs a warning if not. Callers cache the result, so that each process probes an operator once.
    """
    try:
        with torch.inference_mode():
            for actual, expected in zip(run_private(), run_public(), strict=True):
                if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                    raise TypeError(f"got {actual.dtype} {actual.shape}, expected {expected.dtype} {expected.shape}")
                if not (error := float((actual - expected).norm() / expected.norm())) <= tolerance:
                    raise ArithmeticError(f"its relative error is {error:.2g}, expected at most {tolerance:g}")
    except Exception as error:  # A missing operator, a changed schema and a missing kernel raise different types.
        logging.getLogger(__name__).warning(
            f"torch's private operator {name} failed its probe ({type(error).__name__}: {error}), so a slower public "
            "one is used. Install the torch version that latenthive requires."
        )
        return False
    return True


def make_probe_tensor(*shape: int, seed: int) -> Tensor:
    """Standard normal float32 values on the CPU. Leaves the global random state unchanged."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def optimize_linear_layers[M: nn.Module](model: M) -> M:
    """Moves a model's frozen linear layers to oneDNN, in place. They stay `nn.Linear`s over the same weights."""
    for module in model.modules():
        if type(module) is nn.Linear and _is_frozen(module) and _can_use_onednn(module.weight):
            module.__class__ = FrozenLinear
    return model


def apply_frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a `weight` and `bias` that need no gradient. Gradients still propagate to `x`."""
    if not _can_use_onednn(weight) or x.numel() == 0:
        return nn.functional.linear(x, weight, bias)
    if x.requires_grad and torch.is_grad_enabled():
        # Reshaped outside the custom function: autograd forbids in-place changes to a view created inside one.
        rows: Any = _FrozenLinearFunction.apply(x.reshape(-1, x.shape[-1]), weight, bias)
        return rows.view(*x.shape[:-1], -1)
    return _apply_onednn_linear(x, weight, bias)


class FrozenLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return apply_frozen_linear(input, self.weight, self.bias) if _is_frozen(self) else super().forward(input)


class PackedLinear:
    """Inference only: stores the weight in the kernel's packed layout, which speeds up small batches the most.

    Most checkpoints are published in 16 bits. Such a weight stays in float16 and is upcast in registers: the same
    float32 arithmetic, with half the memory traffic.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._matmul: Linear = partial(nn.functional.linear, weight=weight, bias=bias)
        if not _is_onednn_compatible(weight):
            return
        if torch.backends.quantized.engine in ("x86", "fbgemm") and _fits_float16(weight) and _probe_float16_packing():
            self._matmul = _pack_float16(weight, bias)
        elif _probe_onednn_packing():
            self._matmul = _pack_onednn(weight, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matmul(x)


class _FrozenLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _apply_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return apply_frozen_linear(gradients[0], weight.t()), None, None


def _apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _pack_float16(weight: Tensor, bias: Tensor | None) -> Linear:
    packed_weight = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16.default(x, packed_weight)


def _pack_onednn(weight: Tensor, bias: Tensor | None) -> Linear:
    return partial(_apply_onednn_linear, weight=torch.ops.mkldnn._reorder_linear_weight(weight, 128), bias=bias)


@cache
def _probe_onednn_linear() -> bool:
    return _probe_linear("mkldnn._linear_pointwise", _apply_onednn_linear)


@cache
def _probe_onednn_packing() -> bool:
    return _probe_linear("mkldnn._reorder_linear_weight", lambda x, weight, bias: _pack_onednn(weight, bias)(x))


@cache
def _probe_float16_packing() -> bool:
    return _probe_linear("quantized.linear_dynamic_fp16", lambda x, weight, bias: _pack_float16(weight, bias)(x))


def _probe_linear(name: str, apply_linear: Callable[[Tensor, Tensor, Tensor], Tensor]) -> bool:
    weight = make_probe_tensor(24, 32, seed=0).half().float()
    arguments = make_probe_tensor(3, 32, seed=1), weight, make_probe_tensor(24, seed=2)
    return probe_operator(name, lambda: [apply_linear(*arguments)], lambda: [nn.functional.linear(*arguments)])


def _can_use_onednn(weight: Tensor) -> bool:
    """Whether oneDNN works, and is faster than `F.linear`, on a `weight` that is not packed."""
    return _HAS_AVX512 and _is_onednn_compatible(weight) and _probe_onednn_linear()


def _is_onednn_compatible(weight: Tensor) -> bool:
    return HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32


def _fits_float16(weight: Tensor) -> bool:
    """Whether the error of casting `weight` to float16 is within float32's rounding error."""
    return bool(weight.half().float().sub_(weight).norm() <= 2**-24 * weight.norm())


def _is_frozen(linear: nn.Linear) -> bool:
    return not (linear.weight.requires_grad or (linear.bias is not None and linear.bias.requires_grad))
