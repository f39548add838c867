"""A shard's entries, in write order. Every change takes the next sequence number."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ...protocols.changes import Change, Vectors
from .database import Database
from .rows import EntryRow, EntryStatus, ShelfCounts

_REPLAY_ROWS = 16_384
_PAGE_BYTES = 32 << 20


class ShardLog:
    """Mutating methods must run inside `transaction`."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._sql = database.connection
        self._changes: list[Change] = []
        self._load_state()

    def _load_state(self) -> None:
        self.head: int = self.database.get("head", 0)
        rows = self._sql.execute("SELECT namespace, shelf, part FROM parts")
        self.parts: dict[tuple[str, str], int] = {(namespace, shelf): part for namespace, shelf, part in rows}
        self._update_next_expiry()

    def _update_next_expiry(self) -> None:
        (min_expiry,) = self._sql.execute("SELECT min(expires) FROM entries WHERE expires IS NOT NULL").fetchone()
        self.next_expiry: float = math.inf if min_expiry is None else min_expiry

    @contextlib.contextmanager
    def transaction(self) -> Iterator[list[Change]]:
        """Yields the list that collects the transaction's changes. They are durable once the block exits."""
        self._changes = []
        try:
            with self.database.transaction():
                yield self._changes
                if self._changes:
                    self.database.set("head", self.head)
        except BaseException:
            with self.database.translate_errors():
                self._load_state()
            raise

    def record_change(self, change: Change) -> int:
        self._changes.append(change)
        self.head += 1
        return self.head

    def append(self, rows: Sequence[EntryRow], vectors: Vectors, now: float = 0.0) -> list[int]:
        """Stores the new `rows`. Returns each row's first sequence number, or 0 if it was never stored."""
        statuses = self.get_entry_statuses([row.id for row in rows])
        seq_by_id = {id: status.seq for id, status in statuses.items() if status.is_present or status.is_forgotten}
        forgotten_sources = self._find_forgotten_ids(list({source for row in rows for source in row.derived_from}))
        new_rows: dict[str, tuple[int, EntryRow, bytes]] = {}
        for row, vector in zip(rows, vectors, strict=True):
            is_expired = row.expires is not None and row.expires <= now
            if not (row.id in seq_by_id or row.id in new_rows or is_expired) and forgotten_sources.isdisjoint(
                row.derived_from
            ):
                new_rows[row.id] = self._get_or_create_part(row.namespace, row.shelf), row, vector.tobytes()

        searchable_by_task = self._find_searchable_entries([(part, row.task_id) for part, row, _ in new_rows.values()])
        inserts, vacated_rows = [], []
        for part, row, vector in new_rows.values():
            replaced_id, slot, is_protected = searchable_by_task.get((part, row.task_id), ("", 0, False))
            is_protected = is_protected or row.is_demonstration
            seq = seq_by_id[row.id] = self.record_change(
                Change(row.namespace, row.shelf, row.task_id, vector, replaced_id)
            )
            contents = row.task_id, row.is_trajectory, row.expires, vector, row.body, is_protected
            inserts.append((seq, row.id, part, seq, *contents))
            if replaced_id:
                vacated_rows.append((part, seq, slot))
            if row.task_id:
                searchable_by_task[part, row.task_id] = row.id, seq, is_protected
            if row.expires is not None:
                self.next_expiry = min(self.next_expiry, row.expires)

        execute_many = self._sql.executemany
        execute_many("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", inserts)
        aliases = [(row.namespace, row.wording_key, row.task_id) for _, row, _ in new_rows.values() if row.wording_key]
        execute_many("INSERT OR IGNORE INTO task_aliases VALUES (?, ?, ?)", aliases)
        execute_many(
            "UPDATE entries SET slot = NULL WHERE part = ? AND slot = ?",
            [(part, slot) for part, _, slot in vacated_rows],
        )
        execute_many("INSERT INTO vacated VALUES (?, ?, ?)", vacated_rows)
        execute_many("DELETE FROM tombstones WHERE id = ?", [(id,) for id in statuses if id in new_rows])
        derivations = [(source, row.id) for _, row, _ in new_rows.values() for source in row.derived_from]
        execute_many("INSERT OR IGNORE INTO derivations VALUES (?, ?)", derivations)
        for (part, is_trajectory), count in Counter((p, row.is_trajectory) for p, row, _ in new_rows.values()).items():
            self._update_counts(part, is_trajectory, count)
        return [seq_by_id.get(row.id, 0) for row in rows]

    def forget_entries(self, ids: Sequence[str]) -> tuple[set[str], int]:
        """Tombstones `ids` and this shard's reflections on them. Returns all those ids and the count removed."""
        visited_ids, removed_count, frontier_ids = set(ids), 0, list(ids)
        while frontier_ids:
            removed_count += sum(self.remove_entry(id) for id in frontier_ids)
            self._sql.executemany(
                "INSERT INTO tombstones VALUES (?, '', 0, 0, 1, NULL) ON CONFLICT (id) DO UPDATE SET forgotten = 1",
                [(id,) for id in frontier_ids],
            )
            # Derivations outlive their entries, so a retried forget traverses the same ids.
            derived_rows = self.database.select_in_batches(
                "SELECT id FROM derivations WHERE source IN ({})", frontier_ids
            )
            frontier_ids = sorted({id for (id,) in derived_rows} - visited_ids)
            visited_ids.update(frontier_ids)
        return visited_ids, removed_count

    def remove_expired(self, now: float) -> None:
        for (id,) in self._sql.execute("SELECT id FROM entries WHERE expires <= ?", (now,)).fetchall():
            self.remove_entry(id)
        self._update_next_expiry()

    def evict_entries(self, part: int, capacity: int) -> int:
        """Removes replaced entries first and demonstrations last, each oldest first. Returns the count removed."""
        if (excess_count := self.count_entries(part) - capacity) <= 0:
            return 0
        # Built at the first eviction, so that a bank without bank.capacity does not maintain the index.
        order = "slot IS NOT NULL, is_protected"
        self._sql.execute(f"CREATE INDEX IF NOT EXISTS entries_by_eviction ON entries (part, {order})")
        select = f"SELECT id FROM entries INDEXED BY entries_by_eviction WHERE part = ? ORDER BY {order}, seq LIMIT ?"
        for (id,) in self._sql.execute(select, (part, excess_count)).fetchall():
            self.remove_entry(id)
        self._sql.execute("UPDATE parts SET evicted = evicted + ? WHERE part = ?", (excess_count, part))
        return excess_count

    def remove_entry(self, id: str) -> bool:
        row = self._sql.execute(
            "SELECT seq, part, slot, task, is_trajectory, namespace, shelf, expires FROM entries "
            "JOIN parts USING (part) WHERE id = ?",
            (id,),
        ).fetchone()
        if row is None:
            return False
        seq, part, slot, task, is_trajectory, namespace, shelf, expires = row
        self._sql.execute("DELETE FROM entries WHERE seq = ?", (seq,))
        self._update_counts(part, is_trajectory, -1)
        promoted_row = None
        if slot is not None and task:
            promoted_row = self._sql.execute(
                "SELECT seq, vector FROM entries INDEXED BY entries_by_task "
                "WHERE part = ? AND task = ? AND slot IS NULL ORDER BY seq DESC LIMIT 1",
                (part, task),
            ).fetchone()
        removal_seq = self.record_change(
            Change(namespace, shelf, task, promoted_row[1] if promoted_row else b"", id, True)
        )
        if slot is not None:
            self._sql.execute("INSERT INTO vacated VALUES (?, ?, ?)", (part, removal_seq, slot))
        if promoted_row:
            self._sql.execute("UPDATE entries SET slot = ? WHERE seq = ?", (removal_seq, promoted_row[0]))
        self._sql.execute(
            "INSERT OR REPLACE INTO tombstones VALUES (?, ?, ?, ?, 0, ?)", (id, namespace, seq, removal_seq, expires)
        )
        return True

    def _get_or_create_part(self, namespace: str, shelf: str) -> int:
        if (namespace, shelf) not in self.parts:
            cursor = self._sql.execute("INSERT INTO parts (namespace, shelf) VALUES (?, ?)", (namespace, shelf))
            self.parts[namespace, shelf] = cursor.lastrowid or 0
        return self.parts[namespace, shelf]

    def _update_counts(self, part: int, is_trajectory: bool, count: int) -> None:
        self._sql.execute(
            "UPDATE parts SET entries = entries + ?, trajectories = trajectories + ? WHERE part = ?",
            (count, count * is_trajectory, part),
        )

    def _find_searchable_entries(
        self, tasks: Sequence[tuple[int, str]]
    ) -> dict[tuple[int, str], tuple[str, int, bool]]:
        """The id, the slot and `is_protected` of the searchable entry of each of these tasks that has one."""
        tasks_by_part = defaultdict(list)
        for part, task in tasks:
            if task:
                tasks_by_part[part].append(task)
        select = (
            "SELECT task, id, slot, is_protected FROM entries INDEXED BY entries_by_task "
            "WHERE part = ? AND task IN ({}) AND slot > 0"
        )
        return {
            (part, task): (id, slot, is_protected)
            for part, task_ids in tasks_by_part.items()
            for task, id, slot, is_protected in self.database.select_in_batches(select, task_ids, part)
        }

    def _find_forgotten_ids(self, ids: Sequence[str]) -> set[str]:
        return {
            id
            for (id,) in self.database.select_in_batches(
                "SELECT id FROM tombstones WHERE forgotten AND id IN ({})", ids
            )
        }

    def get_entry_statuses(self, ids: Sequence[str]) -> dict[str, EntryStatus]:
        select_entries = "SELECT id, namespace, seq, expires, 1, 0, slot > 0 FROM entries JOIN parts USING (part)"
        select_tombstones = "SELECT id, namespace, seq, expires, 0, forgotten, 0 FROM tombstones"
        return {
            id: EntryStatus(namespace, seq, expires, *map(bool, flags))
            for select in (select_tombstones, select_entries)
            for id, namespace, seq, expires, *flags in self.database.select_in_batches(
                select + " WHERE id IN ({})", ids
            )
        }

    def find_task_aliases(self, namespace: str, wordings: Sequence[str]) -> list[tuple[str, str]]:
        """Pairs of a wording key and a task id."""
        select = "SELECT wording, task FROM task_aliases WHERE namespace = ? AND wording IN ({})"
        return self.database.select_in_batches(select, wordings, namespace)

    def list_revisions(self, tasks: Sequence[tuple[str, str, str]], searchable_only: bool) -> list[tuple[bytes, bool]]:
        """The packed entries of each (namespace, shelf, task id), each with `is_searchable`."""
        select = "SELECT body, slot IS NOT NULL FROM entries INDEXED BY entries_by_task WHERE part = ? AND task = ?"
        select += " AND slot > 0" if searchable_only else ""
        return [
            (body, bool(is_searchable))
            for namespace, shelf, task_id in tasks
            for body, is_searchable in self._sql.execute(select, (self.parts.get((namespace, shelf)), task_id))
        ]

    def get_removal_seq(self, id: str) -> int:
        """The sequence number of an entry's removal; 0 if it was not removed here."""
        return max(
            (seq for (seq,) in self._sql.execute("SELECT removed FROM tombstones WHERE id = ?", (id,))), default=0
        )

    def read_bodies(self, ids: Sequence[str]) -> list[bytes]:
        return [body for (body,) in self.database.select_in_batches("SELECT body FROM entries WHERE id IN ({})", ids)]

    def read_page(
        self, namespace: str, shelf: str, after_seq: int, limit: int, searchable_only: bool
    ) -> list[tuple[int, bytes]]:
        """Sequence numbers and packed entries, oldest first. With `searchable_only`, omits replaced entries."""
        rows = self._sql.execute(
            "SELECT seq, body FROM entries INDEXED BY entries_in_order "
            "WHERE part = ? AND seq > ? AND (slot IS NOT NULL OR NOT ?) ORDER BY seq LIMIT ?",
            (self.parts.get((namespace, shelf)), after_seq, searchable_only, limit),
        )
        page, byte_count = [], 0
        with contextlib.closing(rows):
            while byte_count < _PAGE_BYTES and (row := rows.fetchone()):
                page.append(row)
                byte_count += len(row[1])
        return page

    def count_entries(self, part: int) -> int:
        return self._sql.execute("SELECT entries FROM parts WHERE part = ?", (part,)).fetchone()[0]

    def count_searchable(self, part: int) -> int:
        return self._sql.execute("SELECT count(*) FROM entries WHERE part = ? AND slot > 0", (part,)).fetchone()[0]

    def count_shelves(self, namespace: str | None) -> list[ShelfCounts]:
        select = "SELECT part, namespace, shelf, entries, trajectories, evicted FROM parts WHERE entries > 0"
        rows = (
            self._sql.execute(select)
            if namespace is None
            else self._sql.execute(f"{select} AND namespace = ?", (namespace,))
        )
        return [ShelfCounts._make([*counts, self.count_searchable(part)]) for part, *counts in rows.fetchall()]

    def read_slots(self, part: int, slots: Sequence[int]) -> list[tuple[int, str, str, bytes, bytes]]:
        """Slot, id, task, vector and packed entry."""
        select = "SELECT slot, id, task, vector, body FROM entries WHERE part = ? AND slot IN ({})"
        return self.database.select_in_batches(select, slots, part)

    def iter_filled_slots(self, part: int, seq: int) -> Iterator[tuple[NDArray[np.int64], Vectors]]:
        """The slots above `seq` that are in use, with their vectors, in ascending batches."""
        select = "SELECT slot, vector FROM entries WHERE part = ? AND slot > ? ORDER BY slot LIMIT ?"
        while rows := self._sql.execute(select, (part, seq, _REPLAY_ROWS)).fetchall():
            slots, vectors = zip(*rows, strict=True)
            yield np.array(slots, np.int64), np.frombuffer(b"".join(vectors), np.float32).reshape(len(rows), -1)
            seq = slots[-1]

    def list_vacated_slots(self, part: int, seq: int) -> NDArray[np.int64]:
        """The slots up to `seq` that were vacated after it."""
        rows = self._sql.execute("SELECT slot FROM vacated WHERE part = ?1 AND seq > ?2 AND slot <= ?2", (part, seq))
        return np.fromiter((slot for (slot,) in rows), np.int64)
