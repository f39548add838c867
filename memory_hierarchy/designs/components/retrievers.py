"""A retriever selects the entries for a request, and returns them as text or latents."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from ....protocols.entries import SUCCESSES
from ....protocols.reads import Hit, Query
from ..base import DesignContext, MemoryRequest, Remembered
from ..excerpts import as_remembered, format_other_turns
from ..model_calls import ModelCalls
from ..retrieval import retrieve_candidates, retrieve_trajectories, search_for
from .derived_entries import REFLECTIONS, get_source_tasks, get_task_keys
from .managers import LAST_USED_PREFIX, get_importance
from .stores import SKILLS

DECAY = 0.995
"""Recency decay per trajectory written. A logical clock keeps results independent of the machine's speed."""

type Retriever = Callable[[DesignContext, MemoryRequest], Awaitable[Remembered]]


async def retrieve_text(context: DesignContext, request: MemoryRequest) -> Remembered:
    retrieval = await context.session.confirm(await retrieve_trajectories(context.session, context.settings, request))
    return as_remembered(retrieval, request.role, context.settings.max_chars)


async def retrieve_latents(context: DesignContext, request: MemoryRequest) -> Remembered:
    session, settings = context.session, context.settings
    query = Query(request.task, settings.candidate_count, request.task_id, max_sources=settings.k)
    if settings.retrieval == "nearest":
        recall = await session.recall(query, request.role, composer=context.composer)
        task_keys = get_task_keys(request.task_id, request.task)
        if all(task_keys.isdisjoint(get_source_tasks(hit.entry)) for hit in recall.retrieval.hits):
            return Remembered(recall.keep_selected_hits().retrieval, latents=recall.latents)
    # Under shuffled retrieval the composer still gets the real task, with the decoy's trajectories.
    retrieval = await retrieve_candidates(session, settings, request)
    recall = await session.compose(retrieval, query, request.role, composer=context.composer)
    return Remembered(recall.keep_selected_hits().retrieval, latents=recall.latents)


async def retrieve_transcripts(context: DesignContext, request: MemoryRequest) -> Remembered:
    retrieval = await context.session.confirm(await retrieve_trajectories(context.session, context.settings, request))
    return as_remembered(retrieval, request.role, context.settings.max_chars, partial(format_other_turns, request.role))


async def retrieve_skills(context: DesignContext, request: MemoryRequest) -> Remembered:
    """Matches a trajectory by its task, or by the description that `store_skill` wrote."""

    async def resolve_hit(hit: Hit) -> Hit | None:
        entry = hit.entry
        entry = await search.find_newest_entry(entry.task_id, entry.text) if entry.shelf == SKILLS else entry
        return entry and Hit(entry, hit.score)

    search, k = await search_for(context.session, context.settings, request), context.settings.k
    retrieval = await search.nearest(2 * k, SKILLS, SUCCESSES)
    best_hits: dict[str, Hit] = {}
    for hit in retrieval.hits:
        best_hits.setdefault(hit.entry.task_id or hit.entry.id, hit)
    hits = await asyncio.gather(*map(resolve_hit, list(best_hits.values())[:k]))
    retrieval = await search.confirm(retrieval, filter(None, hits))
    return as_remembered(retrieval, request.role, context.settings.max_chars, partial(format_other_turns, request.role))


async def retrieve_ranked(model: ModelCalls, context: DesignContext, request: MemoryRequest) -> Remembered:
    """Ranks trajectories and reflections by recency, importance and relevance."""
    session, k = context.session, context.settings.k
    search = await search_for(session, context.settings, request)
    trajectories, reflections = await asyncio.gather(search.nearest(2 * k), search.nearest(k, REFLECTIONS))
    hits = [*trajectories.hits, *reflections.hits]
    last_used, importance = await asyncio.gather(
        asyncio.gather(*(session.get(LAST_USED_PREFIX + hit.entry.id) for hit in hits)),
        asyncio.gather(*(get_importance(model, context, hit.entry) for hit in hits)),
    )
    ticks = [tick or 0 for tick in last_used]
    recency = [DECAY ** (max(ticks) - tick) for tick in ticks]
    scores = _compute_scores(recency, importance, [hit.score for hit in hits])
    ranked_hits = sorted(zip(scores, hits, strict=True), key=lambda pair: (-pair[0], -pair[1].score))
    retrieval = await search.confirm(trajectories, [hit for _, hit in ranked_hits[:k]])
    return as_remembered(retrieval, request.role, context.settings.max_chars)


def _compute_scores(*measures: Sequence[float | None]) -> list[float]:
    """Each candidate's mean over its min-max scaled `measures`. Skips a measure that is None or equal for all."""
    scaled_values: list[list[float]] = [[] for _ in measures[0]]
    for measure in measures:
        known_values = [value for value in measure if value is not None]
        low, high = min(known_values, default=0), max(known_values, default=0)
        for parts, value in zip(scaled_values, measure, strict=True):
            if value is not None and low < high:
                parts.append((value - low) / (high - low))
    return [sum(parts) / max(1, len(parts)) for parts in scaled_values]
