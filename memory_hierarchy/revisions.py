"""Resolves which task a write revises, and whether previously stored content is written again."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ..protocols import codec
from ..protocols.entries import Entry
from ..protocols.task_identity import get_trajectory_wording_key
from ..protocols.trajectories import Trajectory
from .bank.client import Bank

type RepeatPolicy = Literal["skip", "update", "restore"]
"""For content that was written before. `skip` never writes it. `update` writes it if a newer entry has replaced it.
`restore` also writes it if it was forgotten."""


async def resolve_task_ids(bank: Bank, namespace: str, trajectories: Sequence[Trajectory]) -> list[str]:
    """Returns each trajectory's task id, or that of another spelling of its question already in `namespace`."""
    wording_keys = list(map(get_trajectory_wording_key, trajectories))
    aliases_by_wording = await bank.find_task_aliases(namespace, list(set(wording_keys) - {""}))
    task_ids = []
    for trajectory, wording_key in zip(trajectories, wording_keys, strict=True):
        aliases = (
            aliases_by_wording.setdefault(wording_key, {trajectory.task_id}) if wording_key else {trajectory.task_id}
        )
        task_ids.append(trajectory.task_id if trajectory.task_id in aliases else min(aliases))
    return task_ids


async def resolve_repeats(bank: Bank, entries: Sequence[Entry], policy: RepeatPolicy) -> list[Entry]:
    """Assigns each task's last entry an id such that storing `entries` in order leaves it searchable.

    An id is a hash of the content, so the bank would otherwise drop repeated content as a retry.
    """
    resolved_entries = list(entries)
    if policy == "skip" or not (ids := [entry.id for entry in entries if entry.task_id or policy == "restore"]):
        return resolved_entries
    traces, _ = await bank.get_entry_statuses(ids)
    seen_ids = {id for id, trace in traces.items() if trace.is_present or trace.is_forgotten}
    last_indices: dict[tuple[str, str], int] = {}
    last_new_entries: dict[tuple[str, str], Entry] = {}
    for index, entry in enumerate(entries):
        task_key = entry.shelf, entry.task_id or entry.id
        last_indices[task_key] = index
        if entry.id not in seen_ids:
            seen_ids.add(entry.id)
            last_new_entries[task_key] = entry

    repeated_indices = {}
    for task_key, index in last_indices.items():
        trace = traces.get(entries[index].id)
        is_searchable = (
            last_new_entries[task_key].id == entries[index].id
            if task_key in last_new_entries
            else trace and trace.is_searchable
        )
        if not is_searchable and (policy == "restore" or not (trace and trace.is_forgotten)):
            repeated_indices[task_key] = index
    if not repeated_indices:
        return resolved_entries
    stored_revisions = await bank.list_revisions(
        [entries[index] for index in repeated_indices.values()], searchable_only=True
    )
    newest_entries = {(entry.shelf, entry.task_id): entry for entry, _ in stored_revisions} | last_new_entries
    for task_key, index in repeated_indices.items():
        entry, current_entry = entries[index], newest_entries.get(task_key)
        is_current = current_entry is not None and _compute_id(current_entry, "") == entry.id
        resolved_entries[index] = replace(
            entry, id=current_entry.id if current_entry and is_current else _compute_id(entry, uuid.uuid4().hex)
        )
    return resolved_entries


def _compute_id(entry: Entry, write_id: str) -> str:
    content = entry.key, entry.task_id, entry.trajectory, entry.text, entry.provenance.derived_from
    return codec.compute_entry_id(entry.namespace, entry.shelf, *content, write_id)
