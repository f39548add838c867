"""The fp32 vectors of an index. Every score that a search returns is computed from these."""

from collections.abc import Iterator

import faiss
import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]
CandidatePairs = tuple[Ids, Ids]
"""Candidates as two parallel arrays: the query's index in its batch, and the entry's row position."""

_compute_inner_products = faiss.pairwise_indexed_inner_product  # pyright: ignore[reportAttributeAccessIssue]
_MAX_SCORES_PER_BATCH = 1 << 24
_MAX_TILED_QUERIES = 8
_TILE_BYTES = 256 << 10  # Fits in a core's L2 cache.
_ROUNDING_TOLERANCE = 1e-5  # A matrix product rounds differently from one batch shape to the next.


class VectorRows:
    """Vectors in id order. A removed row is zeroed immediately, and its space is reclaimed later. Not thread-safe."""

    def __init__(self, dimensions: int, capacity: int = 0) -> None:
        self._ids = np.empty(capacity, np.int64)
        self._vectors = np.empty((capacity, dimensions), np.float32)
        self._is_live = np.empty(capacity, np.bool_)
        self._used_count = 0
        self._live_count = 0

    def __len__(self) -> int:
        return self._live_count

    @property
    def ids(self) -> Ids:
        """The id at each position, removed rows included."""
        return self._ids[: self._used_count]

    def append(self, ids: Ids, vectors: Floats) -> None:
        if self._used_count + len(ids) > len(self._ids):
            self._reallocate_arrays(2 * self._live_count + len(ids))
        new_slice = slice(self._used_count, self._used_count + len(ids))
        self._ids[new_slice], self._vectors[new_slice], self._is_live[new_slice] = ids, vectors, True
        self._used_count += len(ids)
        self._live_count += len(ids)

    def remove(self, ids: Ids) -> None:
        positions = self.find_positions(np.unique(ids))
        positions = positions[positions >= 0]
        self._is_live[positions], self._vectors[positions] = False, 0
        self._live_count -= len(positions)
        if self._live_count < self._used_count // 2:
            self._reallocate_arrays(2 * self._live_count)

    def find_positions(self, ids: Ids) -> Ids:
        """The position of each id; -1 if it is unknown or removed."""
        if not self._used_count:
            return np.full(ids.shape, -1, np.int64)
        positions = np.minimum(np.searchsorted(self.ids, ids), self._used_count - 1)
        return np.where((self._ids[positions] == ids) & self._is_live[positions], positions, -1)

    def get_vectors(self, ids: Ids) -> Floats:
        return self._vectors[self.find_positions(ids)]

    def find_first_position_after(self, last_id: int) -> int:
        return int(np.searchsorted(self.ids, last_id, side="right"))

    def count_rows_after(self, last_id: int) -> int:
        return int(np.count_nonzero(self._is_live[self.find_first_position_after(last_id) : self._used_count]))

    def sample_vectors(self, size: int) -> Floats:
        """Live vectors in a seeded random order."""
        live_positions = np.flatnonzero(self._is_live[: self._used_count])
        return self._vectors[
            np.random.default_rng(len(live_positions)).choice(
                live_positions, min(size, len(live_positions)), replace=False
            )
        ]

    def iter_chunks(self, size: int, after_id: int = -1) -> Iterator[tuple[Ids, Floats]]:
        """Copies of the live rows whose ids are above `after_id`."""
        for start in range(self.find_first_position_after(after_id), self._used_count, size):
            positions = start + np.flatnonzero(self._is_live[start : min(start + size, self._used_count)])
            if len(positions):
                yield self._ids[positions], self._vectors[positions]

    def make_view(self, last_id: int | None = None) -> VectorRows:
        """A view for another thread to read. It shares the vectors, so a row removed later reads as zeros."""
        view = VectorRows(self._vectors.shape[1])
        view._used_count = self._used_count if last_id is None else self.find_first_position_after(last_id)
        view._ids, view._vectors, view._is_live = self._ids, self._vectors, self._is_live[: view._used_count].copy()
        view._live_count = int(np.count_nonzero(view._is_live))
        return view

    def scan_candidates(self, queries: Floats, k: int, start: int = 0) -> CandidatePairs:
        """For each query, a few live rows from `start` on, among them the k best and whatever ties with those."""
        vectors = self._vectors[start : self._used_count]
        removed_positions = np.flatnonzero(~self._is_live[start : self._used_count]) if len(queries) else ()
        k = min(k, len(vectors) - len(removed_positions))
        if not k or not len(queries):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        batch_size = max(1, _MAX_SCORES_PER_BATCH // len(vectors))
        flat_indices = []
        for batch_start in range(0, len(queries), batch_size):
            scores = _compute_score_matrix(queries[batch_start : batch_start + batch_size], vectors)
            scores[:, removed_positions] = -np.inf
            flat_indices.append(
                batch_start * len(vectors) + np.flatnonzero(scores >= _compute_score_threshold(scores, k))
            )
        query_indices, positions = np.divmod(np.concatenate(flat_indices), len(vectors))
        return query_indices, start + positions

    def compute_scores(self, queries: Floats, positions: Ids) -> Floats:
        """The score of each query at each of its `positions`, [queries, width]; -inf at a position of -1."""
        query_indices = np.repeat(np.arange(len(queries)), positions.shape[1])
        scores = self._score_pairs(queries, query_indices, np.maximum(positions, 0).ravel())
        return np.where(positions >= 0, scores.reshape(positions.shape), -np.inf)

    def select_top_k(self, queries: Floats, candidates: CandidatePairs, k: int) -> tuple[Floats, Ids]:
        """Scores the candidates one by one, so that a score does not depend on the batch. Ties go to the newest."""
        query_indices, positions = candidates
        scores = self._score_pairs(queries, query_indices, positions)
        order = np.lexsort((-positions, -scores, query_indices))
        query_indices = query_indices[order]
        rank = np.arange(len(query_indices)) - np.searchsorted(query_indices, np.arange(len(queries)))[query_indices]
        is_top_k = rank < k
        top_scores = np.full((len(queries), k), -np.inf, np.float32)
        top_ids = np.full((len(queries), k), -1, np.int64)
        top_scores[query_indices[is_top_k], rank[is_top_k]] = scores[order[is_top_k]]
        top_ids[query_indices[is_top_k], rank[is_top_k]] = self._ids[positions[order[is_top_k]]]
        return top_scores, top_ids

    def _score_pairs(self, queries: Floats, query_indices: Ids, positions: Ids) -> Floats:
        scores = np.empty(len(query_indices), np.float32)
        arrays = [np.ascontiguousarray(array) for array in (queries, query_indices, self._vectors, positions, scores)]
        _compute_inner_products(queries.shape[1], len(query_indices), *map(faiss.swig_ptr, arrays))
        return scores

    def _reallocate_arrays(self, capacity: int) -> None:
        """Copies the live rows into new arrays, which leaves frozen views intact. Spare capacity is never touched."""
        resized_rows = VectorRows(self._vectors.shape[1], capacity)
        for ids, vectors in self.iter_chunks(4096):
            resized_rows.append(ids, vectors)
        self._ids = resized_rows._ids
        self._vectors = resized_rows._vectors
        self._is_live = resized_rows._is_live
        self._used_count = resized_rows._used_count


def _compute_score_matrix(queries: Floats, vectors: Floats) -> Floats:
    """[queries, vectors]. A matrix product first copies `vectors`, which for a few queries doubles its cost."""
    if not 1 < len(queries) <= _MAX_TILED_QUERIES:
        return queries @ vectors.T
    scores = np.empty((len(queries), len(vectors)), np.float32)
    tile_rows = max(1, _TILE_BYTES // vectors[0].nbytes)
    for start in range(0, len(vectors), tile_rows):
        np.matvec(vectors[start : start + tile_rows], queries, out=scores[:, start : start + tile_rows])
    return scores


def _compute_score_threshold(scores: Floats, k: int) -> Floats:
    """For each row, a finite bound just below its k-th highest score. Group maxima are faster than a partition."""
    group_count = max(256, 8 * k)
    if scores.shape[1] >= 2 * group_count:
        scores = (
            scores[:, : scores.shape[1] // group_count * group_count].reshape(len(scores), -1, group_count).max(axis=1)
        )
    return np.maximum(np.partition(scores, -k, axis=1)[:, -k, None] - _ROUNDING_TOLERANCE, np.finfo(np.float32).min)
