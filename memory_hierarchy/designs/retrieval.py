"""Searches for all designs: they exclude the current task's trajectories, and implement the shuffled control."""

import bisect
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...protocols.codec import compute_digest
from ...protocols.entries import SUCCESSES, Entry
from ...protocols.reads import MAX_K, Hit, Query, Retrieval
from ..cache.layers import CacheLayers
from ..cache.single_flight import SingleFlight
from ..memory import Session
from .base import MemoryRequest
from .components.derived_entries import get_source_tasks, get_task_keys
from .settings import MemorySettings

_MAX_DECOY_ATTEMPTS = 8
_NEWEST_CANDIDATE_COUNT = 4
_MAX_WIDENING = 8
"""A search whose hits are hidden is repeated with up to this many times `k`."""

_Ring = list[tuple[str, str]]
"""Each solved task's hash and entry id, sorted. It holds no content: that is fetched under the reader's rights."""
_rings: weakref.WeakKeyDictionary[CacheLayers, SingleFlight[_Ring]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Search:
    """Searches the bank for one task, excluding entries derived from that task."""

    session: Session
    task_id: str
    text: str
    """The query: the task's text, or under shuffled retrieval the decoy's."""
    decoy_id: str = ""
    """The task whose memory is served instead. Its trajectories are excluded too, as in its own searches."""
    task_keys: frozenset[str] = frozenset()
    """Holds the task's wording key, so that trajectories of other spellings of the task are excluded too."""

    def is_visible(self, entry: Entry) -> bool:
        return get_source_tasks(entry).isdisjoint((self.task_id, self.decoy_id, *self.task_keys))

    async def nearest(self, k: int, *shelves: str) -> Retrieval:
        """The top `k` visible hits from `shelves`, which defaults to SUCCESSES."""
        shelves = shelves or (SUCCESSES,)
        extra_count = len(shelves) if self.decoy_id else 0
        fetch_count = k + extra_count
        while True:
            retrieval = await self.session.retrieve(Query(self.text, fetch_count, self.task_id, shelves=shelves))
            visible_hits = tuple([hit for hit in retrieval.hits if self.is_visible(hit.entry)][:k])
            is_exhausted = len(retrieval.hits) < fetch_count or fetch_count >= min(_MAX_WIDENING * k, MAX_K)
            if len(visible_hits) == k or is_exhausted:
                return replace(retrieval, hits=visible_hits)
            fetch_count = min(2 * fetch_count, MAX_K)

    async def fetch_entry(self, id: str) -> Entry | None:
        entry = await self.session.fetch(id)
        return entry if entry and self.is_visible(entry) else None

    async def find_newest_entry(self, task_id: str, task: str, shelf: str = SUCCESSES) -> Entry | None:
        """A task's current entry. An id stored in a note or a record may refer to one that has since been replaced."""
        found = await replace(self, text=task).nearest(_NEWEST_CANDIDATE_COUNT, shelf)
        return next((hit.entry for hit in found.hits if hit.entry.task_id == task_id), None)

    async def confirm(self, found: Retrieval, hits: Iterable[Hit] | None = None) -> Retrieval:
        """The last step of a read: checks the `act` right, and drops entries that were forgotten or have expired.

        `hits` replaces those of `found`, where a design chose its own.
        """
        return await self.session.confirm(found if hits is None else replace(found, hits=tuple(hits)))


async def retrieve_trajectories(session: Session, settings: MemorySettings, request: MemoryRequest) -> Retrieval:
    """The trajectories that the text design uses for `request`, most similar first."""
    return await (await search_for(session, settings, request)).nearest(settings.k)


async def retrieve_candidates(session: Session, settings: MemorySettings, request: MemoryRequest) -> Retrieval:
    """The trajectories that the composer gets for `request`, most similar first."""
    return await (await search_for(session, settings, request)).nearest(settings.candidate_count)


async def search_for(session: Session, settings: MemorySettings, cue: MemoryRequest) -> Search:
    search = Search(session, cue.task_id, cue.task, task_keys=get_task_keys(cue.task_id, cue.task))
    return search if settings.retrieval == "nearest" else await _find_decoy(search, settings.k)


async def _find_decoy(search: Search, k: int) -> Search:
    """The next task on the hash ring whose hits do not overlap this task's, or else the one with least overlap."""
    related_ids = set((await search.nearest(k)).ids)
    ring = await _get_ring(search.session)
    start = bisect.bisect(ring, (compute_digest("shuffled", search.task_id or search.text),))
    best_search, min_overlap = search, k + 2
    for step in range(min(_MAX_DECOY_ATTEMPTS, len(ring))):
        if entry := await search.fetch_entry(ring[(start + step) % len(ring)][1]):
            decoy = replace(search, text=entry.key, decoy_id=entry.task_id)
            overlap = len(related_ids.intersection((entry.id, *(await decoy.nearest(k)).ids)))
            if overlap < min_overlap:
                best_search, min_overlap = decoy, overlap
            if not overlap:
                break
    return best_search


async def _get_ring(session: Session) -> _Ring:
    async def scan_ring() -> _Ring:
        entries = session.scan(SUCCESSES, newest=True)
        return sorted([(compute_digest(entry.task_id or entry.id), entry.id) async for entry in entries])

    memory = session.memory
    rings = _rings.setdefault(memory, SingleFlight(limit=4))
    return await rings.get((session.namespace, memory.view.latest_snapshot.version.shards), scan_ring)
