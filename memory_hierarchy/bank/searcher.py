"""Search over one shard: an index per part returns candidate slots, which are validated against the log."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...protocols.changes import SCORE_ERROR_BOUND, Vectors
from ...protocols.errors import ServiceError
from .index.settings import IndexSettings
from .index.vector_index import VectorIndex
from .log import ShardLog
from .rows import SearchMatch, ShardQuery

_MAX_TIES = 4096
"""If more entries than this tie for rank k, the index breaks the tie."""


@dataclass(slots=True)
class _PartState:
    index: VectorIndex
    applied_seq: int
    """The last sequence number applied to `index`."""
    unsaved_count: int = 0
    """The number of changes since its snapshot."""
    has_removals: bool = False
    """Whether any of those changes was a removal."""
    is_snapshot_accelerated: bool = False


class ShardSearcher:
    def __init__(self, log: ShardLog, directory: Path, dimensions: int, settings: IndexSettings) -> None:
        self._log = log
        self._directory = directory
        self._dimensions = dimensions
        self._settings = settings
        self._parts: dict[int, _PartState] = {}

    def get_index(self, part: int) -> VectorIndex:
        """The index of `part`, opened on first use and replayed up to the log's head."""
        if part not in self._parts:
            self._parts[part] = self._open_index(part)
        state = self._parts[part]
        if state.applied_seq < self._log.head:
            self._replay_log(part, state)
        return state.index

    def _open_index(self, part: int) -> _PartState:
        loaded_snapshot = VectorIndex.open(self._get_snapshot_path(part), self._dimensions, self._settings)
        if loaded_snapshot is not None:
            state = _PartState(*loaded_snapshot, is_snapshot_accelerated=loaded_snapshot[0].is_accelerated)
            if state.applied_seq <= self._log.head:
                self._replay_log(part, state)
                if len(state.index) == self._log.count_searchable(part):
                    return state
            state.index.close()
        return _PartState(VectorIndex(self._dimensions, self._settings), 0)

    def _replay_log(self, part: int, state: _PartState) -> None:
        head, vacated_slots = self._log.head, self._log.list_vacated_slots(part, state.applied_seq)
        if len(vacated_slots):
            state.index.remove(vacated_slots)
            state.unsaved_count += len(vacated_slots)
            state.has_removals = True
        for slots, vectors in self._log.iter_filled_slots(part, state.applied_seq):
            state.index.add(slots, vectors)
            state.applied_seq = int(slots[-1])
            state.unsaved_count += len(slots)
        state.applied_seq = head

    def search(self, searches: Sequence[ShardQuery], vectors: Vectors) -> list[list[SearchMatch]]:
        rows_by_part_and_k = defaultdict(list)
        for row, search in enumerate(searches):
            for part_key in {(namespace, shelf) for namespace in search.namespaces for shelf in search.shelves}:
                if part_key in self._log.parts:
                    rows_by_part_and_k[self._log.parts[part_key], search.k].append(row)
        matches_per_search: list[list[SearchMatch]] = [[] for _ in searches]
        for (part, k), rows in rows_by_part_and_k.items():
            excluded_tasks = [searches[row].exclude_task for row in rows]
            # One extra candidate detects a tie at rank k, and another replaces the excluded task's entry.
            candidate_count = k + 1 + any(excluded_tasks)
            for row, matches in zip(
                rows, self._find_nearest(part, vectors[rows], excluded_tasks, k, candidate_count), strict=True
            ):
                matches_per_search[row] += matches
        return [sorted(matches)[: search.k] for matches, search in zip(matches_per_search, searches, strict=True)]

    def _find_nearest(
        self, part: int, vectors: Vectors, excluded_tasks: list[str], k: int, candidate_count: int
    ) -> list[list[SearchMatch]]:
        """Rescores in float64 and breaks ties by lower id, so results do not depend on batching or sharding."""
        index_scores, slots = self.get_index(part).search(vectors, candidate_count)
        rows_by_slot = {row[0]: row for row in self._log.read_slots(part, np.unique(slots).tolist())}
        matches_per_query: list[list[SearchMatch]] = []
        retry_rows = []
        for row, candidate_slots in enumerate(slots.tolist()):
            excluded_task = excluded_tasks[row] or None
            rows = [
                rows_by_slot[slot]
                for slot in candidate_slots
                if slot in rows_by_slot and rows_by_slot[slot][2] != excluded_task
            ]
            candidate_vectors = np.frombuffer(b"".join([row[3] for row in rows]), np.float32).reshape(
                -1, self._dimensions
            )
            scores = (candidate_vectors @ vectors[row].astype(np.float64)).round(6).tolist()
            matches_per_query.append(
                sorted([(-score, row[1], row[4]) for score, row in zip(scores, rows, strict=True)])[:k]
            )
            if candidate_slots[-1] >= 0 and (
                len(matches_per_query[row]) < k
                or -matches_per_query[row][-1][0] - index_scores[row, -1] <= SCORE_ERROR_BOUND
            ):
                retry_rows.append(row)
        if candidate_count < k + _MAX_TIES:
            retry_candidate_count = min(4 * candidate_count, k + _MAX_TIES)
            batch_size = max(1, _MAX_TIES // retry_candidate_count)
            for batch in (retry_rows[start : start + batch_size] for start in range(0, len(retry_rows), batch_size)):
                retry_matches = self._find_nearest(
                    part, vectors[batch], [excluded_tasks[row] for row in batch], k, retry_candidate_count
                )
                for row, matches in zip(batch, retry_matches, strict=True):
                    matches_per_query[row] = matches
        return matches_per_query

    def list_unsaved_parts(self, min_changes: int, min_fraction: float = 0.0) -> list[int]:
        """The parts whose snapshot lacks a finished build, or `min_changes` changes and `min_fraction` of its size."""
        return [
            part
            for part, state in self._parts.items()
            if state.unsaved_count >= max(min_changes, min_fraction * len(state.index))
            or state.index.is_accelerated > state.is_snapshot_accelerated
        ]

    def list_parts_with_removals(self) -> list[int]:
        """The parts whose snapshot may contain the vector of an entry that has since been forgotten."""
        return [
            part for part, state in self._parts.items() if state.has_removals and self._get_snapshot_path(part).exists()
        ]

    async def save_snapshot(self, part: int) -> None:
        """Snapshots an index. The log must not change meanwhile; searches may continue."""
        index, state = self.get_index(part), self._parts[part]
        state.unsaved_count, state.has_removals, state.is_snapshot_accelerated = 0, False, index.is_accelerated
        # A missing snapshot only slows the next start.
        with contextlib.suppress(OSError, ServiceError):
            self._directory.mkdir(exist_ok=True)
            await asyncio.to_thread(index.save, self._get_snapshot_path(part), state.applied_seq)

    def _get_snapshot_path(self, part: int) -> Path:
        return self._directory / f"{part}.index"

    def close(self) -> None:
        for state in self._parts.values():
            state.index.close()
        self._parts.clear()
