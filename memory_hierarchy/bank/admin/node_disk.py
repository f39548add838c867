"""The operations that a bank command runs on another node's disk, and the client of a log opened there."""

import contextlib
import itertools
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....protocols.errors import HiveError, ServiceError
from ...io.durable import fsync_path
from ...io.failures import get_remedy
from ..database import LOG_FILE, Database
from ..manifest import MANIFEST_FILE, Manifest, get_shard_directory
from .logs import LogView, lock_if_readable, open_log, require_shard_files
from .staging import translate_disk_errors

CHUNK_BYTES = 1 << 19
"""The size of one transfer. An export holds one chunk per shard in memory."""
TRANSFER_NAME = ".transfer"

_VALUE_OVERHEAD_BYTES = 32


@dataclass(frozen=True, slots=True)
class ShardListing:
    """Equal listings on two nodes are one directory on a shared file system."""

    index: int
    bank_id: str | None
    """None if the log cannot be read."""
    inodes: tuple[int, int]


def list_shards(directory: Path) -> list[ShardListing]:
    listings = []
    for path in sorted(directory.glob(f"shard-*/{LOG_FILE}")):
        if (suffix := path.parent.name.removeprefix("shard-")).isdecimal():
            bank_id = None
            with contextlib.suppress(ServiceError), contextlib.closing(LogView(path.parent)) as view:
                bank_id = view.bank_id
            listings.append(ShardListing(int(suffix), bank_id, (path.parent.stat().st_ino, path.stat().st_ino)))
    return listings


class NodeDisk:
    """Runs on one node. Logs and cursors stay open between calls, under integer handles."""

    def __init__(self) -> None:
        self._handles = itertools.count()
        self._logs: dict[int, Database] = {}
        self._cursors: dict[int, Iterator[Any]] = {}

    def list_shards(self, directory: Path) -> list[ShardListing]:
        return list_shards(directory)

    def has_file(self, path: Path) -> bool:
        return path.exists()

    def open_log(self, directory: Path, index: int, manifest: Manifest, as_owner: bool) -> int:
        return self._register_log(open_log(directory, index, manifest, as_owner))

    def lock_if_readable(self, shard_directory: Path) -> int | None:
        log = lock_if_readable(shard_directory)
        return None if log is None else self._register_log(log)

    def close_log(self, log_handle: int) -> None:
        self._logs.pop(log_handle).close()

    def start_query(self, log_handle: int, statement: str, parameters: tuple[Any, ...]) -> tuple[list[Any], int | None]:
        cursor_handle = next(self._handles)
        self._cursors[cursor_handle] = self._logs[log_handle].select_rows(statement, *parameters)
        return self.fetch_rows(cursor_handle)

    def fetch_rows(self, cursor_handle: int) -> tuple[list[Any], int | None]:
        """Returns about `CHUNK_BYTES` of rows, and the cursor's handle, or None after the last row."""
        rows, byte_count = [], 0
        for row in self._cursors[cursor_handle]:
            rows.append(row)
            byte_count += sum(len(value) for value in row if isinstance(value, bytes | str))
            byte_count += _VALUE_OVERHEAD_BYTES * len(row)
            if byte_count >= CHUNK_BYTES:
                return rows, cursor_handle
        del self._cursors[cursor_handle]
        return rows, None

    def write_chunk(self, directory: Path, offset: int, data: bytes) -> None:
        """Appends to the log that `install_shard` installs. Offset 0 starts a new log."""
        with translate_disk_errors(directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (directory / TRANSFER_NAME).mkdir(mode=0o700, exist_ok=True)
            with (directory / TRANSFER_NAME / LOG_FILE).open("ab" if offset else "wb") as file:
                file.write(data)

    def install_shard(self, directory: Path, index: int) -> None:
        """Replaces any copy that an interrupted move installed. The sender still has the original."""
        with translate_disk_errors(directory):
            fsync_path(directory / TRANSFER_NAME / LOG_FILE)
            fsync_path(directory / TRANSFER_NAME)
            shutil.rmtree(get_shard_directory(directory, index), ignore_errors=True)
            (directory / TRANSFER_NAME).rename(get_shard_directory(directory, index))
            for path in (directory, directory.parent, directory.parent.parent):
                fsync_path(path)

    def remove_transfer(self, directory: Path) -> None:
        shutil.rmtree(directory / TRANSFER_NAME, ignore_errors=True)

    def remove_shards(self, directory: Path) -> None:
        if (directory / MANIFEST_FILE).exists():
            raise ServiceError(f"Another node has a bank of its own in {directory}. Move it elsewhere, and run again.")
        if directory.exists():
            with translate_disk_errors(directory):
                for path in [*directory.glob("shard-*"), *directory.glob(TRANSFER_NAME)]:
                    shutil.rmtree(path)
                fsync_path(directory)

    def _register_log(self, log: Database) -> int:
        handle = next(self._handles)
        self._logs[handle] = log
        require_shard_files(len(self._logs))
        return handle


@contextlib.contextmanager
def name_shard_in_errors(index: int, address: str) -> Iterator[None]:
    try:
        yield
    except HiveError as error:
        raise type(error)(f"Shard {index}, on the node {address}: {error}") from None


class RemoteLog:
    """A `ReadableLog` on another node. Rows are streamed, so no node stores a temporary copy."""

    def __init__(self, disk: NodeDisk, handle: int, address: str, directory: Path, index: int) -> None:
        self.path = Path(f"{address}:{get_shard_directory(directory, index)}") / LOG_FILE
        self._disk, self._handle, self._address, self._index = disk, handle, address, index

    def select_rows(self, statement: str, *parameters: Any) -> Iterator[Any]:
        rows, cursor_handle = self._call(self._disk.start_query, self._handle, statement, parameters)
        yield from rows
        while cursor_handle is not None:
            rows, cursor_handle = self._call(self._disk.fetch_rows, cursor_handle)
            yield from rows

    def get(self, name: str, default: Any = None) -> Any:
        return next(self.select_rows("SELECT value FROM meta WHERE name = ?", name), (default,))[0]

    def copy_to(self, target: Path) -> None:
        schema = list(self.select_rows("SELECT type, name, sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY rowid"))
        try:
            with contextlib.closing(sqlite3.connect(target, isolation_level=None)) as connection:
                for pragma in ("page_size", "user_version"):
                    ((value,),) = self.select_rows(f"PRAGMA {pragma}")
                    connection.execute(f"PRAGMA {pragma}={value:d}")
                # The caller discards the target on failure, so it needs no journal.
                connection.executescript("PRAGMA journal_mode=OFF; PRAGMA secure_delete=ON; BEGIN")
                for object_type, name, definition in schema:
                    connection.execute(definition)
                    if object_type == "table":
                        placeholders = ",".join("?" for _ in connection.execute(f'PRAGMA table_info("{name}")'))
                        rows = self.select_rows(f'SELECT * FROM "{name}"')
                        connection.executemany(f'INSERT INTO "{name}" VALUES ({placeholders})', rows)
                connection.execute("COMMIT")
        except sqlite3.Error as error:
            raise ServiceError(f"Cannot write {target}: {error}. {get_remedy(error)}") from error

    def close(self) -> None:
        with contextlib.suppress(ServiceError):  # A node that is down holds no lock.
            self._disk.close_log(self._handle)

    def _call[T](self, method: Callable[..., T], *args: Any) -> T:
        with name_shard_in_errors(self._index, self._address):
            return method(*args)
