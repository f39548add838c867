"""One shard of the bank. Every method is idempotent, and a write is acknowledged only once it is durable."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...protocols.access import Grant
from ...protocols.changes import Change, ShardUpdate, Vectors
from ...protocols.codec import get_shard_index
from ...protocols.errors import InputError, ServiceError
from ...protocols.latents import ComposerVersion
from ...protocols.leases import Leases
from ..batching import Batcher
from .global_state import GlobalState
from .log import ShardLog
from .manifest import Manifest, get_shard_directory, open_shard
from .records import RecordAddress, RecordStore
from .rows import EntryRow, EntryStatus, SearchMatch, ShardQuery, ShelfCounts
from .searcher import ShardSearcher
from .settings import BankSettings

_MAX_RECENT_CHANGES = 1024
_SNAPSHOT_CHANGES = 5_000
_SNAPSHOT_DELAY_SECONDS = 3.0
_EXPIRY_POLL_SECONDS = 1.0
_TRUNCATION_RETRY_SECONDS, _TRUNCATION_TIMEOUT_SECONDS = 0.2, 5.0
_MAX_ARTIFACTS = 1 << 17

logger = logging.getLogger(__name__)


class Shard:
    """Shard `index` of the bank in `directory`. It runs on the event loop, so each call sees one version."""

    def __init__(self, directory: Path, index: int, manifest: Manifest, settings: BankSettings) -> None:
        self._index = index
        self._manifest = manifest
        self._settings = settings
        self._incarnation = uuid.uuid4().hex
        self._database = open_shard(directory, index, manifest)
        with self._database.translate_errors():
            self.log = ShardLog(self._database)
            self._global_state = GlobalState(self.log)
        self.searcher = ShardSearcher(
            self.log, get_shard_directory(directory, index) / "index", manifest.dimensions, settings.index
        )
        self._records = RecordStore(self._database)
        self._recent_changes: deque[Change] = deque(maxlen=_MAX_RECENT_CHANGES)
        self._last_removal_seq = self.log.head
        self._leases = Leases(settings.lease_seconds, time.monotonic(), reopened=self.log.head > 0)
        self._ack_event = asyncio.Event()
        self._write_lock = asyncio.Lock()
        self._commit_batcher: Batcher[Callable[[], Any], Any] = Batcher(self._commit_batch)
        self._search_batcher = Batcher(self._search_batch, limit=64)
        self._snapshot_task: asyncio.Task[None] | None = None
        self._is_closed = False
        self._capacity = math.ceil((settings.capacity or 0) / manifest.shards)
        self._expiry_task: asyncio.Task[None] | None = None
        self._truncation_task: asyncio.Task[None] | None = None
        self._artifact_ids = OrderedDict[str, str]()

    async def add(self, rows: Sequence[EntryRow], vectors: Vectors) -> tuple[list[int], int, int]:
        """Returns each row's first sequence number, the count of new rows, and the head."""
        self._check_vectors(vectors)

        def append_rows() -> tuple[list[int], int, int]:
            previous_head = self.log.head
            seqs = self.log.append(rows, vectors, time.time())
            added_count = self.log.head - previous_head
            if added_count and self._settings.capacity is not None:
                for part_key in {(row.namespace, row.shelf) for row in rows} & self.log.parts.keys():
                    if evicted_count := self.log.evict_entries(self.log.parts[part_key], self._capacity):
                        logger.info(
                            "Shard %d evicted %d entries from %s (bank.capacity)", self._index, evicted_count, part_key
                        )
            return seqs, added_count, self.log.head

        return await self._commit_write(append_rows)

    async def search(self, searches: Sequence[ShardQuery], vectors: Vectors) -> tuple[list[list[SearchMatch]], int]:
        self._check_vectors(vectors)
        await self._prepare_read()
        return await self._search_batcher((searches, vectors))

    async def get_entry_statuses(self, ids: Sequence[str]) -> tuple[dict[str, EntryStatus], int]:
        return await self._run_read(lambda: (self.log.get_entry_statuses(ids), self.log.head))

    async def fetch_entries(self, ids: Sequence[str]) -> tuple[list[bytes], int]:
        return await self._run_read(lambda: (self.log.read_bodies(ids), self.log.head))

    async def find_task_aliases(self, namespace: str, wordings: Sequence[str]) -> list[tuple[str, str]]:
        return await self._run_read(lambda: self.log.find_task_aliases(namespace, wordings))

    async def list_revisions(
        self, tasks: Sequence[tuple[str, str, str]], searchable_only: bool
    ) -> list[tuple[bytes, bool]]:
        return await self._run_read(lambda: self.log.list_revisions(tasks, searchable_only))

    async def set_artifact_id(self, name: str, artifact_id: str) -> None:
        """Maps `name` to its newest artifact id. Not durable: a mapping may be lost, but is never stale."""
        self._artifact_ids[name] = artifact_id
        self._artifact_ids.move_to_end(name)
        if len(self._artifact_ids) > _MAX_ARTIFACTS:
            self._artifact_ids.popitem(last=False)

    async def get_artifact_id(self, name: str) -> str | None:
        return self._artifact_ids.get(name)

    async def read_page(
        self, namespace: str, shelf: str, after_seq: int, limit: int, searchable_only: bool
    ) -> tuple[list[tuple[int, bytes]], int]:
        return await self._run_read(
            lambda: (self.log.read_page(namespace, shelf, after_seq, limit, searchable_only), self.log.head)
        )

    async def count_shelves(self, namespace: str | None) -> tuple[list[ShelfCounts], int]:
        return await self._run_read(lambda: (self.log.count_shelves(namespace), self.log.head))

    async def forget(self, ids: Sequence[str]) -> tuple[set[str], int, int, int]:
        """Returns the visited ids, the count removed, the sequence number of `ids[0]`'s removal, and the head."""
        visited_ids, removed_count = await self._commit_write(lambda: self.log.forget_entries(ids))
        if any(get_shard_index(id, self._manifest.shards) == self._index for id in visited_ids):
            self._leases.set_barrier(self.log.head)
            self._truncate_wal()
        return visited_ids, removed_count, await self._run_read(lambda: self.log.get_removal_seq(ids[0])), self.log.head

    async def sync_changes(self, holder: str, applied: int) -> ShardUpdate:
        """Records that `holder` has applied the changes up to `applied`. Returns the rest, with a renewed lease."""
        await self._prepare_read()
        self._leases.renew_lease(holder, applied, time.monotonic())
        self._ack_event.set()
        change_lag = self.log.head - applied
        missing_changes = (
            tuple(itertools.islice(reversed(self._recent_changes), change_lag))
            if 0 < change_lag <= len(self._recent_changes)
            else ()
        )
        return ShardUpdate(
            bank=self._manifest.id,
            incarnation=self._incarnation,
            head=self.log.head,
            changes=missing_changes[::-1],
            last_removal=self._last_removal_seq,
            barrier=self._leases.barrier,
            lease_seconds=self._settings.lease_seconds,
            exact=self.log.head <= self._settings.index.exact_limit,
            evicts=self._settings.capacity is not None,
            grants=None
            if missing_changes or applied >= self._global_state.grants_changed_seq
            else self._global_state.grants,
            composer=self._global_state.composer,
        )

    async def wait_for_acks(self) -> None:
        """Returns once no cache can serve what has been forgotten or revoked so far."""
        pending_acks = self._leases.get_pending_acks()
        while (wait_seconds := self._leases.get_wait_seconds(pending_acks, time.monotonic())) > 0:
            self._ack_event.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ack_event.wait(), wait_seconds)

    async def get(self, address: RecordAddress) -> bytes:
        return await self._run_read(lambda: self._records.get(address))

    async def list_persistent_records(self) -> list[tuple[str, str, bytes]]:
        return await self._run_read(self._records.list_persistent_records)

    async def put(self, operation_id: str, address: RecordAddress, value: bytes, expected: bytes | None) -> bool:
        return await self._commit_write(lambda: self._records.put(operation_id, address, value, expected))

    async def end_task(self, operation_id: str, namespace: str, task: str) -> int:
        return await self._commit_write(lambda: self._records.end_task(operation_id, namespace, task))

    async def grant(self, grants: Sequence[Grant]) -> None:
        await self._commit_write(lambda: self._global_state.add_grants(grants))

    async def revoke(self, grants: Sequence[Grant]) -> None:
        await self._commit_write(lambda: self._global_state.remove_grants(grants))
        self._leases.set_barrier(self.log.head)

    async def list_grants(self) -> tuple[Grant, ...]:
        return self._global_state.grants

    async def claim_learner(self) -> int:
        return await self._commit_write(self._global_state.claim_learner)

    async def publish_composer(self, version: ComposerVersion, epoch: int) -> None:
        await self._commit_write(lambda: self._global_state.publish_composer(version, epoch))

    async def get_composer_version(self) -> ComposerVersion | None:
        return self._global_state.composer

    async def save_snapshots(self) -> None:
        """Saves each index that has changed since it was last saved."""
        await self._save_snapshots(lambda: self.searcher.list_unsaved_parts(1))

    async def close(self) -> None:
        if not self._is_closed:
            with contextlib.suppress(ServiceError):  # The next start deletes the expired entries instead.
                await self._prepare_read()
        self._is_closed = True
        if self._truncation_task is not None:
            await asyncio.wait([self._truncation_task], timeout=_TRUNCATION_TIMEOUT_SECONDS)
        for task in filter(None, (self._snapshot_task, self._expiry_task, self._truncation_task)):
            task.cancel()
        await self._save_snapshots(
            lambda: {*self.searcher.list_unsaved_parts(_SNAPSHOT_CHANGES), *self.searcher.list_parts_with_removals()}
        )
        self.searcher.close()
        self._database.close()

    def _check_vectors(self, vectors: Vectors) -> None:
        if vectors.shape[1:] != (self._manifest.dimensions,) or not np.isfinite(vectors).all():
            raise InputError(
                f"vectors must be finite and of shape [n, {self._manifest.dimensions}], got shape {vectors.shape}. "
                f"Embed with {self._manifest.embedder}."
            )

    async def _run_read[T](self, read: Callable[[], T]) -> T:
        await self._prepare_read()
        with self._database.translate_errors():
            return read()

    async def _prepare_read(self) -> None:
        """Deletes expired entries. Every read calls this first, so that it never returns one."""
        if self._is_closed:
            raise ServiceError(f"Shard {self._index} is closed. Open the bank again.")
        if time.time() >= self.log.next_expiry:
            await self._commit_write(lambda: self.log.remove_expired(time.time()))
            self._truncate_wal()
        self._schedule_expiry()

    def _truncate_wal(self) -> None:
        """If a backup or an export is reading the log, deleted rows are erased as soon as it ends."""
        if not self._database.truncate_wal() and (self._truncation_task is None or self._truncation_task.done()):
            self._truncation_task = asyncio.create_task(self._retry_truncation())

    async def _retry_truncation(self) -> None:
        with contextlib.suppress(ServiceError):  # The next write reports a disk failure.
            while not self._database.truncate_wal():
                await asyncio.sleep(_TRUNCATION_RETRY_SECONDS)

    def _schedule_expiry(self) -> None:
        if self.log.next_expiry < math.inf and (self._expiry_task is None or self._expiry_task.done()):
            self._expiry_task = asyncio.create_task(self._delete_expired_entries())

    async def _delete_expired_entries(self) -> None:
        """Deletes expired entries from disk even if the shard is never read."""
        while self.log.next_expiry < math.inf and not self._is_closed:
            await asyncio.sleep(_EXPIRY_POLL_SECONDS)
            with contextlib.suppress(ServiceError):
                await self._prepare_read()

    async def _commit_write[T](self, write: Callable[[], T]) -> T:
        return await self._commit_batcher(write)

    async def _commit_batch(self, writes: list[Callable[[], Any]]) -> list[Any]:
        """Commits all pending `writes` in one transaction, and so with one disk flush."""
        async with self._write_lock:
            with self.log.transaction() as changes:
                results = [write() for write in writes]
            for seq, change in enumerate(changes, self.log.head - len(changes) + 1):
                if change.removed:
                    self._last_removal_seq = seq
            self._recent_changes.extend(changes)
            with self._database.translate_errors():
                self._global_state.reload_state()
                for part_key in {(change.namespace, change.shelf) for change in changes if change.namespace}:
                    self.searcher.get_index(self.log.parts[part_key])
        self._schedule_snapshots()
        self._schedule_expiry()
        return results

    async def _search_batch(
        self, calls: list[tuple[Sequence[ShardQuery], Vectors]]
    ) -> list[tuple[list[list[SearchMatch]], int]]:
        searches = [search for call_searches, _ in calls for search in call_searches]
        with self._database.translate_errors():
            matches_per_search = iter(self.searcher.search(searches, np.concatenate([vectors for _, vectors in calls])))
        self._schedule_snapshots()
        return [
            (list(itertools.islice(matches_per_search, len(call_searches))), self.log.head)
            for call_searches, _ in calls
        ]

    def _schedule_snapshots(self) -> None:
        if self.log.head >= _SNAPSHOT_CHANGES and (self._snapshot_task is None or self._snapshot_task.done()):
            self._snapshot_task = asyncio.create_task(self._save_snapshots_after_delay())

    async def _save_snapshots_after_delay(self) -> None:
        """Saves an index once 1/50 of it has changed, or 1/3 during a bulk load, so the total cost is linear."""
        is_bulk_load = True
        while is_bulk_load:
            previous_head = self.log.head
            await asyncio.sleep(_SNAPSHOT_DELAY_SECONDS)
            is_bulk_load = self.log.head - previous_head >= _SNAPSHOT_CHANGES
            min_fraction = 1 / 3 if is_bulk_load else 1 / 50
            await asyncio.shield(
                self._save_snapshots(
                    lambda min_fraction=min_fraction: self.searcher.list_unsaved_parts(_SNAPSHOT_CHANGES, min_fraction)
                )
            )

    async def _save_snapshots(self, select_parts: Callable[[], Iterable[int]]) -> None:
        async with self._write_lock:
            for part in select_parts():
                with self._database.translate_errors():
                    await self.searcher.save_snapshot(part)
