"""Contract tests for every design in DESIGNS."""

import asyncio
import re
import sys
import time
import types

import pytest

from latenthive.memory_hierarchy.designs.base import Design, MemoryRequest, Remembered
from latenthive.memory_hierarchy.designs.registry import DESIGNS, make_design
from latenthive.memory_hierarchy.designs.retrieval import retrieve_trajectories
from latenthive.memory_hierarchy.designs.settings import MemorySettings
from latenthive.protocols.access import EVERYONE
from latenthive.protocols.errors import AccessError, InputError, ServiceError
from latenthive.protocols.task_identity import task_id
from latenthive.protocols.trajectories import Role, Trajectory, Turn

TOPICS = ("card", "loan", "rate", "wire", "cash", "fees")

parametrize_designs = pytest.mark.parametrize("name", [name for name in DESIGNS if name != "none"])


def make_task(topic, number):
    return f"{topic} {topic} {topic} case{number}"


def make_trajectory(topic, number, success=True):
    answer = f"@{topic}{number}@"
    turns = (Turn("drafter", f"draft {answer}"), Turn("solver", answer, parents=(0,)))
    return Trajectory(make_task(topic, number), make_task(topic, number), answer, float(success), success, turns)


DEMONSTRATIONS = [Trajectory(make_task(t, n), make_task(t, n), f"@{t}{n}@") for t in TOPICS for n in range(6)]


def echo_answers(prompt):
    """A model that repeats every answer in its prompt, which makes a leak through a note detectable."""
    return "card " + " ".join(sorted(set(re.findall(r"@\w+@", prompt))))


def dump_agent_input(remembered, composer):
    """Everything that the agent receives, as text or through the composer."""
    assert remembered.latents is None or composer.calls
    sources = composer.calls[-1][0].sources if remembered.latents else ()
    return repr((remembered.exchanges, remembered.note, sources, remembered.retrieval.hits))


def get_answers(remembered):
    return [hit.entry.trajectory.answer for hit in remembered.retrieval.hits if hit.entry.trajectory]


async def test_none_design_reads_and_writes_nothing(agent, memory):
    ada = agent("none")
    await ada.session.remember(DEMONSTRATIONS)
    await ada.write(make_trajectory("card", 9))
    assert await ada.read(make_task("card", 8)) == Remembered()
    assert (await memory.bank.get_stats()).entry_count == len(DEMONSTRATIONS)


@parametrize_designs
async def test_empty_bank_returns_no_text(name, agent):
    for retrieval in ("nearest", "shuffled"):
        remembered = await agent(name, retrieval=retrieval).read("card")
        assert (remembered.retrieval.hits, remembered.exchanges, remembered.note) == ((), (), "")


@parametrize_designs
async def test_read_recalls_demonstrations_without_write_right(name, agent, memory, composer):
    ada = agent(name, {"": "Well, it depends."})
    await ada.session.remember(DEMONSTRATIONS, "demonstration")
    await memory.bank.revoke(EVERYONE, rights=["write"])
    remembered = await ada.read(make_task("card", 0))
    assert [answer[:5] for answer in get_answers(remembered)] == ["@card", "@card"]
    assert remembered.latents or len(remembered.exchanges) == 2
    assert "@card0@" not in dump_agent_input(remembered, composer)


@parametrize_designs
async def test_read_excludes_entries_derived_from_current_task_or_forgotten_trajectory(name, agent, composer):
    ada = agent(name, {"How important": "10", "": echo_answers})
    for number in range(21):
        await ada.read_then_write(make_trajectory("card", number))
    for number in range(0, 21, 4):
        remembered = await ada.read(make_task("card", number))
        assert get_answers(remembered) or remembered.note
        assert f"@card{number}@" not in dump_agent_input(remembered, composer)

    while not get_answers(remembered := await ada.read("card")):
        await ada.session.forget(remembered.retrieval.ids[0])
    forgotten_entry = next(hit.entry for hit in remembered.retrieval.hits if hit.entry.trajectory)
    await ada.session.forget(forgotten_entry.id)
    assert forgotten_entry.trajectory.answer not in dump_agent_input(await ada.read("card"), composer)
    assert forgotten_entry.trajectory.answer not in repr([entry async for entry in ada.session.scan()])


@parametrize_designs
async def test_failures_use_separate_shelf_and_are_not_recalled_as_trajectories(name, agent, memory):
    ada = agent(name, {"": "Think."})
    await ada.write(make_trajectory("card", 1, success=False))
    await ada.write(make_trajectory("loan", 1))
    assert get_answers(await ada.read(make_task("card", 2))) == ["@loan1@"]
    assert (await memory.bank.get_stats()).shelves["failures"] == 1


@parametrize_designs
async def test_write_is_idempotent(name, agent, memory):
    await agent(name, {"": "7"}).write(make_trajectory("card", 1))
    before = await memory.bank.get_stats()
    await agent(name, {"": "7"}).write(make_trajectory("card", 1))
    assert await memory.bank.get_stats() == before


@parametrize_designs
async def test_read_excludes_replaced_answers(name, agent):
    ada = agent(name, {"skill": "card", "": "7"})
    for number in range(4):
        await ada.read_then_write(make_trajectory("card", number))
    await ada.session.remember([Trajectory(make_task("card", n), make_task("card", n), "new") for n in range(4)])
    assert set(get_answers(await ada.read("card"))) == {"new"}


@parametrize_designs
@pytest.mark.parametrize("right", ["read", "act"])
async def test_revocation_applies_with_warm_caches(name, right, agent, memory):
    ada = agent(name, {"": "7"})
    await ada.session.remember(DEMONSTRATIONS)
    await ada.read("card")
    await memory.bank.revoke(EVERYONE, rights=[right])
    with pytest.raises(AccessError):
        await ada.read("card")


@parametrize_designs
async def test_concurrent_reads_share_model_calls(name, agent):
    ada = agent(name, {"": "7"})
    await ada.session.remember([make_trajectory("card", number) for number in range(8)])
    group = await asyncio.gather(*(ada.read("card", role) for role in ("solver", "drafter") for _ in range(8)))
    assert len(ada.prompts) == len(set(ada.prompts))
    assert bool(ada.prompts) == (name in ("generative", "gmemory"))
    assert len({(remembered.exchanges, remembered.note, remembered.latents) for remembered in group}) == 2


@parametrize_designs
async def test_shuffled_retrieval_is_unrelated_and_order_independent(name, agent, open_memory):
    tasks = [make_task(topic, number) for topic in TOPICS for number in (0, 9)]
    ada = agent(name, retrieval="shuffled")
    await ada.session.remember(DEMONSTRATIONS)
    concurrent_answers = [get_answers(remembered) for remembered in await asyncio.gather(*map(ada.read, tasks))]
    async with open_memory("other", shards=3) as other:
        bob = agent(name, retrieval="shuffled", memory=other)
        await bob.session.remember(DEMONSTRATIONS[::-1])
        assert [get_answers(await bob.read(text)) for text in tasks[::-1]] == concurrent_answers[::-1]

    assert len(set(map(tuple, concurrent_answers))) > len(tasks) // 2
    for text, served_answers in zip(tasks, concurrent_answers, strict=True):
        task_answer = f"@{text[:4]}{text[-1]}@"
        assert len(served_answers) == 2
        assert not {task_answer, *get_answers(await agent("text").read(text))} & set(served_answers)
    assert (
        sum(served_answers[0][1:5] == text[:4] for text, served_answers in zip(tasks, concurrent_answers, strict=True))
        <= 3
    )


@pytest.mark.parametrize("retrieval", ["nearest", "shuffled"])
async def test_retrieve_trajectories_matches_composer_input(retrieval, agent, composer):
    ada, role = agent("latent", retrieval=retrieval), Role("solver", "acts as solver")
    await ada.session.remember(DEMONSTRATIONS)
    await ada.read(text := make_task("card", 0))
    retrieval_result = await retrieve_trajectories(ada.session, ada.context.settings, MemoryRequest(text, text, role))
    assert [request for request, _ in composer.calls] == [retrieval_result.build_composer_request(text, role, 2)]
    assert [0.5 < hit.score < 0.99 for hit in retrieval_result.hits] == [True, True]


@pytest.mark.parametrize("name", [name for name in DESIGNS if name not in ("none", "latent")])
async def test_long_text_is_truncated_with_marker(name, agent):
    ada, long_text = agent(name, {"": "card " * 30}, max_chars=200), "card " * 5000
    for number in range(3):
        turns = tuple(
            Turn(role, long_text, parents=tuple(range(index))) for index, role in enumerate(("a", "b", "c", "solver"))
        )
        await ada.read_then_write(Trajectory(str(number), f"{long_text}{number}", long_text, turns=turns))
    remembered = await ada.read("card")
    texts = [text for exchange in remembered.exchanges for text in exchange]
    assert texts and all(len(text) <= 200 and "characters cut" in text for text in texts)
    assert len(remembered.note) <= 200 and all(len(prompt) < 1200 for prompt in ada.prompts)


@pytest.mark.parametrize("name", ["generative", "gmemory"])
async def test_model_error_propagates_and_is_not_cached(name, agent):
    def raise_service_error(prompt):
        raise ServiceError("engine lost")

    ada = agent(name, {"": raise_service_error})
    await ada.session.remember(DEMONSTRATIONS)
    with pytest.raises(ServiceError, match="engine lost"):
        await ada.read("card")
    await asyncio.sleep(0.05)
    ada.script = {"": "7"}
    assert len(get_answers(await ada.read("card"))) == 2


async def test_read_excludes_trajectory_forgotten_during_read(agent):
    ada, generate_started, generate_released = agent("generative"), asyncio.Event(), asyncio.Event()

    async def generate_when_released(messages, tokens):
        generate_started.set()
        await generate_released.wait()
        return "7"

    object.__setattr__(ada.context, "generate", generate_when_released)
    (id,) = await ada.session.remember([make_trajectory("card", 1)])
    read_task = asyncio.create_task(ada.read("card"))
    await generate_started.wait()
    await ada.session.forget(id)
    generate_released.set()
    assert (await read_task).exchanges == ()


async def test_read_excludes_trajectory_that_expires_during_read(agent, monkeypatch):
    expires = time.time() + 3600

    def advance_clock(prompt):
        monkeypatch.setattr(time, "time", lambda: expires)
        return "7"

    ada = agent("generative", {"": advance_clock})
    await ada.session.remember([make_trajectory("card", 1)], expires=expires)
    await ada.session.remember([make_trajectory("card", 2)])
    assert get_answers(await ada.read("card")) == ["@card2@"]
    assert len(ada.prompts) == 2


@parametrize_designs
async def test_read_excludes_other_spellings_unless_task_id_is_explicit(name, agent):
    ada, stored_task, task = agent(name), "Lost card?", "lost  CARD"
    await ada.session.remember([Trajectory(task_id(stored_task), stored_task, "@lost@"), make_trajectory("card", 1)])
    for id, expected_answers in ((task_id(task), {"@card1@"}), ("explicit", {"@lost@", "@card1@"})):
        remembered = await ada.design.read(ada.context, MemoryRequest(id, task, Role("solver", "solves")))
        assert set(get_answers(remembered)) == expected_answers


def test_only_latent_design_trains_composer():
    assert [name for name, design_type in DESIGNS.items() if design_type.trains_composer] == ["latent"]


def test_make_design_loads_and_validates_import_paths(monkeypatch):
    module = types.ModuleType("my_designs")
    module.Mine, module.needs_argument = type("Mine", (Design,), {}), lambda size: Design()
    module.instance = module.Mine()
    monkeypatch.setitem(sys.modules, "my_designs", module)
    assert isinstance(make_design(MemorySettings(design="my_designs:Mine")), module.Mine)
    assert make_design(MemorySettings(design="my_designs:instance")) is module.instance
    errors = {"my_designs:needs_argument": "arguments", "math:pi": "is not a Design", "latnet": "latent"}
    for name, message in errors.items():
        with pytest.raises(InputError, match=message):
            make_design(MemorySettings(design=name))
