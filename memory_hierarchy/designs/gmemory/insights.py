"""The insight graph. An insight's text is a note; its score, supporters and edges are a record."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from ....protocols.entries import Entry
from ...memory import Session
from ..components.records import update_record
from ..retrieval import Search
from . import queries
from .queries import TaskLinks

INITIAL_SCORE = 2
_MAX_RECENT_VOTES = 256


class InsightRecord(TypedDict):
    score: int
    """At 0 the insight is permanently retired."""
    supporters: TaskLinks
    informed_by: dict[str, str]
    """Its edges: the id of each insight that informed it, with the id of the run through which it did."""
    vote_ids: NotRequired[list[str]]
    """The latest votes, so that one that is sent again counts once."""


@dataclass(frozen=True, slots=True)
class Insight:
    entry: Entry
    record: InsightRecord


async def load_insights(search: Search, ids: Iterable[str]) -> list[Insight]:
    """The insights in `ids` that still exist, have a positive score and are visible to `search`."""

    async def load_insight(id: str) -> Insight | None:
        record = await search.session.get(_build_insight_key(id))
        entry = await search.fetch_entry(id) if record and record["score"] > 0 else None
        return entry and Insight(entry, record)

    return [insight for insight in await asyncio.gather(*map(load_insight, ids)) if insight]


async def find_supported_insights(search: Search, tasks: TaskLinks, count: int) -> list[Insight]:
    """The insights that most of `tasks` support, then those that informed them, deduplicated by text."""
    support = Counter(id for node in await queries.get_nodes(search.session, tasks) for id in node["insights"])
    candidates = await load_insights(search, support)
    candidates.sort(key=lambda insight: (-support[insight.entry.id], -insight.record["score"], insight.entry.id))
    if len(candidates) < count:
        parent_ids = dict.fromkeys(id for candidate in candidates for id in candidate.record["informed_by"])
        candidates += await load_insights(search, parent_ids)
    insights_by_text: dict[str, Insight] = {}
    for insight in candidates:
        insights_by_text.setdefault(insight.entry.key, insight)
    return list(insights_by_text.values())[:count]


async def add_insight(session: Session, entry: Entry, record: InsightRecord) -> None:
    await session.compare_and_set(_build_insight_key(entry.id), None, record)
    await queries.attach_insight(session, record["supporters"], entry.id)


async def record_vote(
    session: Session, insight: Insight, score_delta: int, supporters: TaskLinks, vote_id: str
) -> None:
    def apply_vote(record: InsightRecord) -> InsightRecord:
        if record["score"] <= 0 or vote_id in (vote_ids := record.get("vote_ids", [])):
            return record
        score, vote_ids = record["score"] + score_delta, [*vote_ids, vote_id][-_MAX_RECENT_VOTES:]
        merged_supporters = queries.merge_links(record["supporters"], supporters)
        return {**record, "score": score, "supporters": merged_supporters, "vote_ids": vote_ids}

    await update_record(session, _build_insight_key(insight.entry.id), apply_vote)
    await queries.attach_insight(session, supporters, insight.entry.id)


async def supersede_insights(
    session: Session, old_insights: Sequence[Insight], new_entries: Sequence[Entry], score: int, supporters: TaskLinks
) -> None:
    """Retires `old_insights`; `new_entries` inherit their supporters and edges. In a race the first writer wins."""
    new_record, any_retired = InsightRecord(score=score, supporters={}, informed_by={}), False
    for insight in old_insights:
        key = _build_insight_key(insight.entry.id)
        old_record: InsightRecord = await update_record(session, key, lambda record: {**record, "score": 0})
        any_retired |= old_record["score"] > 0
        new_record["supporters"] = queries.merge_links(new_record["supporters"], old_record["supporters"])
        new_record["informed_by"] = queries.merge_links(new_record["informed_by"], old_record["informed_by"])
    new_record["supporters"] = queries.merge_links(new_record["supporters"], supporters)
    if any_retired:
        await asyncio.gather(*(add_insight(session, entry, new_record) for entry in new_entries))


def _build_insight_key(id: str) -> str:
    return f"gmemory/1/insight/{id}"
