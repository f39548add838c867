"""A process's leased copy of the bank's version, rights and removals. All freshness checks are in this module."""

import asyncio
import math
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from ...protocols.access import Principal, Right, Rights
from ...protocols.changes import ChangeLogTail, Vectors
from ...protocols.codec import compute_digest, get_shard_index
from ...protocols.errors import AccessError
from ...protocols.latents import ComposerVersion
from ...protocols.levels import ConsistencySettings, Level
from ...protocols.reads import Hit, Query
from ...protocols.versions import Version, count_missing_changes, covers_shards
from ..bank.client import Bank
from ..batching import Batcher
from .local import BackgroundTasks

_TAIL_CHANGES = 4096
"""How many recent changes a process keeps, over all shards, to revalidate searches against."""


@dataclass(frozen=True, slots=True)
class VersionSnapshot:
    """The bank's head version, which covers every write acknowledged before the sync request was sent."""

    version: Version
    sent_at: float
    """When the request was sent, on the monotonic clock."""
    wall_time: float
    """The same instant on the wall clock. It is used only to report ages."""


class BankView:
    def __init__(
        self,
        bank: Bank,
        settings: ConsistencySettings,
        background: BackgroundTasks,
        on_incarnation_change: Callable[[], None],
    ) -> None:
        self.rules = settings.rules()
        self.latest_snapshot = VersionSnapshot(Version(), -math.inf, 0.0)
        self.composer: ComposerVersion | None = None
        self.bank_id = ""
        self.incarnation = ""
        """Changes when any shard restarts, and differs between a bank and its copies."""
        self.is_exact = False
        self.is_eviction_enabled = False
        self.sync_count = 0
        self._bank = bank
        self._background = background
        self._on_incarnation_change = on_incarnation_change
        self._holder_id = uuid.uuid4().hex
        self._tails = [ChangeLogTail(max(64, _TAIL_CHANGES // len(bank.shards))) for _ in bank.shards]
        self._incarnations: list[str] = []
        self._last_removal_seqs: tuple[int, ...] = ()
        self._rights = Rights()
        self._snapshots: dict[Level, VersionSnapshot] = {}
        self._notified_version = Version()
        self._head_version = Version()
        """The shard versions of `latest_snapshot`. Revalidated searches share this object."""
        self._lease_expires_at = self._renew_at = -math.inf
        self._sync_batcher: Batcher[None, None] = Batcher(self._sync_with_bank, limit=1 << 30)

    def request_sync(self) -> asyncio.Future[None]:
        """Requests the bank's head and a lease. Callers share a request, but never one that was already sent."""
        return self._sync_batcher(None)

    async def _sync_with_bank(self, callers: list[None]) -> list[None]:
        applied_seqs = [tail.head for tail in self._tails]
        sent_at, wall_time = time.monotonic(), time.time()
        updates = await self._bank.sync_changes(self._holder_id, applied_seqs)
        self.sync_count += 1
        for tail, update in zip(self._tails, updates, strict=True):
            tail.apply_update(update)
        first_update = updates[0]
        if first_update.grants is not None:
            self._rights = Rights(first_update.grants)
        for change in first_update.changes:
            if change.granted or change.revoked:
                self._rights.update(change.granted, change.revoked)
        self.composer, self.is_eviction_enabled = first_update.composer, first_update.evicts
        self.is_exact = all(update.exact for update in updates)
        heads = tuple([update.head for update in updates])
        self._head_version = Version(heads)
        self.latest_snapshot = VersionSnapshot(
            Version(heads, first_update.composer.number if first_update.composer else -1), sent_at, wall_time
        )
        self._last_removal_seqs = tuple([update.last_removal for update in updates])
        lease_seconds = min(update.lease_seconds for update in updates)
        self._lease_expires_at, self._renew_at = sent_at + lease_seconds, sent_at + lease_seconds / 2
        if (incarnations := [update.incarnation for update in updates]) != self._incarnations:
            self._incarnations = incarnations
            self.incarnation = compute_digest(incarnations)
            self.bank_id = first_update.bank
            self._on_incarnation_change()
        if any(0 <= seq < update.barrier for seq, update in zip(applied_seqs, updates, strict=True)):
            self._sync_in_background()  # The next sync acknowledges the pending forget.
        return callers

    def _sync_in_background(self) -> None:
        async def await_sync() -> None:
            await self.request_sync()

        self._background.start_task(await_sync())

    def apply_invalidation(self, version: Version, withdrawal: bool) -> None:
        """Records an invalidation. It only makes reads fresher, so a lost, late or duplicate one is safe."""
        self._notified_version = self._notified_version.join(version)
        if withdrawal and time.monotonic() < self._lease_expires_at:
            self._sync_in_background()

    def has_lease(self) -> bool:
        """Whether the cached rights and removals are valid. Starts a renewal once half of the lease has elapsed."""
        now = time.monotonic()
        if self._renew_at <= now < self._lease_expires_at:
            self._renew_at = math.inf
            self._sync_in_background()
        return now < self._lease_expires_at

    async def get_min_version(self, level: Level, observed_version: Version) -> tuple[int, ...]:
        """Returns the shard versions that a read starting now must cover. `composer` then satisfies `level` too."""
        rule, started_at = self.rules[level], time.monotonic()
        if started_at - self.latest_snapshot.sent_at >= rule.seconds or rule.versions is not None:
            await self.request_sync()
            if not rule.seconds:
                return self.latest_snapshot.version.shards
        # A level reuses its snapshot for as long as its rule allows, so that a lease renewal does not refresh reads.
        snapshot, head = self._snapshots.get(level), self.latest_snapshot.version
        if (
            snapshot is None
            or started_at - snapshot.sent_at >= rule.seconds
            or (
                rule.versions is not None
                and count_missing_changes(snapshot.version.shards, head.shards) > rule.versions
            )
        ):
            snapshot = self._snapshots[level] = self.latest_snapshot
        notified_version = self._notified_version
        min_version = (
            snapshot.version.join(notified_version).join(observed_version)
            if rule.session
            else snapshot.version.join(notified_version)
        )
        if head.covers(min_version):
            return min_version.shards
        await self.request_sync()
        if self._notified_version is notified_version:
            # An invalidation ahead of the bank forces only one sync.
            self._notified_version = self.latest_snapshot.version
        return self.latest_snapshot.version.shards

    def has_cached_rights(self, principal: Principal, namespaces: tuple[str, ...], rights: tuple[Right, ...]) -> bool:
        """Whether the lease is valid and the cached grants give `principal` the `rights` in all `namespaces`."""
        return self.has_lease() and self._find_denied_right(principal, namespaces, rights) is None

    async def require_rights(
        self, principal: Principal, namespaces: tuple[str, ...], rights: tuple[Right, ...]
    ) -> None:
        if not self.has_cached_rights(principal, namespaces, rights):
            # Grants do not wait for leases, so cached rights may be stale. Sync before raising AccessError.
            await self.request_sync()
            self.check_cached_rights(principal, namespaces, rights)

    def check_cached_rights(self, principal: Principal, namespaces: tuple[str, ...], rights: tuple[Right, ...]) -> None:
        if (denial := self._find_denied_right(principal, namespaces, rights)) is not None:
            namespace, right = denial
            raise AccessError(
                f"Agent {principal.agent!r} has no right to {right} in namespace {namespace!r}. "
                "Have the bank's owner grant it to the agent, its role or its team."
            )

    def _find_denied_right(
        self, principal: Principal, namespaces: tuple[str, ...], rights: tuple[Right, ...]
    ) -> tuple[str, Right] | None:
        for namespace in namespaces:
            for right in rights:
                if not self._rights.is_allowed(principal, namespace, right):
                    return namespace, right
        return None

    def find_removed_ids(self, hits: tuple[Hit, ...], shards: tuple[int, ...]) -> list[str] | None:
        """Returns the ids of `hits` removed after version `shards`; None if the tails no longer reach that version."""
        if len(shards) != len(self._tails):
            return None
        if covers_shards(shards, self._last_removal_seqs):
            return []
        removed_ids = []
        for hit in hits:
            shard_index = get_shard_index(hit.entry.id, len(shards))
            if not self._tails[shard_index].has_removals_since(shards[shard_index]):
                return None
            if self._tails[shard_index].is_removed(hit.entry.id, shards[shard_index]):
                removed_ids.append(hit.entry.id)
        return removed_ids

    async def authorize_and_find_removed(
        self, principal: Principal, namespaces: tuple[str, ...], rights: tuple[Right, ...],
        hits: tuple[Hit, ...], shards: tuple[int, ...],
    ) -> list[str]:  # fmt: skip
        """The last step of every read, at every level: checks `rights`, and returns the ids of the removed `hits`."""
        if not self.has_cached_rights(principal, namespaces, rights):
            await self.request_sync()
        removed_ids = self.find_removed_ids(hits, shards)
        if removed_ids is None:
            traces, version = await self._bank.get_entry_statuses([hit.entry.id for hit in hits])
            removed_ids = [
                hit.entry.id for hit in hits if hit.entry.id not in traces or not traces[hit.entry.id].is_present
            ]
            removed_ids += self.find_removed_ids(hits, version.shards) or ()
        self.check_cached_rights(principal, namespaces, rights)
        return removed_ids

    def revalidate_hits(
        self, query: Query, namespaces: tuple[str, ...], vector: Vectors, hits: tuple[Hit, ...], version: Version
    ) -> Version | None:
        """Returns the latest bank version if no change since `version` affects `hits`, otherwise None."""
        for tail, seq in zip(self._tails, version.shards, strict=True):
            if not tail.is_search_valid(query, namespaces, vector, hits, seq):
                return None
        return self._head_version.join(version)
