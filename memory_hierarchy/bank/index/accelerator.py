"""Narrows a search of many rows to a shortlist. Final scores are computed from the fp32 vectors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from .rows import CandidatePairs, Floats, Ids, VectorRows

CancellationCheck = Callable[[], None]
"""Called between the steps of a long job. It raises if the job is cancelled."""

_EFFORT_MULTIPLIERS = (1, 4, 16)
_MAX_CANDIDATES_PER_BATCH = 1 << 20


class Accelerator(ABC):
    """Contains every row up to `last_id`, possibly including removed ones. Newer rows are scanned exactly."""

    max_width = 1 << 14
    """The maximum shortlist length."""

    def __init__(self, lock: AbstractContextManager[bool]) -> None:
        self._lock = lock
        self.last_id = -1
        self._outlier_threshold = -np.inf  # A query whose best score is below this is an outlier, with lower recall.

    def extend(self, ids: Ids, vectors: Floats) -> None:
        with self._lock:
            self._add_vectors(ids, vectors)
            self.last_id = int(ids[-1])

    def find_candidates(self, rows: VectorRows, queries: Floats, k: int) -> CandidatePairs:
        """Candidates among all the rows; at least k for each query, if there are k.

        Removed rows and duplicate vectors can fill a shortlist. Such a query is retried with a longer one, and finally
        scanned exactly. An outlier query is also retried once.
        """
        candidate_pairs: list[CandidatePairs] = []
        is_resolved = np.zeros(len(queries), np.bool_)
        with self._lock:
            tail_start = rows.find_first_position_after(self.last_id)
            for effort in _EFFORT_MULTIPLIERS:
                width = effort * self._get_shortlist_width(k)
                pending_indices = np.flatnonzero(~is_resolved)
                if not len(pending_indices) or width > self.max_width:
                    break
                for batch in np.array_split(
                    pending_indices, 1 + len(pending_indices) * width // _MAX_CANDIDATES_PER_BATCH
                ):
                    positions = rows.find_positions(self._search_shortlist(queries[batch], width, effort))
                    scores = rows.compute_scores(queries[batch], positions)
                    is_top_k = scores >= np.partition(scores, -k, axis=1)[:, -k, None]
                    has_margin = ((positions >= 0) & ~is_top_k).sum(axis=1) >= (width - k) // 2
                    if effort == 1:
                        has_margin &= scores.max(axis=1) >= self._outlier_threshold
                    query_indices, columns = np.nonzero(is_top_k & has_margin[:, None])
                    candidate_pairs.append((batch[query_indices], positions[query_indices, columns]))
                    is_resolved[batch] = has_margin
        for batch, start in ((np.flatnonzero(is_resolved), tail_start), (np.flatnonzero(~is_resolved), 0)):
            query_indices, positions = rows.scan_candidates(queries[batch], k, start)
            candidate_pairs.append((batch[query_indices], positions))
        return np.concatenate([query_indices for query_indices, _ in candidate_pairs]), np.concatenate(
            [positions for _, positions in candidate_pairs]
        )

    def needs_rebuild(self) -> bool:
        """Whether so many rows were added that it should be rebuilt."""
        return False

    def needs_tuning(self) -> bool:
        return False

    def tune_parameters(self, rows: VectorRows, check_cancelled: CancellationCheck) -> None:  # noqa: B027
        """Fits the search parameters to `rows`."""

    def to_bytes(self, rows: VectorRows) -> bytes:
        """Its state for a snapshot; empty if it is cheap to rebuild."""
        return b""

    @abstractmethod
    def __len__(self) -> int:
        """The row count, including removed rows."""

    @abstractmethod
    def _add_vectors(self, ids: Ids, vectors: Floats) -> None: ...

    @abstractmethod
    def _get_shortlist_width(self, k: int) -> int:
        """The length of the shortlist for k results; at least k + 2."""

    @abstractmethod
    def _search_shortlist(self, queries: Floats, width: int, effort: int) -> Ids:
        """Ids, [queries, width], padded with -1. `effort` multiplies the default search cost."""
