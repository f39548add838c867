"""The updates that a shard sends to a cache, and the check of whether they invalidate a cached search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .access import Grant
from .latents import ComposerVersion
from .reads import Hit, Query

Vectors = NDArray[np.float32]

SCORE_ERROR_BOUND = 1e-5
"""An upper bound on the error of an inner product of unit vectors, from float32 arithmetic and score rounding."""


class Change(NamedTuple):
    """One step of a shard's sequence."""

    namespace: str = ""
    shelf: str = ""
    task_id: str = ""
    vector: bytes = b""
    """The embedding of the entry that became searchable, if one did."""
    unindexed_id: str = ""
    """The id of the entry that was replaced or removed, if one was."""
    removed: bool = False
    """Whether that entry was removed from the bank: forgotten, expired or evicted."""
    granted: tuple[Grant, ...] = ()
    revoked: tuple[Grant, ...] = ()


@dataclass(frozen=True, slots=True)
class ShardUpdate:
    """A shard's response to a cache's sync request. It also grants the cache a lease."""

    bank: str
    incarnation: str
    """Regenerated whenever the shard's files are opened, which distinguishes a copy of a bank from the original."""
    head: int
    changes: tuple[Change, ...]
    """The last changes up to `head`: all that the cache lacks, or none if it is too far behind."""
    last_removal: int
    barrier: int
    """A forget or a revocation waits until caches have acknowledged this sequence number."""
    lease_seconds: float
    exact: bool
    """Whether the shard's searches are exact, not approximate."""
    evicts: bool
    grants: tuple[Grant, ...] | None = None
    """From the first shard, when they have changed and `changes` is empty."""
    composer: ComposerVersion | None = None
    """From the first shard."""


class ChangeLogTail:
    """A cache's copy of one shard's latest changes: those after `start`, up to `head`."""

    def __init__(self, limit: int) -> None:
        self.head = -1
        self.last_removal = 0
        self._limit = limit
        self._start = -1
        self._changes: list[Change] = []
        self._vectors: Vectors | None = None
        self._unindexed_at: dict[str, int] = {}
        self._removed_at: dict[str, int] = {}

    def apply_update(self, update: ShardUpdate) -> None:
        is_contiguous = update.head - len(update.changes) == self.head
        if not is_contiguous or len(self._changes) + len(update.changes) > self._limit:
            retained_count = max(0, self._limit // 2 - len(update.changes)) if is_contiguous else 0
            retained_changes = [*self._changes[len(self._changes) - retained_count :], *update.changes][-self._limit :]
            self._changes, self._unindexed_at, self._removed_at = [], {}, {}
            self._start = self.head = update.head - len(retained_changes)
            self._append_changes(retained_changes)
        else:
            self._append_changes(update.changes)
        self.last_removal = update.last_removal

    def _append_changes(self, changes: Sequence[Change]) -> None:
        for change in changes:
            self.head += 1
            if change.vector:
                vector = np.frombuffer(change.vector, np.float32)
                if self._vectors is None:
                    self._vectors = np.zeros((self._limit, len(vector)), np.float32)
                self._vectors[len(self._changes)] = vector
            if change.unindexed_id:
                self._unindexed_at[change.unindexed_id] = self.head
                if change.removed:
                    self._removed_at[change.unindexed_id] = self.head
            self._changes.append(change)

    def has_removals_since(self, since: int) -> bool:
        return since >= self.last_removal or since >= self._start

    def is_removed(self, id: str, since: int) -> bool:
        return self._removed_at.get(id, -1) > since

    def is_search_valid(
        self, query: Query, namespaces: tuple[str, ...], vector: Vectors, hits: tuple[Hit, ...], since: int
    ) -> bool:
        """Whether the changes after version `since` are known and cannot have changed the `hits` in `namespaces`."""
        if since >= self.head:
            return True
        if since < self._start:
            return False
        for hit in hits:
            if self._unindexed_at.get(hit.entry.id, -1) > since:
                return False
        if self._vectors is None:
            return True
        first_index = since - self._start
        score_threshold = hits[-1].score - SCORE_ERROR_BOUND if len(hits) == query.k else -np.inf
        scores = self._vectors[first_index : len(self._changes)].dot(vector)
        if scores[scores.argmax()] < score_threshold:  # The usual case, and cheaper than the filter below.
            return True
        for row in np.flatnonzero(scores >= score_threshold).tolist():
            change = self._changes[first_index + row]
            is_excluded = change.task_id and change.task_id == query.exclude_task
            if change.vector and change.namespace in namespaces and change.shelf in query.shelves and not is_excluded:
                return False
        return True
