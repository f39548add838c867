"""Opens the shard logs on this node's disk."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from ....protocols.errors import InputError, ServiceError
from ...io.failures import require_open_files
from ..database import LOG_FILE, Database
from ..manifest import Manifest, get_shard_directory, open_shard


class ReadableLog(Protocol):
    """A shard's log, on this node or on another."""

    path: Path

    def select_rows(self, statement: str, *parameters: Any) -> Iterator[Any]: ...

    def get(self, name: str, default: Any = None) -> Any: ...

    def copy_to(self, target: Path) -> None: ...

    def close(self) -> None: ...


class LogView(Database):
    """A read-only snapshot of a log. It takes no owner lock, so the shard may be running."""

    def __init__(self, shard_directory: Path) -> None:
        self.path = shard_directory / LOG_FILE
        if not self.path.is_file():
            raise ServiceError(f"The bank's shard {shard_directory} is missing. Restore the directory or a backup.")
        with contextlib.ExitStack() as cleanup_stack, self.translate_errors():
            # SQLite reads a log through side files, which it cannot create in a read-only directory. Without a
            # write-ahead log no writer has it open.
            is_immutable = not os.access(shard_directory, os.W_OK) and not Path(f"{self.path}-wal").exists()
            uri = f"{self.path.resolve().as_uri()}?mode=ro&immutable={is_immutable:d}"
            self.connection = sqlite3.connect(uri, uri=True, isolation_level=None)
            cleanup_stack.callback(self.connection.close)
            self.connection.execute("BEGIN")
            self.bank_id: str | None = json.loads(self.get("manifest", "{}")).get("id")
            self.shard_index: int | None = self.get("index")
            cleanup_stack.pop_all()

    def close(self) -> None:
        self.connection.close()


def open_log(directory: Path, index: int, manifest: Manifest, as_owner: bool) -> Database:
    """Opens shard `index` of the bank in `directory`: with its owner lock, or else as a read-only snapshot."""
    if as_owner:
        return open_shard(directory, index, manifest)
    view = LogView(get_shard_directory(directory, index))
    if (view.bank_id, view.shard_index) != (manifest.id, index):
        view.close()
        raise InputError(f"{view.path.parent} is not shard {index} of this bank. Restore the correct directory.")
    return view


def lock_if_readable(shard_directory: Path) -> Database | None:
    """Opens a shard of any bank as its owner. Returns None if it is damaged."""
    try:
        with contextlib.ExitStack() as cleanup_stack:
            database = cleanup_stack.enter_context(contextlib.closing(Database(shard_directory)))
            for table in ("tombstones", "grants"):
                for _ in database.select_rows(f"SELECT * FROM {table}"):
                    pass
            cleanup_stack.pop_all()
    except ServiceError as error:
        # Any other failure, such as a running owner, must abort the caller. filelock's Timeout is an OSError.
        if isinstance(error.__context__, OSError | sqlite3.OperationalError):
            raise
        return None
    return database


def require_shard_files(shard_count: int) -> None:
    """Each open shard takes a lock, a log and two side files."""
    require_open_files(4 * shard_count + 64, f"Opening {shard_count} shards in one process")


@contextlib.contextmanager
def open_local_logs(directory: Path, manifest: Manifest) -> Iterator[list[Database]]:
    """Opens every shard's log as its owner. All must be on this node."""
    require_shard_files(manifest.shards)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(open_shard(directory, index, manifest)))
            for index in range(manifest.shards)
        ]
