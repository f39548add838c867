"""A shard's SQLite file: schema, durability settings and exclusive owner lock."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...protocols.codec import DamagedEntryError
from ...protocols.errors import InputError, ServiceError
from ..io.failures import get_remedy
from .migrations import TASK_ALIASES_TABLE, migrate_from_format_1

LOG_FORMAT = 2
LOG_FILE = "log.sqlite"
OWNER_LOCK_FILE = "owner.lock"

_OWNER_LOCK_TIMEOUT_SECONDS = 2.0  # A stopping owner may not have released the lock yet.
_VALUES_PER_STATEMENT = 900

_SCHEMA = f"""
CREATE TABLE meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
-- A part is one shelf of one namespace. Each has its own vector index.
CREATE TABLE parts (
    part INTEGER PRIMARY KEY, namespace TEXT, shelf TEXT, entries INTEGER DEFAULT 0, trajectories INTEGER DEFAULT 0,
    evicted INTEGER DEFAULT 0, UNIQUE (namespace, shelf));
-- `slot` is the entry's id in the index: the sequence number at which it became searchable, or null once replaced.
-- `is_protected` marks a demonstration, or an entry that replaced one. Those are evicted last.
CREATE TABLE entries (
    seq INTEGER PRIMARY KEY, id TEXT UNIQUE, part INTEGER, slot INTEGER, task TEXT, is_trajectory INTEGER,
    expires REAL, vector BLOB, body BLOB, is_protected INTEGER DEFAULT 0);
CREATE INDEX entries_in_order ON entries (part);
CREATE INDEX entries_by_slot ON entries (part, slot) WHERE slot IS NOT NULL;
CREATE INDEX entries_by_task ON entries (part, task, slot);
CREATE INDEX entries_by_expiry ON entries (expires) WHERE expires IS NOT NULL;
-- Slots given up, for replay onto an index snapshot.
CREATE TABLE vacated (part INTEGER, seq INTEGER, slot INTEGER, PRIMARY KEY (part, seq)) WITHOUT ROWID;
-- Entries that have left. Every shard holds every forgotten id, since a reflection on it may be sent to any.
CREATE TABLE tombstones (
    id TEXT PRIMARY KEY, namespace TEXT, seq INTEGER, removed INTEGER, forgotten INTEGER, expires REAL) WITHOUT ROWID;
CREATE TABLE derivations (source TEXT, id TEXT, PRIMARY KEY (source, id)) WITHOUT ROWID;
CREATE TABLE records (namespace TEXT, task TEXT, key TEXT, value BLOB, UNIQUE (namespace, task, key));
CREATE TABLE outcomes (operation TEXT PRIMARY KEY, result INTEGER, time REAL) WITHOUT ROWID;
CREATE INDEX outcomes_by_time ON outcomes (time);
CREATE TABLE grants (subject TEXT, namespace TEXT, name TEXT, PRIMARY KEY (subject, namespace, name)) WITHOUT ROWID;
{TASK_ALIASES_TABLE};
"""


class Database:
    """Whatever `transaction` has committed survives a power failure."""

    def __init__(self, directory: Path, create: bool = False) -> None:
        self.path = directory / LOG_FILE
        if not (create or self.path.is_file()):
            raise ServiceError(
                f"The bank's shard {directory} is missing. Restore the directory or a backup; "
                "recreating it empty would silently lose its entries."
            )
        self._owner_lock = FileLock(directory / OWNER_LOCK_FILE, thread_local=False)
        with contextlib.ExitStack() as cleanup_stack, self.translate_errors():
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                self._owner_lock.acquire(timeout=_OWNER_LOCK_TIMEOUT_SECONDS)
            except Timeout:
                raise ServiceError(f"Another process has {directory} open. Stop it, or work on a copy.") from None
            cleanup_stack.callback(self._owner_lock.release)
            self.connection = sqlite3.connect(
                self.path, isolation_level=None, check_same_thread=False, cached_statements=512
            )
            cleanup_stack.callback(self.connection.close)
            self.connection.executescript(
                "PRAGMA page_size=8192; PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON;"
                "PRAGMA secure_delete=ON; PRAGMA cache_size=-32768; PRAGMA wal_autocheckpoint=4096;"
            )
            (format_version,) = self.connection.execute("PRAGMA user_version").fetchone()
            if create and format_version == 0:
                self.connection.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version={LOG_FORMAT}; COMMIT;")
            elif format_version == 0:
                raise ServiceError(f"{self.path} is empty or is not a shard's log. Restore it from a backup.")
            elif format_version == 1:
                with self.transaction():
                    migrate_from_format_1(self.connection)
                    self.connection.execute(f"PRAGMA user_version={LOG_FORMAT}")
            elif format_version != LOG_FORMAT:
                raise InputError(
                    f"{self.path} has format {format_version}, and this release reads {LOG_FORMAT}. Upgrade latenthive."
                )
            cleanup_stack.pop_all()

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise ServiceError(f"Cannot use {self.path}: {error}. {get_remedy(error)}") from error
        except DamagedEntryError as error:
            raise ServiceError(f"{self.path} holds an entry that cannot be decoded. Restore a backup.") from error

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self.translate_errors():
            self.connection.execute("BEGIN IMMEDIATE")
            try:
                yield
                self.connection.execute("COMMIT")
            finally:
                self.connection.rollback()

    def select_in_batches(self, statement: str, values: Sequence[Any], *leading_parameters: Any) -> list[Any]:
        """Runs `statement` in batches, with `{}` as the placeholders for `values`, after `leading_parameters`."""
        rows = []
        for batch in batched(values, _VALUES_PER_STATEMENT, strict=False):
            rows += self.connection.execute(
                statement.format(",".join("?" * len(batch))), (*leading_parameters, *batch)
            ).fetchall()
        return rows

    def select_rows(self, statement: str, *parameters: Any) -> Iterator[Any]:
        with self.translate_errors():
            cursor = self.connection.execute(statement, parameters)
            while rows := cursor.fetchmany(16):
                yield from rows

    def copy_to(self, target: Path) -> None:
        """Ends any open snapshot, and copies the latest committed state to the new file `target`."""
        with self.translate_errors():
            self.connection.rollback()
            # Unlike a page copy, VACUUM INTO reads every row, and so detects corruption.
            self.connection.execute("VACUUM INTO ?", (str(target),))

    def get(self, name: str, default: Any = None) -> Any:
        row = self.connection.execute("SELECT value FROM meta WHERE name = ?", (name,)).fetchone()
        return default if row is None else row[0]

    def set(self, name: str, value: Any) -> None:
        self.connection.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (name, value))

    def truncate_wal(self) -> bool:
        """Truncates the write-ahead log, which would otherwise keep copies of deleted rows.

        Returns False at once if a reader's snapshot prevents it, since waiting would block the shard.
        """
        with self.translate_errors():
            (busy_timeout,) = self.connection.execute("PRAGMA busy_timeout").fetchone()
            self.connection.execute("PRAGMA busy_timeout=0")
            try:
                return not self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            finally:
                self.connection.execute(f"PRAGMA busy_timeout={busy_timeout:d}")

    def close(self) -> None:
        self.connection.close()
        self._owner_lock.release()
