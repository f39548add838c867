"""Attention kernels for span batches. `FusedKernel` handles every case; the others are faster in float32 on a CPU."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ...memory_hierarchy.models.linear import HAS_ONEDNN, apply_frozen_linear
from .attention_operator import select_attention_operator
from .prefix_tree import Indices
from .spans import Span, batch_spans

MAX_GATHERED_KEYS = {"cpu": 2048, "cuda": 1 << 16}
"""Keys gathered per call. On a CPU they should still be in the CPU cache when the kernel reads them."""
MATMUL_MIN_ROWS, MATMUL_MIN_PAIRS = 64, 12_000
"""The minimum query count and query-key pair count at which a span gets its own `MatmulKernel`."""
MATMUL_TILE_SCORES = 1 << 19
"""The size of one score tile, in elements."""

_LOG2_E = math.log2(math.e)

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta state")


@dataclass(frozen=True, slots=True)
class HeadLayout:
    query_count: int
    kv_count: int
    size: int

    @property
    def group_size(self) -> int:
        """Query heads per KV head."""
        return self.query_count // self.kv_count

    @property
    def total_count(self) -> int:
        """A row of the fused projection holds the query heads, then the key heads, then the value heads."""
        return self.query_count + 2 * self.kv_count


class AttentionKernel(Protocol):
    query_indices: Indices
    """Indices of the head vectors that it reads from the step's projection, in order; negative for padding."""

    def __call__(self, queries: Tensor, vectors: Tensor, needs_merge: bool) -> tuple[Tensor, Tensor]:
        """Each query's output and, if `needs_merge`, its log-sum-exp. `vectors` is a layer's KV cache as a matrix."""
        ...


def choose_kernels(spans: Sequence[Span], heads: HeadLayout, kv_cache: Tensor) -> list[AttentionKernel]:
    is_cpu_float32 = kv_cache.is_cpu and kv_cache.dtype == torch.float32
    kernels: list[AttentionKernel] = []
    small_spans = []
    for span in spans:
        row_count = len(span.rows)
        if (
            is_cpu_float32
            and HAS_ONEDNN
            and row_count >= MATMUL_MIN_ROWS
            and row_count * len(span.slots) >= MATMUL_MIN_PAIRS
        ):
            kernels.append(MatmulKernel(span, heads, kv_cache))
        else:
            small_spans.append(span)
    max_keys = MAX_GATHERED_KEYS[kv_cache.device.type]
    for batch in batch_spans(small_spans):
        if is_cpu_float32 and len(batch[0].rows) == 1:
            kernels.append(InPlaceKernel(batch, heads, kv_cache))
        else:
            spans_per_call = max(1, max_keys // len(batch[0].slots))
            kernels += [
                FusedKernel(batch[start : start + spans_per_call], heads, kv_cache)
                for start in range(0, len(batch), spans_per_call)
            ]
    return kernels


class FusedKernel:
    """Gathers the keys, and calls torch's fused attention. A group's query heads become rows over one KV head."""

    def __init__(self, spans: Sequence[Span], heads: HeadLayout, kv_cache: Tensor) -> None:
        slots, lengths = _pad_slots(spans, 1 if kv_cache.is_cpu else 16)  # CUDA requires aligned mask rows.
        rows = np.full((len(spans), max(len(span.rows) for span in spans)), -1)
        for padded_rows, span in zip(rows, spans, strict=True):
            padded_rows[: len(span.rows)] = span.rows
        head_indices = np.arange(heads.query_count).reshape(heads.kv_count, heads.group_size).T
        self.query_indices = (rows[:, :, None, None] * heads.total_count + head_indices).ravel()
        self._query_shape = (len(spans), -1, heads.kv_count, heads.size)
        self._gather_kv = _KvGather(slots, kv_cache)
        self._apply_attention = select_attention_operator(kv_cache.device, kv_cache.dtype, heads.size)
        limits = lengths[:, None]
        if spans[0].causal:
            later_row_counts = (rows >= 0).sum(1, keepdims=True) - 1 - np.arange(rows.shape[1])
            limits = (limits - np.maximum(later_row_counts, 0)).repeat(heads.group_size, axis=1)
        is_visible = np.arange(slots.shape[1]) < limits[:, None, :, None]
        self._mask = None if is_visible.all() else build_additive_mask(is_visible, kv_cache.dtype, kv_cache.device)

    def __call__(self, queries: Tensor, vectors: Tensor, needs_merge: bool) -> tuple[Tensor, Tensor]:
        queries = queries.view(self._query_shape).transpose(1, 2)
        keys, values = self._gather_kv(vectors).chunk(2, 1)
        output, log_sum = self._apply_attention(queries, keys, values, self._mask)
        return output.transpose(1, 2).flatten(0, 2), log_sum.transpose(1, 2).flatten()


class MatmulKernel:
    """For many queries on the same keys: two matrix products on oneDNN, which is faster than `FusedKernel`'s BLAS."""

    def __init__(self, span: Span, heads: HeadLayout, kv_cache: Tensor) -> None:
        head_indices = np.arange(heads.query_count).reshape(heads.kv_count, 1, heads.group_size)
        self.query_indices = (np.array(span.rows)[:, None] * heads.total_count + head_indices).ravel()
        self._gather_kv = _KvGather(span.slots[None], kv_cache)
        self._tile_rows = max(MATMUL_TILE_SCORES // len(span.slots), MATMUL_MIN_ROWS)
        self._mask = None
        if span.causal:
            is_visible = np.tri(len(span.rows), dtype=bool).repeat(heads.group_size, axis=0)
            self._mask = build_additive_mask(is_visible, kv_cache.dtype, kv_cache.device)

    def __call__(self, queries: Tensor, vectors: Tensor, needs_merge: bool) -> tuple[Tensor, Tensor]:
        keys, values = self._gather_kv(vectors)[0].chunk(2)
        outputs, max_scores, sums = [], [], []
        for head_queries, head_keys, head_values in zip(queries.chunk(len(keys)), keys, values.mT, strict=True):
            for start in range(0, len(head_queries), self._tile_rows):
                scores = apply_frozen_linear(head_queries[start : start + self._tile_rows], head_keys)
                if self._mask is not None:
                    scores[:, -self._mask.shape[1] :].add_(self._mask[start : start + self._tile_rows])
                max_score = scores.amax(1, keepdim=True).mul_(-_LOG2_E)
                weights = torch.add(max_score, scores, alpha=_LOG2_E, out=scores).exp2_()  # Much faster than exp.
                outputs.append(apply_frozen_linear(weights, head_values))
                max_scores.append(max_score)
                sums.append(weights.sum(1, keepdim=True))
        total = torch.cat(sums)
        return torch.cat(outputs).div_(total), total.log().sub_(torch.cat(max_scores), alpha=1 / _LOG2_E).view(-1)


class InPlaceKernel:
    """For keys that only one query reads, where a copy would cost as much as the attention.

    The scores are a sampled matrix product with the whole KV cache, and the output is a weighted `embedding_bag`.
    """

    def __init__(self, spans: Sequence[Span], heads: HeadLayout, kv_cache: Tensor) -> None:
        slots, lengths = _pad_slots(spans, 1)
        head_indices, capacity = np.arange(heads.query_count), kv_cache.shape[-2]
        self.query_indices = (
            np.array([span.rows[0] for span in spans])[:, None] * heads.total_count + head_indices
        ).ravel()
        keys = torch.from_numpy((slots[:, None, :] + (head_indices // heads.group_size * capacity)[:, None]).ravel())
        bounds = torch.arange(0, len(keys) + 1, slots.shape[1])
        self._values, self._offsets = keys + heads.kv_count * capacity, bounds[:-1]
        size = (len(self.query_indices), 2 * heads.kv_count * capacity)
        self._pattern = torch.sparse_csr_tensor(bounds, keys, torch.zeros(len(keys)), size, check_invariants=False)
        self._scores = self._pattern.values().view(len(spans), heads.query_count, -1)
        is_visible = np.arange(slots.shape[1]) < lengths[:, None, None]
        self._mask = None if is_visible.all() else build_additive_mask(is_visible, kv_cache.dtype, kv_cache.device)

    def __call__(self, queries: Tensor, vectors: Tensor, needs_merge: bool) -> tuple[Tensor, Tensor]:
        scores = self._scores.zero_()
        torch.sparse.sampled_addmm(self._pattern, queries, vectors.t(), beta=0.0, out=self._pattern)
        if self._mask is not None:
            scores += self._mask
        weights = scores.softmax(-1)
        output = torch.embedding_bag(vectors, self._values, self._offsets, per_sample_weights=weights.view(-1))[0]
        # The log-sum-exp is derived from the softmax's maximum, with no second exponential.
        return output, scores.amax(-1).sub_(weights.amax(-1).log_()).view(-1) if needs_merge else scores


class _KvGather:
    """[spans, keys] slots -> [spans, key heads then value heads, keys, size]. One contiguous range is not copied."""

    def __init__(self, slots: Indices, kv_cache: Tensor) -> None:
        _, planes, capacity, size = kv_cache.shape
        self._shape = (len(slots), planes, -1, size)
        self._slot_range = slice(int(slots[0, 0]), int(slots[0, -1]) + 1)
        self._rows = None
        if len(slots) > 1 or (np.diff(slots[0]) != 1).any():
            rows = slots[:, None, :] + capacity * np.arange(planes)[:, None]
            self._rows = torch.from_numpy(rows.ravel()).to(kv_cache.device)

    def __call__(self, vectors: Tensor) -> Tensor:
        if self._rows is None:
            return vectors.view(self._shape)[:, :, self._slot_range]
        return vectors.index_select(0, self._rows).view(self._shape)


def build_additive_mask(is_visible: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.from_numpy(np.where(is_visible, np.float32(0), np.float32(-np.inf))).to(device, dtype)


def _pad_slots(spans: Sequence[Span], multiple: int) -> tuple[Indices, Indices]:
    """Pads each span with its last slot: any other slot may contain NaN, which an additive mask does not remove."""
    lengths = np.array([len(span.slots) for span in spans])
    columns = np.arange(math.ceil(lengths.max() / multiple) * multiple)
    starts = np.cumsum(lengths) - lengths
    slots = np.concatenate([span.slots for span in spans])
    return slots[starts[:, None] + np.minimum(columns, lengths[:, None] - 1)], lengths
