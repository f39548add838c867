"""Entries derived from several tasks. Each lists its source tasks, and is hidden from their searches."""

import json
from collections.abc import Sequence, Set

from ....protocols.entries import Entry
from ....protocols.errors import ExpiredSourceError, InputError
from ....protocols.task_identity import get_wording_key
from ...memory import Session

REFLECTIONS = "generative-reflections"
INSIGHTS = "gmemory-insights"

MAX_TASKS = 512
"""Ids and wording keys, so about 256 tasks. Lineage is transitive, and would otherwise grow to the whole bank."""

_FORMAT = 1
_MAX_CACHED_TASKS = 1 << 15
_task_keys: dict[tuple[str, int], frozenset[str]] = {}
"""Needed for every hit of every read. Keyed by the text's hash, so an item's size does not depend on the text's."""


def get_task_keys(task_id: str, text: str) -> frozenset[str]:
    """The task's id and wording key, where it has them."""
    if (keys := _task_keys.get(cache_key := (task_id, hash(text)))) is None:
        if len(_task_keys) >= _MAX_CACHED_TASKS:
            _task_keys.clear()
        keys = _task_keys[cache_key] = frozenset({task_id, get_wording_key(text, task_id)} - {""})
    return keys


def get_source_tasks(entry: Entry) -> Set[str]:
    """The ids and wording keys of the tasks that `entry` is derived from."""
    if entry.shelf not in (REFLECTIONS, INSIGHTS):
        keys = get_task_keys(entry.trajectory.task_id, entry.trajectory.task) if entry.trajectory else frozenset[str]()
        return keys if entry.task_id in keys or not entry.task_id else keys | {entry.task_id}
    try:
        lineage = json.loads(entry.text)
        if lineage["format"] == _FORMAT:
            return set(lineage["tasks"])
    except ValueError, TypeError, KeyError:
        pass
    raise InputError(
        f"Entry {entry.id} on shelf {entry.shelf} is not a derived entry of format {_FORMAT}. Remove it with forget."
    )


async def write_derived_entry(session: Session, shelf: str, text: str, sources: Sequence[Entry]) -> Entry | None:
    """Stores `text` as an entry's key. Returns None if it is empty, exceeds MAX_TASKS, or a source was removed."""
    tasks = sorted({task for entry in sources for task in get_source_tasks(entry)})
    if not text or len(tasks) > MAX_TASKS:
        return None
    lineage = json.dumps({"format": _FORMAT, "tasks": tasks})
    try:
        id = await session.note(text, lineage, shelf, sources=[entry.id for entry in sources])
    except ExpiredSourceError:
        return None
    return await session.fetch(id)
