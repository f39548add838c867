"""Atomic, durable file writes, and cleanup of the temporary files that a crash leaves."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ...protocols.errors import ServiceError
from .failures import get_remedy


def write_durably(path: Path, data: bytes) -> None:
    """Once this returns, the file survives a crash. Until then, readers see the old one."""
    try:
        with replace_atomically(path) as file:
            file.write(data)
    except OSError as error:
        raise ServiceError(f"Cannot write {path}: {error.strerror}. {get_remedy(error)}") from None


def fsync_path(path: Path) -> None:
    """Flushes a file's contents, or a directory's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that atomically replaces `path` when the block exits. A crash leaves the old file."""
    temporary_path = path.with_name(f".{path.name[:200]}.{secrets.token_hex(4)}.unfinished")
    try:
        with temporary_path.open("xb") as file, mark_in_use(temporary_path):
            yield file
            file.flush()
            fsync_path(temporary_path)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    fsync_path(path.parent)


@contextmanager
def mark_in_use(path: Path) -> Iterator[None]:
    """Locks a temporary file or directory against `remove_if_orphaned`, until the block or the process ends."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def remove_if_orphaned(path: Path) -> None:
    with suppress(BlockingIOError, FileNotFoundError), mark_in_use(path):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
