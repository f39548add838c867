"""A manager updates the bank after each write, given the stored entry and its sources' ids. It must be idempotent."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NotRequired, TypedDict

from ....protocols.entries import FAILURES, SUCCESSES, Entry
from ..base import DesignContext
from ..excerpts import format_entries
from ..model_calls import ModelCalls
from ..retrieval import Search
from .derived_entries import REFLECTIONS, write_derived_entry
from .records import update_record

REFLECT_AT_IMPORTANCE = 150
REFLECT_AT_RUNS = 30
"""Triggers reflection even if the model's ratings cannot be parsed."""
LAST_USED_PREFIX = "generative/1/used/"

_QUESTION_COUNT = 3
_EVIDENCE_COUNT = 5
_MAX_RECENT_RUNS = 256
_RATING_PREFIX = "generative/1/rated/"
_STREAM_KEY = "generative/1/stream"

type Manager = Callable[[DesignContext, Entry, Sequence[str]], Awaitable[None]]


class _Stream(TypedDict):
    clock: int
    unreflected: list[str]
    importance: int
    """The sum over the unreflected runs that have a rating."""
    recent: NotRequired[dict[str, tuple[int, list[str]]]]
    """By id, each recent trajectory's clock value and the ids that it reflects on, so that retries are idempotent."""


async def update_stream(model: ModelCalls, context: DesignContext, entry: Entry, sources: Sequence[str]) -> None:
    """Rates `entry`, advances the clock, and writes reflections once a threshold is reached."""
    session, rating_key = context.session, _RATING_PREFIX + entry.id
    # Every step may be repeated after a crash. `pending` is removed last.
    if (rating_record := await session.get(rating_key)) is None:
        pending = {"importance": await _rate_importance(model, context, entry), "pending": True}
        rating_record = await update_record(session, rating_key, lambda old: old or pending) or pending
    if not rating_record.get("pending"):
        return

    def advance_stream(stream: _Stream | None) -> _Stream:
        stream = stream or _Stream(clock=0, unreflected=[], importance=0)
        if entry.id in (recent := stream.get("recent", {})):
            return stream
        unreflected_ids = [*stream["unreflected"], entry.id]
        importance = stream["importance"] + (rating_record["importance"] or 0)
        clock, reflected_ids = stream["clock"] + 1, []
        # Only the writer that empties `unreflected` reflects on it.
        if importance >= REFLECT_AT_IMPORTANCE or len(unreflected_ids) >= REFLECT_AT_RUNS:
            reflected_ids, unreflected_ids, importance = unreflected_ids, [], 0
        recent = dict([*recent.items(), (entry.id, (clock, reflected_ids))][-_MAX_RECENT_RUNS:])
        return _Stream(clock=clock, unreflected=unreflected_ids, importance=importance, recent=recent)

    stream = advance_stream(await update_record(session, _STREAM_KEY, advance_stream))
    clock, reflected_ids = stream.get("recent", {})[entry.id]
    reflection_ids = await _write_reflections(model, context, reflected_ids) if reflected_ids else ()
    keys = [LAST_USED_PREFIX + id for id in {entry.id, *sources, *reflection_ids}]
    await asyncio.gather(*(update_record(session, key, lambda old: max(old or 0, clock)) for key in keys))
    await session.put(rating_key, {"importance": rating_record["importance"]})


async def get_importance(model: ModelCalls, context: DesignContext, entry: Entry) -> int | None:
    """Demonstrations have no stored rating, and a read may not write, so they are rated on demand."""
    rating_record = await context.session.get(_RATING_PREFIX + entry.id)
    return rating_record["importance"] if rating_record else await _rate_importance(model, context, entry)


async def _rate_importance(model: ModelCalls, context: DesignContext, entry: Entry) -> int | None:
    description = format_entries([entry], context.settings.max_chars)
    return await model.rating(context, f"{description}\n\nHow important is this to remember?")


async def _write_reflections(model: ModelCalls, context: DesignContext, ids: Sequence[str]) -> list[str]:
    """Generates questions about the entries in `ids`, and stores an answer to each, based on the whole stream."""
    session, limit = context.session, 2 * context.settings.max_chars
    recent_entries = [entry for entry in await asyncio.gather(*map(session.fetch, ids)) if entry]
    instruction = f"Ask {_QUESTION_COUNT} general questions about these tasks, one per line."
    prompt = f"{format_entries(recent_entries, limit)}\n\n{instruction}"
    reflection_ids = []
    for question in (await model.lines(context, prompt, 32 * _QUESTION_COUNT))[:_QUESTION_COUNT]:
        search = Search(session, "", question)
        hits = (await search.nearest(_EVIDENCE_COUNT + _QUESTION_COUNT, SUCCESSES, FAILURES, REFLECTIONS)).hits
        # Excludes reflections on these same trajectories, so that a retry finds the same evidence.
        evidence = [hit.entry for hit in hits if ids[-1] not in hit.entry.provenance.derived_from][:_EVIDENCE_COUNT]
        prompt = f"{format_entries(evidence, limit)}\n\n{question}\nAnswer with one general lesson, in one sentence."
        text = await model.sentence(context, prompt)
        if reflection := await write_derived_entry(session, REFLECTIONS, text, [*recent_entries, *evidence]):
            importance = await _rate_importance(model, context, reflection)
            await session.put(_RATING_PREFIX + reflection.id, {"importance": importance})
            reflection_ids.append(reflection.id)
    return reflection_ids
