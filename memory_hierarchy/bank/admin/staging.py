"""Creates or replaces a directory so that a crash leaves the old or the new contents, never an openable mixture."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ....protocols.errors import InputError, ServiceError
from ...io.durable import fsync_path
from ...io.failures import get_remedy
from ..manifest import MANIFEST_FILE, get_shard_directory, read_manifest

_STAGING_NAME = ".next"


@contextlib.contextmanager
def translate_disk_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServiceError(f"Cannot modify {directory}: {error}. {get_remedy(error)}") from error


def is_missing_or_empty(directory: Path) -> bool:
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))


def get_staging_directory(directory: Path) -> Path:
    """Where `create_directory_atomically` builds `directory`. If it exists, the build is running or was killed."""
    return directory.with_name(f".{directory.name}.partial")


@contextlib.contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yields a hidden staging directory, which is renamed to `directory` once the block completes."""
    directory = directory.resolve()
    with translate_disk_errors(directory):
        if not is_missing_or_empty(directory):
            raise InputError(f"{directory} exists already. Specify a new or an empty directory.")
        staging_directory = get_staging_directory(directory)
        staging_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with lock_directory(staging_directory):
            for stale_path in staging_directory.iterdir():
                if stale_path.is_dir():
                    shutil.rmtree(stale_path)
                else:
                    stale_path.unlink()
            try:
                yield staging_directory
                _sync_tree(staging_directory)
                staging_directory.rename(directory)
            except BaseException:
                shutil.rmtree(staging_directory, ignore_errors=True)
                raise
        fsync_path(directory.parent)


@contextlib.contextmanager
def replace_bank_atomically(directory: Path) -> Iterator[Path]:
    """Yields a staging directory whose bank then replaces the one in `directory`. Hold the old shards' owner locks.

    The commit point is the rename of the old shard 0. From then until the new manifest is installed, opening the bank
    fails, and `recover_bank` completes the replacement.
    """
    staging_directory = directory / _STAGING_NAME
    with translate_disk_errors(directory), lock_directory(directory):
        _finish_replacement(directory)
        staging_directory.mkdir(mode=0o700)
        try:
            yield staging_directory
            _sync_tree(staging_directory)
        except BaseException:
            _delete_staging_directory(staging_directory)
            raise
        _move_old_shard(directory, get_shard_directory(directory, 0))
        _finish_replacement(directory)


def recover_bank(directory: Path) -> None:
    """Completes or rolls back an interrupted reshard or restore, or raises ServiceError if that needs other nodes."""
    recover_replacement(directory)
    if is_distribution_pending(Path(directory)):
        raise ServiceError(
            f"A reshard or restore of {directory} has not finished moving shards between nodes. "
            "If it was interrupted, run `latenthive bank stats` on the run directory to complete it."
        )


def get_plan_path(directory: Path, bank_id: str) -> Path:
    """The plan that `distribution` follows. It takes effect when the bank `bank_id` is committed."""
    return directory / f".distribution-{bank_id}.json"


def is_distribution_pending(directory: Path) -> bool:
    has_plan = any(directory.glob(get_plan_path(directory, "*").name))
    return has_plan and get_plan_path(directory, read_manifest(directory).id).exists()


def recover_replacement(directory: Path) -> None:
    """Completes or rolls back an interrupted `replace_bank_atomically`."""
    if (Path(directory) / _STAGING_NAME).exists():
        with translate_disk_errors(directory), lock_directory(Path(directory)):
            _finish_replacement(Path(directory))


def _finish_replacement(directory: Path) -> None:
    staging_directory = directory / _STAGING_NAME
    is_committed = (staging_directory / MANIFEST_FILE).exists() and (staging_directory / "old").exists()
    if is_committed and not (
        get_shard_directory(staging_directory, 0).exists() and get_shard_directory(directory, 0).exists()
    ):
        shard_count = read_manifest(staging_directory).shards
        installed_shards = {
            get_shard_directory(directory, n)
            for n in range(shard_count)
            if not get_shard_directory(staging_directory, n).exists()
        }
        for old_shard in set(directory.glob("shard-*")) - installed_shards:
            _move_old_shard(directory, old_shard)
        for index in reversed(range(shard_count)):
            if get_shard_directory(directory, index) not in installed_shards:
                get_shard_directory(staging_directory, index).rename(get_shard_directory(directory, index))
                fsync_path(directory)
        (staging_directory / MANIFEST_FILE).replace(directory / MANIFEST_FILE)
        fsync_path(directory)
    if staging_directory.exists():
        _delete_staging_directory(staging_directory)


def _move_old_shard(directory: Path, shard: Path) -> None:
    old_shards_directory = directory / _STAGING_NAME / "old"
    old_shards_directory.mkdir(exist_ok=True)
    fsync_path(old_shards_directory.parent)
    if os.path.lexists(shard):
        shard.rename(old_shards_directory / shard.name)
        fsync_path(directory)


def _delete_staging_directory(staging_directory: Path) -> None:
    # First, so that a partly deleted bank is never committed.
    (staging_directory / MANIFEST_FILE).unlink(missing_ok=True)
    fsync_path(staging_directory)
    shutil.rmtree(staging_directory)


def _sync_tree(root: Path) -> None:
    for path in [*root.rglob("*"), root]:
        fsync_path(path)


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ServiceError(f"Another command is rewriting {directory}. Wait for it to finish.") from None
        yield
    finally:
        os.close(descriptor)
