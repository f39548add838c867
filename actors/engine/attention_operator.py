"""Scaled dot-product attention that also returns each query's log-sum-exp, which torch's public function does not."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ...memory_hierarchy.models.linear import make_probe_tensor, probe_operator

type AttentionOperator = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""Scaled queries, keys and values, each [batch, heads, rows, size], and an additive mask -> output, log-sum-exp."""

MAX_SCORES = 1 << 24
"""The number of attention scores that the public operators hold at once."""


@cache
def select_attention_operator(device: torch.device, dtype: torch.dtype, head_size: int) -> AttentionOperator:
    """torch's private fused operator for `device` if it passes its probe, and otherwise public operators."""
    name, operator = (
        ("aten._scaled_dot_product_flash_attention_for_cpu", _apply_cpu_attention)
        if device.type == "cpu"
        else ("aten._scaled_dot_product_efficient_attention", _apply_cuda_attention)
    )
    queries = make_probe_tensor(2, 5, 2, head_size, seed=0).div_(head_size**0.5).to(device, dtype).transpose(1, 2)
    keys, values = make_probe_tensor(2, 4, 16, head_size, seed=1).to(device, dtype).chunk(2, 1)
    causal_mask = torch.full((2, 1, 5, 16), -torch.inf, device=device, dtype=dtype).triu(8)
    arguments = queries, keys, values, causal_mask
    tolerance = 1e-4 if dtype == torch.float32 else 0.03
    is_usable = probe_operator(
        name, lambda: operator(*arguments), lambda: _apply_public_attention(*arguments), tolerance
    )
    return operator if is_usable else _apply_public_attention


def _apply_cpu_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
        queries, keys, values, attn_mask=mask, scale=1.0
    )


def _apply_cuda_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    mask = None if mask is None else mask.expand(*queries.shape[:3], -1)
    output, log_sum, *_ = torch.ops.aten._scaled_dot_product_efficient_attention.default(
        queries, keys, values, mask, True, scale=1.0
    )
    return output, log_sum[:, :, : queries.shape[2]]


def _apply_public_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    row_count, tile_rows = queries.shape[2], max(1, MAX_SCORES // keys.shape[:3].numel())
    keys, values = keys.float(), values.float()
    outputs, log_sums = [], []
    for start in range(0, row_count, tile_rows):
        rows = slice(start, start + tile_rows)
        scores = queries[:, :, rows].float() @ keys.mT
        if mask is not None:
            scores += mask.expand(-1, -1, row_count, -1)[:, :, rows]
        outputs.append(scores.softmax(-1) @ values)
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs, 2).to(queries.dtype), torch.cat(log_sums, 2)
