"""Deletes copies of forgotten entries from the files of a run directory outside its bank."""

import asyncio
import json
import logging
import threading
from collections.abc import Collection

from ...memory_hierarchy.bank.client import Bank
from ...memory_hierarchy.composer.blob_headers import join_blob, read_header
from ...memory_hierarchy.io.durable import write_durably
from ...protocols.errors import HiveError, InputError
from ...protocols.task_identity import compute_wording_key
from .run_directory import RunDirectory
from .served_groups import ServedGroups

_rewrite_lock = threading.Lock()


async def scrub_run_directory(run_directory: RunDirectory, bank: Bank, wording_key: str | None = None) -> None:
    """Deletes the saved episodes that retrieved a forgotten entry, or whose task has `wording_key`.

    The forgotten ids are read from the bank, so a later call completes one that a crash interrupted.
    """
    cited_ids = await asyncio.to_thread(_list_cited_ids, run_directory)
    traces, _ = await bank.get_entry_statuses(cited_ids)
    forgotten_ids = {id for id, trace in traces.items() if trace.is_forgotten}
    if forgotten_ids or wording_key is not None:
        await asyncio.to_thread(_delete_copies, run_directory, forgotten_ids, wording_key)


def _list_cited_ids(run_directory: RunDirectory) -> list[str]:
    ids = {id for _, sample in ServedGroups(run_directory.served_groups).read_samples() for id in sample.sources}
    return sorted(ids.union(*(sources for _, _, sources in _read_episodes(run_directory))))


def _read_episodes(run_directory: RunDirectory) -> list[tuple[bytes, str | None, set[str]]]:
    """Each line, with its task's wording key and its source ids. The key is None if the line is corrupt."""
    episodes = []
    for line in (
        run_directory.episodes.read_bytes().splitlines(keepends=True) if run_directory.episodes.exists() else ()
    ):
        try:
            episode = json.loads(line)
            sources = {source["id"] for turn in episode["turns"] for source in turn["sources"]}
            episodes.append((line, compute_wording_key(episode["task"]), sources))
        except ValueError, KeyError, TypeError:
            episodes.append((line, None, set()))
    return episodes


def _delete_copies(run_directory: RunDirectory, forgotten_ids: Collection[str], wording_key: str | None) -> None:
    with _rewrite_lock:
        for path, sample in ServedGroups(run_directory.served_groups).read_samples():
            if sample.wording == wording_key or not set(sample.sources).isdisjoint(forgotten_ids):
                path.unlink(missing_ok=True)
        _migrate_learner_checkpoints(run_directory)
        episodes = _read_episodes(run_directory)
        retained_lines = [
            line for line, key, ids in episodes if key not in (None, wording_key) and ids.isdisjoint(forgotten_ids)
        ]
        if len(retained_lines) < len(episodes):
            has_report = run_directory.report.exists()
            # Delete the report first: after the episodes are rewritten, a stale report could not be detected.
            run_directory.report.unlink(missing_ok=True)
            write_durably(run_directory.episodes, b"".join(retained_lines))
            if has_report:
                _rewrite_report(run_directory)


def _migrate_learner_checkpoints(run_directory: RunDirectory) -> None:
    """Checkpoint format 1 stores retrieved replies as plain text."""
    for path in run_directory.checkpoints.glob("learner-*.safetensors"):
        try:
            header = read_header("checkpoint", blob := path.read_bytes())
        except FileNotFoundError:  # Training has just pruned it.
            continue
        except InputError as error:
            raise InputError(f"{path} may still hold forgotten text, and cannot be read: {error}") from None
        if header["format"] == 1:
            write_durably(path, join_blob("checkpoint", header, blob))


def _rewrite_report(run_directory: RunDirectory) -> None:
    from ..report.run import write_run_report

    try:
        write_run_report(run_directory)
    except HiveError as error:
        logging.getLogger(__name__).warning(
            "%s was deleted, and cannot be written again: %s", run_directory.report, error
        )
