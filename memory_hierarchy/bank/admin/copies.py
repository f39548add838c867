"""Copies, backups and restores. Each new bank has a new id, so no cache confuses it with the source."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from ....protocols.errors import HiveError, InputError
from ..database import LOG_FILE
from ..manifest import (
    FORMATS,
    MANIFEST_FILE,
    Manifest,
    get_shard_directory,
    read_manifest,
    write_manifest,
)
from .contents import BankReader, BankWriter
from .distribution import finish_distribution, plan_distribution, recover_and_read_manifest
from .logs import ReadableLog, open_local_logs
from .node_disk import TRANSFER_NAME, ShardListing
from .nodes import SINGLE_NODE, OtherNodes
from .rebuilding import MAX_SHARDS, derive_manifest
from .snapshots import find_orphaned_reflections, read_heads
from .staging import (
    create_directory_atomically,
    is_missing_or_empty,
    recover_replacement,
    replace_bank_atomically,
    translate_disk_errors,
)

BACKUP_FILE = "backup.json"

_BACKUP_FORMAT = 1


def copy_bank(source: Path, target: Path, nodes: OtherNodes = SINGLE_NODE) -> Manifest:
    """Copies a bank, running or not, to a new directory on this node, with every write acknowledged before the call."""
    source = Path(source)
    manifest = recover_and_read_manifest(source, nodes)
    with create_directory_atomically(Path(target)) as staging_directory:
        # Copy index snapshots first: one older than its log is replayed, while a newer one would be inconsistent.
        for snapshot in source.glob("shard-*/index/*.index"):
            snapshot_copy = staging_directory / snapshot.relative_to(source)
            snapshot_copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(snapshot, snapshot_copy)
        _copy_logs(source, staging_directory, manifest, nodes)
        manifest = _assign_new_id(staging_directory, manifest)
        write_manifest(staging_directory, manifest)
    return manifest


def backup(
    source: Path, target: Path, attachments: Mapping[str, bytes] | None = None, nodes: OtherNodes = SINGLE_NODE
) -> Manifest:
    """Writes a bank's logs and `attachments` to a new directory, with checksums. The bank may be running."""
    source = Path(source)
    manifest = recover_and_read_manifest(source, nodes)
    with create_directory_atomically(Path(target)) as staging_directory:
        _copy_logs(source, staging_directory, manifest, nodes)
        for index in range(manifest.shards):
            shard_directory = get_shard_directory(staging_directory, index)
            (shard_directory / LOG_FILE).rename(staging_directory / _format_log_name(index))
            shutil.rmtree(shard_directory)
        for name, data in (attachments or {}).items():
            (staging_directory / name).write_bytes(data)
        checksums = {path.name: _compute_checksum(path) for path in sorted(staging_directory.iterdir())}
        backup_metadata = {"format": _BACKUP_FORMAT, "manifest": dataclasses.asdict(manifest), "sha256": checksums}
        (staging_directory / BACKUP_FILE).write_text(json.dumps(backup_metadata, indent=2))
    return manifest


def verify_backup(directory: Path) -> Manifest:
    """Verifies every file's checksum, and returns the manifest of the bank that was backed up."""
    directory = Path(directory)
    try:
        backup_metadata = json.loads((directory / BACKUP_FILE).read_bytes())
        if backup_metadata["format"] != _BACKUP_FORMAT or backup_metadata["manifest"]["format"] not in FORMATS:
            raise InputError(f"The backup {directory} has a format that this release cannot read. Upgrade latenthive.")
        manifest = Manifest(**backup_metadata["manifest"])
        names = {path.name for path in directory.iterdir()} & set(backup_metadata["sha256"])
        for name in sorted({*map(_format_log_name, range(min(manifest.shards, MAX_SHARDS))), *names}):
            if _compute_checksum(directory / name) != backup_metadata["sha256"][name]:
                raise InputError(f"{directory / name} is damaged: its checksum does not match. Use another backup.")
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{directory} is not a complete backup ({error}). Pass a directory from `bank backup`."
        ) from None
    return manifest


def restore(source: Path, target: Path, *, replace: bool = False, nodes: OtherNodes = SINGLE_NODE) -> Manifest:
    """Makes `target` the bank that was backed up in `source`, spread over `nodes`, with no composer published.

    With `replace`, the forgotten ids, grants and composer of the replaced bank's readable shards carry over, so a
    restore undoes no forget and no revocation.
    """
    source, target = Path(source), Path(target)
    backup_manifest = verify_backup(source)
    recover_replacement(target)
    is_new = is_missing_or_empty(target)
    if not replace:
        if not is_new:
            raise InputError(f"{target} already contains a bank. Restore to a new directory, or pass --replace.")
        nodes.reject_foreign_shards(target, None)
    elif not (is_new or (target / MANIFEST_FILE).exists() or any(target.glob("shard-*"))):
        raise InputError(f"{target} contains files, but no bank to replace. Restore to a new directory.")
    with contextlib.ExitStack() as stack, translate_disk_errors(target):
        old_logs = nodes.lock_readable_shards(target, stack)
        first_log = _select_first_shard(target, old_logs)
        staging_directory = stack.enter_context(
            (create_directory_atomically if is_new else replace_bank_atomically)(target)
        )
        shutil.rmtree(target / TRANSFER_NAME, ignore_errors=True)
        for index in range(backup_manifest.shards):
            get_shard_directory(staging_directory, index).mkdir(mode=0o700)
            shutil.copyfile(source / _format_log_name(index), get_shard_directory(staging_directory, index) / LOG_FILE)
        manifest = _assign_new_id(staging_directory, backup_manifest)
        with open_local_logs(staging_directory, manifest) as logs:
            writer = BankWriter(logs)
            writer.forget_entries(BankReader(list(old_logs.values())).get_forgotten_ids())
            writer.set_composer(first_log)
            if first_log is not None:
                writer.set_grants(BankReader([first_log]).list_grants(), replace=True)
            writer.propagate_forgets()
        plan_distribution(staging_directory if is_new else target, manifest, nodes)
        write_manifest(staging_directory, manifest)
    finish_distribution(target, nodes)
    return manifest


def _select_first_shard(directory: Path, logs: Mapping[ShardListing, ReadableLog]) -> ReadableLog | None:
    """Shard 0, which has the grants. A stale one, of an earlier bank, could undo a revocation."""
    bank_id = None
    with contextlib.suppress(HiveError):
        bank_id = read_manifest(directory).id
    return next((log for shard, log in logs.items() if shard.index == 0 and bank_id in (None, shard.bank_id)), None)


def _copy_logs(source: Path, target: Path, manifest: Manifest, nodes: OtherNodes) -> None:
    """Copies the logs of a possibly running bank into shard directories in `target`, and makes them consistent."""
    start_heads = read_heads(source, manifest, nodes)
    addresses = nodes.locate_shards(source, manifest)
    for index in range(manifest.shards):
        get_shard_directory(target, index).mkdir(mode=0o700, exist_ok=True)
        # One snapshot at a time, since a shard's write-ahead log grows while one is open.
        with contextlib.closing(nodes.open_log(source, index, manifest, addresses.get(index), as_owner=False)) as log:
            log.copy_to(get_shard_directory(target, index) / LOG_FILE)
    with open_local_logs(target, manifest) as logs:
        writer = BankWriter(logs)
        writer.remove_entries(sorted(find_orphaned_reflections(logs, start_heads)))
        writer.remove_expired()
        writer.propagate_forgets()


def _assign_new_id(directory: Path, manifest: Manifest) -> Manifest:
    new_manifest = derive_manifest(manifest)
    with open_local_logs(directory, manifest) as logs:
        for log in logs:
            with log.transaction():
                log.set("manifest", json.dumps(dataclasses.asdict(new_manifest)))
    return new_manifest


def _format_log_name(index: int) -> str:
    return f"shard-{index}.sqlite"


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
