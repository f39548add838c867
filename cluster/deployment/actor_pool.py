"""A pool of identical actors that can be resized while calls are in flight."""

import asyncio
import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...actors.runtime.rpc import stop_actor, wait_until_ready


@dataclass(eq=False)
class PoolMember[T]:
    id: int
    actor: T
    load: int = 0
    affinity_counts: dict[Hashable, int] = field(default_factory=dict)
    """The count of in-flight calls per affinity key."""


class ActorPool[T]:
    def __init__(self, start_actor: Callable[[int], T]) -> None:
        self.members: list[PoolMember[T]] = []
        self._start_actor = start_actor
        self._member_ids = itertools.count()
        self._resize_lock = asyncio.Lock()
        self._live_members: set[PoolMember[T]] = set()

    async def resize(self, size: int) -> None:
        """New members receive calls once they are ready. Removed members are drained before they stop."""
        async with self._resize_lock:
            member_ids = itertools.islice(self._member_ids, max(0, size - len(self.members)))
            new_members = []
            try:
                for member_id in member_ids:
                    new_members.append(PoolMember(member_id, self._start_actor(member_id)))
                    self._live_members.add(new_members[-1])
                await asyncio.gather(*(wait_until_ready(member.actor) for member in new_members))
                self.members = (self.members + new_members)[:size]
                while any(member.load for member in self._live_members.difference(self.members)):
                    await asyncio.sleep(0.05)  # Every call has a timeout, so this loop terminates.
            finally:
                self._stop_removed_members()

    def list_live_members(self) -> list[PoolMember[T]]:
        """Includes members that are starting or draining."""
        return list(self._live_members)

    def close(self) -> None:
        self.members = []
        self._stop_removed_members()

    def select_member(self, affinity_key: Hashable) -> PoolMember[T]:
        """Prefers a member with calls in flight for `affinity_key`, which caches the prefix; then the least loaded."""
        return min(self.members, key=lambda member: (affinity_key not in member.affinity_counts, member.load))

    @contextmanager
    def track_call(self, member: PoolMember[T], affinity_key: Hashable = None) -> Iterator[PoolMember[T]]:
        member.load += 1
        member.affinity_counts[affinity_key] = member.affinity_counts.get(affinity_key, 0) + 1
        try:
            yield member
        finally:
            member.load -= 1
            if call_count := member.affinity_counts.pop(affinity_key) - 1:
                member.affinity_counts[affinity_key] = call_count

    def _stop_removed_members(self) -> None:
        for member in self._live_members.difference(self.members):
            stop_actor(member.actor)
        self._live_members = set(self.members)
