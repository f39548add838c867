"""Attention over the KV cache: one kernel per batch of spans, merged by their log-sum-exps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .kernels import HeadLayout, build_additive_mask, choose_kernels
from .prefix_tree import Indices
from .scheduler import Chunk
from .spans import find_spans


class Attention:
    """Constructed once per step, and called for each layer."""

    def __init__(self, chunks: Sequence[Chunk], heads: HeadLayout, kv_cache: Tensor) -> None:
        spans, device = find_spans(chunks), kv_cache.device
        self.pair_count = sum(len(span.rows) * len(span.slots) for span in spans)
        self._heads = heads
        self._kernels = choose_kernels(spans, heads, kv_cache)
        self._query_counts = [len(kernel.query_indices) for kernel in self._kernels]
        queries = np.concatenate([kernel.query_indices for kernel in self._kernels])
        self._query_indices = torch.from_numpy(np.maximum(queries, 0)).to(device)
        result_indices, is_valid = _group_results_by_query(queries)
        self._needs_merge = len(result_indices) > 1
        self._result_indices = torch.from_numpy(result_indices).to(device)
        self._padding_mask = build_additive_mask(is_valid, torch.float32, device)
        self._bag_indices = self._result_indices.t().flatten()
        self._offsets = torch.arange(0, result_indices.size, len(result_indices), device=device)

    def __call__(self, projected: Tensor, kv_cache: Tensor) -> Tensor:
        """[rows, heads, size] with scaled queries, and one layer's KV cache -> [rows, query heads x size]."""
        size = self._heads.size
        queries = projected.view(-1, size).index_select(0, self._query_indices).split_with_sizes(self._query_counts)
        vectors = kv_cache.view(-1, size)
        results = [
            kernel(kernel_queries, vectors, self._needs_merge)
            for kernel, kernel_queries in zip(self._kernels, queries, strict=True)
        ]
        outputs = torch.cat([output for output, _ in results])
        if self._needs_merge:
            log_sums = torch.cat([log_sum for _, log_sum in results]).take(self._result_indices)
            merge_weights = log_sums.add_(self._padding_mask).softmax(0).t().flatten().to(outputs.dtype)
            merged = torch.embedding_bag(outputs, self._bag_indices, self._offsets, per_sample_weights=merge_weights)[0]
        else:
            merged = outputs.index_select(0, self._bag_indices)
        return merged.view(-1, self._heads.query_count * size)


def _group_results_by_query(queries: Indices) -> tuple[Indices, np.ndarray]:
    """The indices of each query's results, and a mask of the valid entries. Both are [max results, queries]."""
    order = np.argsort(queries, kind="stable")[np.count_nonzero(queries < 0) :]
    starts = np.flatnonzero(np.diff(queries[order], prepend=-1))
    counts = np.diff(starts, append=len(order))
    rank = np.arange(counts.max())[:, None]
    return order[starts + np.minimum(rank, counts - 1)], rank < counts
