"""Writes a bank's contents to new shards, under a new bank id: resharding and re-embedding."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np

from ....protocols.errors import InputError
from ..manifest import EMBEDDING_VERSION, PROBE_TEXT, Manifest, create_shard, write_manifest
from ..rows import EntryRow
from .contents import ADMIN_BATCH_SIZE, BankReader, BankWriter, EmbedFunction, ProgressCallback
from .distribution import finish_distribution, plan_distribution, recover_and_read_manifest
from .logs import open_local_logs, require_shard_files
from .nodes import SINGLE_NODE, OtherNodes
from .snapshots import open_snapshot
from .staging import create_directory_atomically, replace_bank_atomically

MAX_SHARDS = 256


def check_shard_count(shards: int) -> None:
    if not 1 <= shards <= MAX_SHARDS:
        raise InputError(f"shards must be from 1 to {MAX_SHARDS}, got {shards}.")


def reshard(
    folder: Path, shards: int, advance: ProgressCallback = lambda count: None, nodes: OtherNodes = SINGLE_NODE
) -> Manifest:
    """Redistributes a stopped bank over `shards` shards. This node needs disk space for a temporary whole copy."""
    check_shard_count(shards)
    old_manifest = recover_and_read_manifest(Path(folder), nodes)
    if shards == old_manifest.shards:
        return old_manifest
    manifest = derive_manifest(old_manifest, shards=shards)
    with rebuild_bank(Path(folder), old_manifest, manifest, nodes, advance):
        return manifest


def copy_resharded(source: Path, target: Path, shards: int, advance: ProgressCallback, nodes: OtherNodes) -> Manifest:
    """Writes a snapshot of a bank, running or not, to `shards` shards in a new directory. No composer is published."""
    check_shard_count(shards)
    old_manifest = recover_and_read_manifest(source, nodes)
    manifest = derive_manifest(old_manifest, shards=shards)
    require_shard_files(old_manifest.shards + shards)
    nodes.reject_foreign_shards(target, None)
    with create_directory_atomically(target) as staging_directory:
        with open_snapshot(source, old_manifest, nodes) as reader, _create_bank(staging_directory, manifest) as writer:
            _copy_contents(reader, writer, None, advance)
        plan_distribution(staging_directory, manifest, nodes)
    finish_distribution(target, nodes)
    return manifest


def reembed(
    folder: Path,
    embedder: str,
    embed: EmbedFunction,
    advance: ProgressCallback = lambda count: None,
    nodes: OtherNodes = SINGLE_NODE,
) -> Manifest:
    """Re-embeds every entry of a stopped bank with `embed`. This node needs disk space for a temporary whole copy."""
    old_manifest = recover_and_read_manifest(Path(folder), nodes)
    manifest = derive_manifest(old_manifest, embedder=embedder, embedding_version=EMBEDDING_VERSION)
    manifest = manifest.with_probe(embed([PROBE_TEXT])[0])
    with rebuild_bank(Path(folder), old_manifest, manifest, nodes, advance, embed):
        return manifest


def derive_manifest(manifest: Manifest, **changes: int | str) -> Manifest:
    """Assigns a new id, so that no cache confuses the derived bank with the original."""
    return dataclasses.replace(manifest, id=uuid.uuid4().hex, **changes)


@contextlib.contextmanager
def rebuild_bank(
    directory: Path,
    old_manifest: Manifest,
    manifest: Manifest,
    nodes: OtherNodes,
    advance: ProgressCallback = lambda count: None,
    embed: EmbedFunction | None = None,
) -> Iterator[BankWriter]:
    """Yields the writer of a copy, which then replaces the bank. Without `embed`, the entries keep their vectors."""
    require_shard_files(old_manifest.shards + manifest.shards)
    with nodes.open_logs(directory, old_manifest, as_owner=True) as sources:
        nodes.reject_foreign_shards(directory, old_manifest.id)
        with replace_bank_atomically(directory) as staging_directory:
            with _create_bank(staging_directory, manifest) as writer:
                writer.set_composer(sources[0])
                _copy_contents(BankReader(sources), writer, embed, advance)
                yield writer
            plan_distribution(directory, manifest, nodes)
    finish_distribution(directory, nodes)


@contextlib.contextmanager
def _create_bank(directory: Path, manifest: Manifest) -> Iterator[BankWriter]:
    for index in range(manifest.shards):
        create_shard(directory, index, manifest)
    with open_local_logs(directory, manifest) as logs:
        yield BankWriter(logs)
    write_manifest(directory, manifest)


def _copy_contents(
    reader: BankReader, writer: BankWriter, embed: EmbedFunction | None, advance: ProgressCallback
) -> None:
    writer.set_grants(reader.list_grants())
    for removed_entries in batched(reader.iter_removed_entries(), ADMIN_BATCH_SIZE, strict=False):
        writer.add_removed_entries(removed_entries)
    for records in batched(reader.iter_records(), ADMIN_BATCH_SIZE, strict=False):
        writer.add_records(records)
    for page in batched(reader.iter_entries(), ADMIN_BATCH_SIZE, strict=False):
        entries = [entry for entry, _ in page]
        stored_vectors = np.frombuffer(b"".join(vector for _, vector in page), np.float32).reshape(len(page), -1)
        vectors = embed([entry.key for entry in entries]) if embed else stored_vectors
        writer.add_entries(list(map(EntryRow.from_entry, entries)), vectors)
        advance(len(entries))
    writer.propagate_forgets()
