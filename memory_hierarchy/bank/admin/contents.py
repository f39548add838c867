"""A bank's contents, independent of sharding: read from its logs, and written to another bank's."""

import heapq
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....protocols.access import Grant
from ....protocols.changes import Vectors
from ....protocols.codec import DamagedEntryError, get_shard_index, unpack_entry
from ....protocols.entries import Entry
from ....protocols.errors import ServiceError
from ..client import get_record_shard_index
from ..database import Database
from ..global_state import GlobalState
from ..log import ShardLog
from ..records import RecordAddress
from ..rows import EntryRow, ShelfCounts
from .logs import ReadableLog

ProgressCallback = Callable[[int], None]
"""Called with the number of entries processed since the last call."""
EmbedFunction = Callable[[Sequence[str]], Vectors]

COMPOSER_KEYS = ("epoch", "composer_number", "composer_digest")
ADMIN_BATCH_SIZE = 2048


@dataclass(frozen=True, slots=True)
class RemovedEntry:
    """A removed entry. An evicted or expired entry may be added again; a forgotten one may not."""

    id: str
    namespace: str
    is_forgotten: bool
    derived_from: tuple[str, ...] = ()
    """Forgetting any of these must still propagate to the reflections derived from this entry."""


class BankReader:
    """Reads one namespace, or all, without the entries in `omitted_ids`."""

    def __init__(
        self, databases: Sequence[ReadableLog], namespace: str | None = None, omitted_ids: Iterable[str] = ()
    ) -> None:
        self._omitted_ids = frozenset(omitted_ids)
        self._databases = databases
        self._namespace = namespace

    def list_grants(self) -> list[Grant]:
        return list(self._select_from_all_shards("SELECT subject, namespace, name FROM grants WHERE {}"))

    def iter_records(self) -> Iterator[tuple[RecordAddress, bytes]]:
        for namespace, task, key, value in self._select_from_all_shards(
            "SELECT namespace, task, key, value FROM records WHERE {}"
        ):
            yield (namespace, task, key), value

    def get_forgotten_ids(self) -> set[str]:
        """Reads every shard, since an interrupted forget may have reached only some."""
        select = "SELECT id FROM tombstones WHERE forgotten"
        return {id for database in self._databases for (id,) in database.select_rows(select)}

    def iter_removed_entries(self) -> Iterator[RemovedEntry]:
        forgotten_ids = self.get_forgotten_ids()
        select = "SELECT id, namespace FROM tombstones WHERE namespace != ''"
        orphan_ids = set(forgotten_ids)  # Ids whose namespace no shard has recorded.
        for database in self._databases:
            sources_by_id = defaultdict(list)
            for source, id in database.select_rows("SELECT source, id FROM derivations JOIN tombstones USING (id)"):
                sources_by_id[id].append(source)
            for id, namespace in database.select_rows(select):
                orphan_ids.discard(id)
                if self._namespace in (None, namespace):
                    yield RemovedEntry(id, namespace, id in forgotten_ids, tuple(sources_by_id.get(id, ())))
        yield from (RemovedEntry(id, "", True) for id in sorted(orphan_ids))

    def iter_entries(self) -> Iterator[tuple[Entry, bytes]]:
        """Entries and their vectors. Those of one shard, and so those of one task, keep their order."""
        skipped_ids = self.get_forgotten_ids() | self._omitted_ids
        select = (
            "SELECT seq, id, body, vector FROM entries NOT INDEXED WHERE (expires IS NULL OR expires > ?2) "
            "AND part IN (SELECT part FROM parts WHERE ?1 IS NULL OR namespace = ?1) ORDER BY seq"
        )

        def read_shard(database: ReadableLog) -> Iterator[tuple[int, str, Entry, bytes]]:
            for seq, id, body, vector in database.select_rows(select, self._namespace, time.time()):
                if id not in skipped_ids:
                    try:
                        yield seq, id, unpack_entry(body), vector
                    except DamagedEntryError:
                        raise ServiceError(
                            f"Entry {id} in {database.path} is damaged. Run `bank forget` on it, or restore a backup."
                        ) from None

        return ((entry, vector) for _, _, entry, vector in heapq.merge(*map(read_shard, self._databases)))

    def count_shelves(self) -> Iterator[ShelfCounts]:
        """Each shard's counts, without the entries that have expired."""
        select_expired_counts = (
            "SELECT count(*), total(is_trajectory), count(slot) FROM entries INDEXED BY entries_by_expiry "
        )
        select_expired_counts += "WHERE part = ? AND expires <= ?"
        for database in self._databases:
            # A log of format 1 has no `evicted` column.
            for part, namespace, shelf, entry_count, trajectory_count, *evicted in list(
                database.select_rows("SELECT * FROM parts WHERE ?1 IS NULL OR namespace = ?1", self._namespace)
            ):
                (expired_counts,) = database.select_rows(select_expired_counts, part, time.time())
                ((searchable_count,),) = database.select_rows(
                    "SELECT count(*) FROM entries WHERE part = ? AND slot > 0", part
                )
                if entry_count > expired_counts[0]:
                    counts = (
                        entry_count - expired_counts[0],
                        trajectory_count - int(expired_counts[1]),
                        sum(evicted),
                        searchable_count - expired_counts[2],
                    )
                    yield ShelfCounts(namespace, shelf, *counts)

    def _select_from_all_shards(self, statement: str) -> Iterator[Any]:
        for database in self._databases:
            yield from database.select_rows(statement.format("?1 IS NULL OR namespace = ?1"), self._namespace)


class BankWriter:
    """Adds to a bank that no shard has open. Each method is idempotent, and durable on return."""

    def __init__(self, databases: Sequence[Database]) -> None:
        self._logs = []
        for database in databases:
            with database.translate_errors():
                self._logs.append(ShardLog(database))

    @property
    def is_new(self) -> bool:
        return not any(log.head for log in self._logs)

    def set_grants(self, grants: Sequence[Grant], *, replace: bool = False) -> None:
        with self._logs[0].transaction():
            authority = GlobalState(self._logs[0])
            if replace:
                authority.remove_grants(authority.grants)
            authority.add_grants(grants)

    def set_composer(self, source: ReadableLog | None) -> None:
        """Copies the published composer and learner epoch from `source`, another bank's shard 0. None clears them."""
        database = self._logs[0].database
        with database.transaction():
            for key in COMPOSER_KEYS:
                database.connection.execute("DELETE FROM meta WHERE name = ?", (key,))
                if source is not None and (value := source.get(key)) is not None:
                    database.set(key, value)

    def add_records(self, records: Sequence[tuple[RecordAddress, bytes]]) -> int:
        """A record that the bank already has keeps its value."""
        added_count = 0
        for log, indices in self._group_by_shard(
            [get_record_shard_index(address, len(self._logs)) for address, _ in records]
        ):
            with log.transaction():
                rows = [(*records[index][0], records[index][1]) for index in indices]
                added_count += log.database.connection.executemany(
                    "INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?)", rows
                ).rowcount
        return added_count

    def add_removed_entries(self, removed: Sequence[RemovedEntry]) -> int:
        """Returns the number of stored entries deleted because `removed` marks them, or a source, as forgotten."""
        for log, indices in self._group_by_shard(
            [get_shard_index(removed_entry.id, len(self._logs)) for removed_entry in removed]
        ):
            with log.transaction():
                log.database.connection.executemany(
                    "INSERT OR IGNORE INTO tombstones SELECT ?1, ?2, 0, 0, 0, NULL "
                    "WHERE NOT EXISTS (SELECT 1 FROM entries WHERE id = ?1)",
                    [(removed[index].id, removed[index].namespace) for index in indices],
                )
                _insert_derivations(log, [removed[index] for index in indices])
        return self.forget_entries([removed_entry.id for removed_entry in removed if removed_entry.is_forgotten])

    def are_ids_new(self, ids: Sequence[str]) -> list[bool]:
        """For each id, whether it is neither stored nor forgotten."""
        known_ids = set()
        for log, indices in self._group_by_shard([get_shard_index(id, len(self._logs)) for id in ids]):
            with log.database.translate_errors():
                statuses = log.get_entry_statuses([ids[index] for index in indices])
            known_ids.update(id for id, status in statuses.items() if status.is_present or status.is_forgotten)
        return [id not in known_ids for id in ids]

    def add_entries(self, rows: Sequence[EntryRow], vectors: Vectors) -> int:
        added_count = 0
        for log, indices in self._group_by_shard([get_shard_index(row.id, len(self._logs)) for row in rows]):
            with log.transaction() as changes:
                shard_rows = [rows[index] for index in indices]
                log.append(shard_rows, np.asarray(vectors[indices], np.float32), time.time())
                # Includes rejected rows, so that forgetting reaches their reflections.
                _insert_derivations(log, shard_rows)
            added_count += len(changes)
        return added_count

    def forget_entries(self, ids: Iterable[str]) -> int:
        """Forgets `ids` and the reflections derived from them, on every shard. Returns the count removed."""
        visited_ids = set(ids)
        frontier_ids, removed_count = sorted(visited_ids), 0
        while frontier_ids:
            layer_ids = set()
            for log in self._logs:
                with log.transaction() as changes:
                    layer_ids |= log.forget_entries(frontier_ids)[0]
                    if changes:  # Snapshots contain vectors. Delete them before the commit, so none survives a crash.
                        shutil.rmtree(log.database.path.parent / "index", ignore_errors=True)
                removed_count += len(changes)
            frontier_ids = sorted(layer_ids - visited_ids)
            visited_ids |= layer_ids
        return removed_count

    def remove_entries(self, ids: Sequence[str]) -> None:
        """Unlike a forgotten entry, a removed one may be added again."""
        for log, indices in self._group_by_shard([get_shard_index(id, len(self._logs)) for id in ids]):
            with log.transaction():
                for index in indices:
                    log.remove_entry(ids[index])

    def remove_expired(self) -> None:
        for log in self._logs:
            with log.transaction():
                log.remove_expired(time.time())

    def propagate_forgets(self) -> int:
        """Propagates every forget to all shards and all reflections. Returns the count of entries removed."""
        removed_count = self.forget_entries(BankReader([log.database for log in self._logs]).get_forgotten_ids())
        for log in self._logs:
            log.database.truncate_wal()
        return removed_count

    def _group_by_shard(self, shard_indices: Sequence[int]) -> list[tuple[ShardLog, list[int]]]:
        indices_by_shard = defaultdict(list)
        for index, shard in enumerate(shard_indices):
            indices_by_shard[shard].append(index)
        return [(self._logs[shard], indices) for shard, indices in indices_by_shard.items()]


def _insert_derivations(log: ShardLog, derived_entries: Sequence[EntryRow | RemovedEntry]) -> None:
    pairs = [(source, item.id) for item in derived_entries for source in item.derived_from]
    log.database.connection.executemany("INSERT OR IGNORE INTO derivations VALUES (?, ?)", pairs)
