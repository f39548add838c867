"""Design-specific behaviour, with a scripted model."""

import asyncio
import contextlib
import dataclasses
import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latenthive.memory_hierarchy.designs.components.derived_entries import (
    INSIGHTS,
    MAX_TASKS,
    REFLECTIONS,
    write_derived_entry,
)
from latenthive.memory_hierarchy.designs.components.stores import SKILLS
from latenthive.memory_hierarchy.designs.excerpts import truncate_middle
from latenthive.memory_hierarchy.designs.gmemory import insights
from latenthive.memory_hierarchy.designs.model_calls import ModelCalls
from latenthive.memory_hierarchy.designs.retrieval import Search
from latenthive.protocols.errors import InputError
from latenthive.protocols.latents import ComposerVersion
from latenthive.protocols.trajectories import Trajectory, Turn


def make_trajectory(task, answer="yes", success=True, **fields):
    return Trajectory(task, task, answer, float(success), success, **fields)


def get_recalled_tasks(remembered):
    """The recalled tasks, best first."""
    return [task for task, _ in reversed(remembered.exchanges)]


async def list_shelf(ada, name):
    return [entry async for entry in ada.session.scan(name)]


async def get_active_insights(ada):
    """G-Memory's active insights, keyed by text."""
    active_insights = await insights.load_insights(
        Search(ada.session, "", ""), [entry.id for entry in await list_shelf(ada, INSIGHTS)]
    )
    return {rule.entry.key: rule for rule in active_insights}


TEAM_TRAJECTORY = make_trajectory(
    "red fox",
    "final",
    turns=(
        Turn("actor_1", "one"),
        Turn("actor_2", "two"),
        Turn("critic_1", "doubt", parents=(0,)),
        Turn("critic_2", "agree", parents=(1,)),
        Turn("summariser", "final", parents=(0, 1, 2, 3)),
    ),
)


@settings(derandomize=True, deadline=None)
@given(st.text(min_size=1, max_size=5), st.integers(0, 400), st.integers(40, 300))
def test_truncate_middle_keeps_both_ends_and_counts_removed_characters(fragment, repeats, limit):
    text = fragment * repeats
    truncated_text = truncate_middle(text, limit)
    if len(text) <= limit:
        assert truncated_text == text
    else:
        head, removed_count, tail = re.fullmatch(
            r"(.+) \[(\d+) characters cut\] (.+)", truncated_text, re.DOTALL
        ).groups()
        assert len(truncated_text) <= limit and text.startswith(head) and text.endswith(tail)
        assert len(head) + int(removed_count) + len(tail) == len(text)


@pytest.mark.parametrize(
    ("reply", "rating"),
    [
        *[("7", 7), (" 10.", 10), ("Rating: **3**", 3), ("8/10\nIt is useful.", 8), ("9 out of 10", 9)],
        *[(reply, None) for reply in ("", "0", "11", "-3", "7.5", ".5", "1 to 10", "1. The task", "On a scale of 1")],
    ],
)
async def test_rating_parses_only_valid_ratings(reply, rating, agent):
    assert await ModelCalls().rating(agent("none", {"": reply}).context, "Rate.") == rating


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [("1, 3", {0, 2}), ("Rules 2 and 3.", {1, 2}), ("4", None), ("0", None), ("1. Be brief.", None), ("all", None)],
)
async def test_choice_parses_only_lists_of_valid_numbers(reply, chosen, agent):
    assert await ModelCalls().choice(agent("none", {"": reply}).context, "Choose.", 3) == chosen


async def test_derived_entry_requires_known_format_and_bounded_lineage(agent):
    ada = agent("generative")
    await ada.session.remember([make_trajectory(f"task {number}") for number in range(MAX_TASKS + 1)])
    sources = await list_shelf(ada, "successes")
    assert await write_derived_entry(ada.session, REFLECTIONS, "Rule.", sources) is None
    assert await write_derived_entry(ada.session, REFLECTIONS, "Rule.", sources[1:])
    await ada.session.note("Rule.", '{"format": 2}', REFLECTIONS)
    with pytest.raises(InputError, match="format 1"):
        await ada.read("rule")


async def test_text_returns_role_reply_with_most_similar_last(agent):
    ada = agent("text")
    await ada.session.remember([TEAM_TRAJECTORY, make_trajectory("red barn", "gold"), make_trajectory("blue sea")])
    assert (await ada.read("a red fox", "critic_1")).exchanges == (("red barn", "gold"), ("red fox", "doubt"))
    assert (await ada.read("a red fox", "stranger")).exchanges[-1] == ("red fox", "final")


async def test_latent_uses_pinned_composer_and_returns_no_text(agent, composer):
    ada, pinned_version = agent("latent"), ComposerVersion(7, "pinned")
    ada.context = dataclasses.replace(ada.context, composer=pinned_version)
    await ada.write(TEAM_TRAJECTORY)
    remembered = await ada.read("a red fox", "critic_1")
    ((request, version),) = composer.calls
    assert (version, request.profile, request.sources[0].reply) == (pinned_version, "acts as critic_1", "doubt")
    assert remembered.latents and not (remembered.exchanges or remembered.note)


async def test_metagpt_returns_all_team_messages_across_steps(agent):
    ada = agent("metagpt")
    turns = (Turn("planner", "look"), Turn("doer", "search"), Turn("planner", "say", 1), Turn("doer", "Rome", 1))
    await ada.write(make_trajectory("capital", "Rome", turns=turns, observations=("a page", "correct")))
    transcript = "capital\n\nplanner: look\ndoer: search\nResult: a page\nplanner: say"
    assert (await ada.read("the capital", "doer")).exchanges == ((transcript, "Rome"),)


async def test_voyager_finds_trajectory_by_description_without_duplicates(agent):
    ada = agent("voyager", {"3 1 2": "Here it is:\n- sorting some numbers"})
    await ada.session.remember([make_trajectory("sorting old socks"), make_trajectory("numbers galore today")])
    await ada.write(make_trajectory("3 1 2", "1 2 3"))
    await ada.write(make_trajectory("3 1 2 0", "no", success=False))
    assert [skill.key for skill in await list_shelf(ada, "voyager-skills")] == ["sorting some numbers"]
    assert (await agent("voyager").read("sorting numbers")).exchanges[-1] == ("3 1 2", "1 2 3")
    assert "3 1 2" not in get_recalled_tasks(await agent("text").read("sorting numbers"))
    assert get_recalled_tasks(await ada.read("sorting some numbers 3 1 2")).count("3 1 2") == 1


RANKED_TRAJECTORIES = [
    make_trajectory("a b c d"),
    make_trajectory("a b c x"),
    make_trajectory("a b x y"),
    make_trajectory("a x y z"),
]
"""In descending order of similarity to `a b c d e`."""


async def test_generative_weights_importance_and_ignores_unparsable_ratings(agent):
    await agent("text").session.remember(RANKED_TRAJECTORIES)
    assert get_recalled_tasks(await agent("generative", {"": "Very."}).read("a b c d e")) == ["a b c d", "a b c x"]
    assert get_recalled_tasks(await agent("generative", {"a b x y": "10", "": "1"}).read("a b c d e")) == [
        "a b x y",
        "a b c d",
    ]
    # Parsed as a low rating, the first would rank below the second; parsed as a high one, the last would rank higher.
    script = {"a b c x": "10", "a b x y": "1", "": "Very."}
    assert get_recalled_tasks(await agent("generative", script).read("a b c d e")) == ["a b c d", "a b c x"]
    script = {"a b c d": "1", "a b c x": "1", "a b x y": "10", "": "Very."}
    assert "a x y z" not in get_recalled_tasks(await agent("generative", script, k=3).read("a b c d e"))


async def test_generative_prefers_recently_used_entries_and_shares_ratings(agent):
    ada = agent("generative", {"": "5"}, k=1)
    ids = await ada.session.remember(RANKED_TRAJECTORIES[:2])
    assert get_recalled_tasks(await ada.read("a b c d e")) == ["a b c d"]
    ada, bob = agent("generative", {"": "5"}), agent("generative", {"": "5"})
    await ada.write(make_trajectory("a q r s"), [ids[1]])
    assert get_recalled_tasks(await bob.read("a b c d e"))[0] == "a b c x"
    assert len(bob.prompts) == 2 and not any("a q r s" in prompt for prompt in bob.prompts)


@pytest.mark.parametrize(("rating", "run_count"), [("10", 15), ("unsure", 30)])
async def test_generative_reflects_once_across_actors_at_threshold(rating, run_count, agent):
    script = {"How important": rating, "general questions": "1. Why card?", "general lesson": "A card takes a week."}
    actors = [agent("generative", script) for _ in range(run_count)]
    await asyncio.gather(*(actor.write(make_trajectory(f"card {number}")) for number, actor in enumerate(actors[1:])))
    assert not await list_shelf(actors[0], REFLECTIONS)
    await actors[0].write(make_trajectory("card last"))
    assert len(await list_shelf(actors[0], REFLECTIONS)) == 1
    assert "- A card takes a week." in (await agent("generative", script).read("a card week")).note
    assert not (await agent("generative", script).read("card 3")).note


async def test_gmemory_follows_edges_to_tasks_that_search_misses(agent):
    ada = agent("gmemory")
    await ada.session.remember(RANKED_TRAJECTORIES[1:])
    await ada.write(RANKED_TRAJECTORIES[0], await ada.session.remember([make_trajectory("far away")]))
    script = {"Task: far away": "9", "Task: a b c x": "2", "How much": "Hard to say."}
    assert get_recalled_tasks(await agent("gmemory", script).read("a b c d e")) == ["a b c d", "far away"]
    assert get_recalled_tasks(await agent("gmemory").read("a b c d e")) == ["a b c d", "a b c x"]
    # Edges are bidirectional.
    script = {"Task: a b c d": "9", "How much": "2"}
    assert get_recalled_tasks(await agent("gmemory", script, k=1).read("far away now")) == ["a b c d"]


async def test_gmemory_returns_essential_ancestors_of_role_turn(agent):
    ada = agent("gmemory", {"essential": "2, 4"})
    await ada.write(TEAM_TRAJECTORY)
    exchanges = [(await ada.read("fox", role)).exchanges[0] for role in ("summariser", "critic_1", "actor_2")]
    assert exchanges == [
        ("red fox\n\nactor_2: two\ncritic_2: agree", "final"),
        ("red fox\n\nactor_1: one", "doubt"),
        ("red fox", "two"),
    ]
    assert (await agent("gmemory").read("fox", "summariser")).exchanges[0][0].count("\n") == 5


async def test_gmemory_scores_links_and_filters_insights(agent):
    ada = agent("gmemory", {"Task: card 3": "", "Task: card 2": "Second.", "State in one": "First."})
    await ada.read_then_write(make_trajectory("card 1"))
    await ada.read_then_write(make_trajectory("card 2"))
    active_insights = await get_active_insights(ada)
    assert {text: rule.record["score"] for text, rule in active_insights.items()} == {"First.": 3, "Second.": 2}
    assert list(active_insights["Second."].record["informed_by"]) == [active_insights["First."].entry.id]

    bob = agent("gmemory", {"help the critic": "2"})
    assert (await bob.read("card")).note.splitlines()[1:] == ["- First.", "- Second."]
    assert (await bob.read("card", "critic")).note.splitlines()[1:] == ["- Second."]

    await ada.read_then_write(make_trajectory("card 3", success=False))
    assert {text: rule.record["score"] for text, rule in (await get_active_insights(ada)).items()} == {"First.": 1}
    assert "Second" not in (await bob.read("card")).note


async def test_gmemory_derives_insight_from_failure_and_similar_success(agent):
    ada = agent("gmemory", {"would have avoided": "Never guess."})
    await ada.session.remember(
        [
            make_trajectory("card 1", "check"),
            make_trajectory("loan 1"),
            make_trajectory("loan 2"),
            make_trajectory("loan 3"),
        ]
    )
    await ada.write(make_trajectory("card 2", "guess", success=False))
    assert "Right answer: check" in ada.prompts[0] and "Wrong answer: guess" in ada.prompts[0]
    assert "Never guess." in (await ada.read("card 3")).note


@pytest.mark.parametrize(
    ("vote", "scores"),
    [("Agree.", {"Old.": 3}), ("remove", {"Old.": 1}), ("Edit: New.", {"New.": 3}), ("Editors agree", {"Old.": 2})],
)
async def test_gmemory_revises_insights_every_fifth_write(vote, scores, agent):
    await agent("gmemory", {"State in one": "Old."}).write(make_trajectory("card 0"))
    for number in range(1, 5):
        ada = agent("gmemory", {"Does the lesson fit": vote})
        await ada.write(make_trajectory(f"card {number}"), [entry.id for entry in await list_shelf(ada, "successes")])
    assert {text: rule.record["score"] for text, rule in (await get_active_insights(ada)).items()} == scores
    assert (await ada.read("card 0 again")).note.splitlines()[1:] == [f"- {text}" for text in scores]


async def test_gmemory_merges_insights_on_twentieth_write_across_actors(agent):
    numbers = itertools.count()
    script = {"State in one": lambda prompt: f"Rule {next(numbers)}.", "Merge these": "1. Merged."}
    actors = [agent("gmemory", script) for _ in range(20)]
    await asyncio.gather(*(actor.write(make_trajectory(f"card {number}")) for number, actor in enumerate(actors[1:])))
    assert len(await get_active_insights(actors[0])) == 19
    await actors[0].write(make_trajectory("card last"))
    (prompt,) = [prompt for prompt in actors[0].prompts if "Merge these" in prompt]
    merged_texts, active_insights = set(re.findall(r"Rule \d+\.", prompt)), await get_active_insights(actors[0])
    assert (
        "Merged." in active_insights
        and len(merged_texts) > 1
        and len(active_insights) == 21 - len(merged_texts)
        and merged_texts.isdisjoint(active_insights)
    )
    assert "- Merged." in (await agent("gmemory", k=1).read("card last again")).note


@pytest.mark.parametrize("design", ["gmemory", "generative"])
async def test_write_that_crashes_at_any_record_is_completed_by_its_retry(agent, open_memory, design, monkeypatch):
    monkeypatch.setattr("latenthive.memory_hierarchy.designs.components.managers.REFLECT_AT_RUNS", 2)
    script = {"State in one": "Check the card.", "Ask 3": "Why?", "general lesson": "Cards matter.", "important": "5"}

    async def write_with_crash(crash_index):
        async with open_memory(f"bank-{crash_index}", shards=1) as memory:
            ada = agent(design, script, memory=memory)
            await ada.read_then_write(make_trajectory("card 1"))
            sources = (await ada.read("card 2")).retrieval.ids
            put, put_indices = memory.bank.put, itertools.count()

            async def crash_or_put(*args):
                if next(put_indices) == crash_index:
                    raise ConnectionError
                return await put(*args)

            memory.bank.put = crash_or_put
            with contextlib.suppress(ConnectionError):
                await ada.write(make_trajectory("card 2"), sources)
            put_count = next(put_indices)
            await ada.write(make_trajectory("card 2"), sources)
            # This counter only schedules G-Memory's revisions, and may be incremented twice.
            records = sorted(
                row for row in await memory.bank.shards[0].list_persistent_records() if row[1] != "gmemory/1/writes"
            )
            return (records, sorted([entry.id async for entry in ada.session.scan()])), put_count

    expected, put_count = await write_with_crash(-1)
    assert put_count > 4
    for crash_index in range(put_count):
        assert (await write_with_crash(crash_index))[0] == expected, crash_index


@pytest.mark.parametrize(("on_repeat", "expected_count"), [("skip", 2), ("update", 3)])
async def test_voyager_stores_replaced_skill_again_unless_on_repeat_is_skip(on_repeat, expected_count, agent):
    ada = agent("voyager", {"gold": "It digs for gold.", "silver": "It digs for silver."})
    ada.context = dataclasses.replace(ada.context, on_repeat=on_repeat)
    for answer in ("gold", "silver", "gold"):
        await ada.write(make_trajectory("red fox", answer))
    assert len(await list_shelf(ada, "successes")) == len(await list_shelf(ada, SKILLS)) == expected_count
