"""The approximate index of a CPU: inverted lists of 4-bit product codes, which FAISS scans inside SIMD registers."""

import math
import struct
import threading
from dataclasses import dataclass
from typing import Any

import faiss
import numpy as np

from .accelerator import Accelerator, CancellationCheck
from .rows import Floats, Ids, VectorRows

_STATE = struct.Struct("<qqqqqqdd")  # last_id, trained, added and tuned counts, probes, width, threshold, recall
_TUNING_QUERIES = 384
_NEIGHBOURS = 5
_WIDTHS = (24, 32, 48, 64, 96, 128, 192, 256)
_CODES_PER_CANDIDATE = 200  # Rescoring one candidate takes about as long as scanning this many codes.
_DUPLICATE_SIMILARITY = 0.999


@dataclass(frozen=True)
class SearchParameters:
    probes: int
    """Lists scanned for a query."""
    width: int
    """Candidates rescored, for up to five results."""


class InvertedLists(Accelerator):
    def __init__(self, index: Any, trained_count: int, recall: float) -> None:
        super().__init__(threading.Lock())
        self._index = index
        self._target_recall = recall
        self._trained_count, self._added_count, self._tuned_count = trained_count, 0, 0
        self._id_chunks: list[Ids] = []
        self.search_parameters = SearchParameters(index.nlist, _WIDTHS[-1])

    @classmethod
    def train(cls, rows: VectorRows, recall: float, check_cancelled: CancellationCheck) -> InvertedLists:
        """An empty index whose centroids and codebooks are trained on `rows`."""
        list_count = round(3 * math.sqrt(len(rows)))
        sample = rows.sample_vectors(32 * list_count)
        dimensions = sample.shape[1]
        centroids = sample[:list_count]
        for _ in range(6):
            check_cancelled()
            clustering = faiss.Kmeans(dimensions, list_count, niter=1, spherical=True, min_points_per_centroid=1)
            clustering.train(sample, init_centroids=centroids)
            centroids = clustering.centroids
        dimensions_per_code = next(
            size for size in (4, 3, 2, 1) if dimensions % size == 0 and dimensions >= 32 * (size - 1)
        )
        index: Any = faiss.index_factory(
            dimensions, f"IVF{list_count},PQ{dimensions // dimensions_per_code}x4fs", faiss.METRIC_INNER_PRODUCT
        )
        index.quantizer.add(centroids)
        index.pq.cp.niter, index.pq.cp.min_points_per_centroid = 8, 1
        index.train(sample[:2048])
        return cls(index, len(rows), recall)

    @classmethod
    def from_bytes(cls, data: bytes, rows: VectorRows, recall: float) -> InvertedLists | None:
        """None if this version of FAISS cannot read it."""
        last_id, trained_count, added_count, tuned_count, probes, width, outlier_threshold, tuned_recall = (
            _STATE.unpack_from(data)
        )
        try:
            accelerator = cls(
                faiss.deserialize_index(np.frombuffer(data, np.uint8, offset=_STATE.size)), trained_count, recall
            )
        except RuntimeError:
            return None
        accelerator.last_id = last_id
        accelerator._added_count = added_count
        accelerator._tuned_count = tuned_count if tuned_recall == recall else 0
        accelerator._id_chunks = [rows.ids[: rows.find_first_position_after(last_id)].copy()]
        accelerator.search_parameters = SearchParameters(probes, width)
        accelerator._outlier_threshold = outlier_threshold
        return accelerator

    def to_bytes(self, rows: VectorRows) -> bytes:
        """Drops the codes of removed rows first, so that they are never written to disk."""
        with self._lock:
            indexed_ids = np.concatenate(self._id_chunks)
            is_removed = rows.find_positions(indexed_ids) < 0
            if is_removed.any():
                self._index.remove_ids(indexed_ids[is_removed])
            self._id_chunks = [indexed_ids[~is_removed]]
            counts = (self.last_id, self._trained_count, self._added_count, self._tuned_count)
            state = _STATE.pack(
                *counts,
                self.search_parameters.probes,
                self.search_parameters.width,
                self._outlier_threshold,
                self._target_recall,
            )
            return state + faiss.serialize_index(self._index).tobytes()

    def __len__(self) -> int:
        return self._index.ntotal

    def needs_rebuild(self) -> bool:
        return self._added_count > 3 * self._trained_count

    def needs_tuning(self) -> bool:
        return self._added_count > 1.4 * self._tuned_count

    def tune_parameters(self, rows: VectorRows, check_cancelled: CancellationCheck) -> None:
        """Selects the cheapest search parameters that reach `recall`, with stored vectors as the queries."""
        queries, neighbours, nearest_scores = _build_tuning_set(rows, self.last_id, check_cancelled)
        list_count = self._index.nlist
        best_parameters, min_cost = SearchParameters(list_count, _WIDTHS[-1]), math.inf
        probes = self._compute_min_probes(queries, rows.get_vectors(neighbours)) if len(queries) else list_count
        while probes < list_count and (scanned_count := probes * len(self) / list_count) < min_cost:
            ranks = []
            for start in range(0, len(queries), 32):
                check_cancelled()
                with self._lock:
                    candidate_ids = self._search_lists(
                        queries[start : start + 32], SearchParameters(probes, _WIDTHS[-1])
                    )
                hits = candidate_ids[:, None, :] == neighbours[start : start + 32, :, None]
                ranks.append(np.where(hits.any(axis=2), hits.argmax(axis=2), _WIDTHS[-1]))
            rank = np.concatenate(ranks)
            width = next((width for width in _WIDTHS if (rank < width).mean() >= self._target_recall), None)
            if width and (cost := scanned_count + _CODES_PER_CANDIDATE * width) < min_cost:
                best_parameters, min_cost = SearchParameters(probes, width), cost
            probes = math.ceil(1.25 * probes)
        self.search_parameters, self._tuned_count = best_parameters, self._added_count
        self._outlier_threshold = float(np.quantile(nearest_scores, 0.05)) if len(nearest_scores) else -math.inf

    def _compute_min_probes(self, queries: Floats, neighbours: Floats) -> int:
        """The probe count below which too many `neighbours`, [queries, _NEIGHBOURS, dimensions], are missed."""
        centroids = self._index.quantizer.reconstruct_n(0, self._index.nlist)
        list_indices = (
            (neighbours.reshape(-1, centroids.shape[1]) @ centroids.T).argmax(axis=1).reshape(len(queries), -1)
        )
        ranks = np.argsort(np.argsort(-queries @ centroids.T, axis=1), axis=1)
        return max(8, 1 + math.ceil(np.quantile(np.take_along_axis(ranks, list_indices, axis=1), self._target_recall)))

    def _add_vectors(self, ids: Ids, vectors: Floats) -> None:
        self._index.add_with_ids(vectors, ids)
        self._id_chunks.append(ids)
        self._added_count += len(ids)

    def _get_shortlist_width(self, k: int) -> int:
        return self.search_parameters.width + 4 * max(0, k - 5)

    def _search_shortlist(self, queries: Floats, width: int, effort: int) -> Ids:
        return self._search_lists(queries, SearchParameters(effort * self.search_parameters.probes, width))

    def _search_lists(self, queries: Floats, parameters: SearchParameters) -> Ids:
        self._index.nprobe = min(parameters.probes, self._index.nlist)
        return self._index.search(queries, parameters.width)[1]


def _build_tuning_set(rows: VectorRows, last_id: int, check_cancelled: CancellationCheck) -> tuple[Floats, Ids, Floats]:
    """Stored vectors, the ids of their exact neighbours, [queries, _NEIGHBOURS], and the score of the nearest.

    A vector's duplicates do not count as neighbours: any search parameters find those.
    """
    rows = rows.make_view(last_id)
    queries = rows.sample_vectors(_TUNING_QUERIES)
    tuning_queries, neighbours, nearest_scores = [], [], []
    for start in range(0, len(queries), 64):
        check_cancelled()
        batch = queries[start : start + 64]
        for query, scores, ids in zip(
            batch, *rows.select_top_k(batch, rows.scan_candidates(batch, 64), 64), strict=True
        ):
            distinct_indices = np.flatnonzero((scores < _DUPLICATE_SIMILARITY) & (ids >= 0))
            if len(distinct_indices) >= _NEIGHBOURS and query.any():
                tuning_queries.append(query)
                neighbours.append(ids[distinct_indices[:_NEIGHBOURS]])
                nearest_scores.append(scores[distinct_indices[0]])
    return np.array(tuning_queries, np.float32), np.array(neighbours, np.int64), np.array(nearest_scores, np.float32)
