"""Reads a running bank. Shards are read at different times, so a reflection may be seen without its source."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ....protocols.codec import get_shard_index
from ..manifest import Manifest
from .contents import BankReader
from .logs import ReadableLog
from .nodes import OtherNodes


def read_heads(directory: Path, manifest: Manifest, nodes: OtherNodes) -> list[int]:
    with nodes.open_logs(directory, manifest, as_owner=False) as logs:
        return [log.get("head", 0) for log in logs]


def find_orphaned_reflections(logs: Sequence[ReadableLog], start_heads: Sequence[int]) -> set[str]:
    """The ids of the entries written after `start_heads` whose source, direct or not, `logs` have never seen.

    Read `start_heads` before any of the snapshots begins. An entry up to them then has its sources in the snapshots.
    """
    select_derivations = "SELECT source, id FROM derivations WHERE id IN (SELECT id FROM entries WHERE seq > ?)"
    select_known = "SELECT 1 FROM entries WHERE id = ?1 UNION ALL SELECT 1 FROM tombstones WHERE id = ?1"
    derivations = [
        row
        for log, head in zip(logs, start_heads, strict=True)
        if log.get("head", 0) > head
        for row in log.select_rows(select_derivations, head)
    ]
    missing_ids = {
        source
        for source in {source for source, _ in derivations}
        if not list(logs[get_shard_index(source, len(logs))].select_rows(select_known, source))
    }
    orphaned_ids: set[str] = set()
    while missing_ids := {id for source, id in derivations if source in missing_ids} - orphaned_ids:
        orphaned_ids |= missing_ids
    return orphaned_ids


@contextlib.contextmanager
def open_snapshot(
    directory: Path, manifest: Manifest, nodes: OtherNodes, namespace: str | None = None
) -> Iterator[BankReader]:
    """A reader that sees every write acknowledged before the call, and no reflection without its source."""
    start_heads = read_heads(directory, manifest, nodes)
    with nodes.open_logs(directory, manifest, as_owner=False) as logs:
        yield BankReader(logs, namespace, find_orphaned_reflections(logs, start_heads))
