"""G-Memory's retriever, up to insights and down to interactions, and its manager, which updates the graphs."""

import asyncio
import re
from collections.abc import Sequence

from ....protocols.entries import FAILURES, SUCCESSES, Entry
from ....protocols.reads import Hit
from ....protocols.trajectories import Role
from ..base import DesignContext, MemoryRequest, Remembered
from ..components.derived_entries import INSIGHTS, write_derived_entry
from ..components.records import update_record
from ..excerpts import as_remembered, format_entries, format_numbered_list, truncate_middle
from ..model_calls import ModelCalls
from ..retrieval import Search, search_for
from . import insights, queries
from .insights import INITIAL_SCORE, Insight, InsightRecord
from .interactions import build_core_transcript
from .queries import TaskLinks, build_task_links

MAX_PROMPT_INSIGHTS = 3
REVISION_INTERVAL = 5
MERGE_INTERVAL = 20

_SEED_COUNT = 2
_MERGE_BATCH_SIZE = 10
_MAX_LINKED_SUPPORTERS = 4
_VOTE = re.compile(r"\W*(agree|remove|edit)\b\W*(.*)", re.IGNORECASE)


async def retrieve_from_graphs(model: ModelCalls, context: DesignContext, request: MemoryRequest) -> Remembered:
    k = context.settings.k
    search = await search_for(context.session, context.settings, request)
    nearest, failures = await asyncio.gather(search.nearest(k), search.nearest(1, FAILURES))
    seeds = sorted((*nearest.hits, *failures.hits), key=lambda hit: -hit.score)[:_SEED_COUNT]
    related_hits = {hit.entry.id: hit for hit in (*nearest.hits, *seeds)}
    for neighbours in await asyncio.gather(*(queries.find_neighbours(search, seed.entry, k) for seed in seeds)):
        for entry in neighbours:
            related_hits.setdefault(entry.id, Hit(entry, 0.0))  # Reached by an edge, so without a similarity.

    success_hits = [hit for hit in related_hits.values() if hit.entry.shelf == SUCCESSES][: 2 * k]
    related_tasks = build_task_links(hit.entry for hit in related_hits.values())
    rules, relevant_hits = await asyncio.gather(
        _select_insights(model, context, search, related_tasks, request.role),
        _rerank_hits(model, context, search.text, success_hits),
    )
    trajectories = {hit.entry.id: hit.entry.trajectory for hit in relevant_hits if hit.entry.trajectory}
    transcripts = await asyncio.gather(
        *(build_core_transcript(model, context, trajectory, request.role) for trajectory in trajectories.values())
    )
    transcript_by_id = dict(zip(trajectories, transcripts, strict=True))
    retrieval = await search.confirm(nearest, [*relevant_hits, *(Hit(rule.entry, 0.0) for rule in rules)])
    return as_remembered(retrieval, request.role, context.settings.max_chars, lambda entry: transcript_by_id[entry.id])


async def update_graphs(model: ModelCalls, context: DesignContext, run: Entry, sources: Sequence[str]) -> None:
    session = context.session
    # Every step may be repeated after a crash. The marker holds the write number, and True once complete.
    if (write_number := await session.get(marker_key := f"gmemory/1/written/{run.id}")) is True:
        return
    unfiltered_search, current_task = Search(session, "", run.key), build_task_links([run])
    source_entries = [entry for entry in await asyncio.gather(*map(session.fetch, dict.fromkeys(sources))) if entry]
    insight_ids = [entry.id for entry in source_entries if entry.shelf == INSIGHTS]
    used_insights = await insights.load_insights(unfiltered_search, insight_ids)
    linked_tasks: TaskLinks = {}
    for rule in used_insights:
        linked_tasks.update(list(rule.record["supporters"].items())[-_MAX_LINKED_SUPPORTERS:])
    recalled_tasks = build_task_links(entry for entry in reversed(source_entries) if entry.trajectory)
    linked_tasks = queries.merge_links(linked_tasks, recalled_tasks)
    await queries.link_tasks(session, run, linked_tasks)
    score_delta, supporters = (1, current_task) if run.shelf == SUCCESSES else (-2, {})
    await asyncio.gather(
        *(insights.record_vote(session, rule, score_delta, supporters, f"used {run.id}") for rule in used_insights)
    )

    filtered_search = Search(session, run.task_id, run.key)
    contrasts = await asyncio.gather(filtered_search.nearest(2), filtered_search.nearest(1, FAILURES))
    evidence = [*(hit.entry for retrieval in contrasts for hit in retrieval.hits), run]
    related_tasks = {**linked_tasks, **build_task_links(evidence)}
    if write_number is None:
        write_number = (await update_record(session, "gmemory/1/writes", lambda count: (count or 0) + 1) or 0) + 1
        if not await session.compare_and_set(marker_key, None, write_number):
            return  # A concurrent write of the same trajectory set the marker first.
    if write_number % REVISION_INTERVAL == 0:
        rules = await insights.find_supported_insights(unfiltered_search, related_tasks, MAX_PROMPT_INSIGHTS)
        await asyncio.gather(*(_revise_insight(model, context, rule, evidence) for rule in rules))
    rules = await insights.find_supported_insights(unfiltered_search, related_tasks, _MERGE_BATCH_SIZE)
    await _distil_insight(model, context, evidence, used_insights, rules)
    if write_number % MERGE_INTERVAL == 0:
        rules = await insights.find_supported_insights(unfiltered_search, related_tasks, _MERGE_BATCH_SIZE)
        await _merge_insights(model, context, rules)
    await session.put(marker_key, True)


async def _select_insights(
    model: ModelCalls, context: DesignContext, search: Search, tasks: TaskLinks, role: Role
) -> list[Insight]:
    rules = await insights.find_supported_insights(search, tasks, MAX_PROMPT_INSIGHTS)
    if len(rules) < 2:
        return rules
    prompt = f"{_format_insights(context, rules)}\n\nWhich of these rules help the {role.name}, who {role.profile}?"
    useful_indices = await model.choice(context, prompt, len(rules))
    return [rule for index, rule in enumerate(rules) if useful_indices is None or index in useful_indices]


async def _rerank_hits(model: ModelCalls, context: DesignContext, task: str, hits: list[Hit]) -> list[Hit]:
    """The top k by the model's rating. A hit whose rating cannot be parsed keeps its index."""
    k, limit = context.settings.k, context.settings.max_chars
    if len(hits) <= k:
        return hits
    question = "How much does the solved task help with the new one?"
    heading = f"New task: {truncate_middle(task, limit)}"
    prompts = (f"{heading}\n\n{format_entries([hit.entry], limit)}\n\n{question}" for hit in hits)
    ratings = await asyncio.gather(*(model.rating(context, prompt) for prompt in prompts))
    ranked_ratings = iter(sorted((-rating, index) for index, rating in enumerate(ratings) if rating is not None))
    return [hits[index if rating is None else next(ranked_ratings)[1]] for index, rating in enumerate(ratings)][:k]


async def _distil_insight(
    model: ModelCalls,
    context: DesignContext,
    evidence: Sequence[Entry],
    used_insights: Sequence[Insight],
    known_insights: Sequence[Insight],
) -> None:
    """Derives an insight from `evidence`: the nearest successes and failure, and last the new trajectory."""
    session, run, supporters = context.session, evidence[-1], build_task_links(evidence)
    aim = "would have avoided the last wrong answer" if run.shelf == FAILURES else "leads to the last right answer"
    prompt = f"{format_entries(evidence, 2 * context.settings.max_chars)}\n\nState in one sentence a rule that {aim}."
    text = await model.sentence(context, prompt)
    if duplicate := next((rule for rule in known_insights if rule.entry.key == text), None):
        await insights.record_vote(session, duplicate, 0, supporters, f"distilled {run.id}")
    elif entry := await write_derived_entry(session, INSIGHTS, text, evidence):
        edges = {rule.entry.id: run.id for rule in used_insights}
        record = InsightRecord(score=INITIAL_SCORE, supporters=supporters, informed_by=edges)
        await insights.add_insight(session, entry, record)


async def _revise_insight(model: ModelCalls, context: DesignContext, rule: Insight, evidence: Sequence[Entry]) -> None:
    session, description = context.session, format_entries([*evidence, rule.entry], 2 * context.settings.max_chars)
    prompt = f"{description}\n\nDoes the lesson fit these tasks? Reply Agree, Remove, or Edit: and a better wording."
    vote = _VOTE.match(await model.sentence(context, prompt))
    if vote is None:
        return
    supporters, vote_id = build_task_links(evidence), f"revised {evidence[-1].id}"
    if (verb := vote[1].lower()) == "agree":
        await insights.record_vote(session, rule, 1, supporters, vote_id)
    elif verb == "remove":
        await insights.record_vote(session, rule, -1, {}, vote_id)
    elif entry := await write_derived_entry(session, INSIGHTS, vote[2], [rule.entry, *evidence]):
        await insights.supersede_insights(session, [rule], [entry], rule.record["score"] + 1, supporters)


async def _merge_insights(model: ModelCalls, context: DesignContext, rules: Sequence[Insight]) -> None:
    if (max_count := len(rules) // 2) == 0:
        return
    prompt = f"{_format_insights(context, rules)}\n\nMerge these rules into at most {max_count}, one per line."
    texts = (await model.lines(context, prompt, 40 * max_count))[:max_count]
    session, sources = context.session, [rule.entry for rule in rules]
    new_entries = await asyncio.gather(*(write_derived_entry(session, INSIGHTS, text, sources) for text in texts))
    if merged_entries := [entry for entry in new_entries if entry]:
        await insights.supersede_insights(session, rules, merged_entries, INITIAL_SCORE, {})


def _format_insights(context: DesignContext, rules: Sequence[Insight]) -> str:
    return format_numbered_list((rule.entry.key for rule in rules), context.settings.max_chars)
