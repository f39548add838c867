"""The query graph: a node per task, joined to the tasks that resemble it or helped to solve it."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

from ....protocols.codec import compute_digest
from ....protocols.entries import Entry
from ...memory import Session
from ..components.records import update_record
from ..retrieval import Search

SIMILARITY_THRESHOLD = 0.85
"""Tasks with at least this similarity are neighbours without a stored edge, so demonstrations form a graph too."""

_MAX_LINKS = 32
_MAX_INSIGHTS = 16

TaskLinks = dict[str, str]
"""The key of each task's node, with the id of one of its runs; the latest last."""


class Node(TypedDict):
    links: TaskLinks
    insights: list[str]


def build_task_links(runs: Iterable[Entry]) -> TaskLinks:
    return {f"gmemory/1/task/{compute_digest(run.task_id or run.id)}": run.id for run in runs}


def merge_links(old: Mapping[str, str], new: Mapping[str, str]) -> TaskLinks:
    """Merges `old` and `new`, and keeps the latest _MAX_LINKS items."""
    return dict([*(item for item in old.items() if item[0] not in new), *new.items()][-_MAX_LINKS:])


async def get_nodes(session: Session, tasks: Iterable[str]) -> list[Node]:
    return [node for node in await asyncio.gather(*map(session.get, tasks)) if node]


async def find_neighbours(search: Search, run: Entry, count: int) -> list[Entry]:
    """One hop: the tasks of the latest `count` stored edges, then as many by similarity."""

    async def follow_link(id: str) -> Entry | None:
        entry = await search.fetch_entry(id)
        return entry and await search.find_newest_entry(entry.task_id, entry.key, entry.shelf)

    nodes = await get_nodes(search.session, build_task_links([run]))
    links = [id for node in nodes for id in reversed(node["links"].values())]
    linked_entries = await asyncio.gather(*map(follow_link, links[:count]))
    similar_hits = (await replace(search, text=run.key).nearest(count + 1)).hits
    return [*filter(None, linked_entries), *(hit.entry for hit in similar_hits if hit.score >= SIMILARITY_THRESHOLD)]


async def link_tasks(session: Session, run: Entry, other_tasks: TaskLinks) -> None:
    current_task = build_task_links([run])
    other_tasks = {task: id for task, id in other_tasks.items() if task not in current_task}
    await asyncio.gather(
        _extend_nodes(session, current_task, other_tasks, ()), _extend_nodes(session, other_tasks, current_task, ())
    )


async def attach_insight(session: Session, tasks: TaskLinks, insight_id: str) -> None:
    """Adds `insight_id` to the nodes of `tasks`, so that the upward traversal reaches it."""
    await _extend_nodes(session, tasks, {}, [insight_id])


async def _extend_nodes(session: Session, tasks: TaskLinks, links: TaskLinks, insights: Sequence[str]) -> None:
    def extend_node(node: Node | None) -> Node:
        node = node or Node(links={}, insights=[])
        existing_ids = [id for id in node["insights"] if id not in insights]
        return Node(links=merge_links(node["links"], links), insights=[*existing_ids, *insights][-_MAX_INSIGHTS:])

    await asyncio.gather(*(update_record(session, task, extend_node) for task in tasks))
