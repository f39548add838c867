"""The engine actors and their backends."""

import asyncio
import weakref
from dataclasses import replace

import pytest
from engine_reference import make_fixed_length_sampling, make_random_latents, run_requests, start_engine

from latenthive.actors.backends import native
from latenthive.actors.engine.settings import EngineSettings
from latenthive.actors.engine_actor import EngineActor, SimulatedEngine
from latenthive.actors.simulation_settings import SimulationSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.protocols.errors import InputError, ServiceError
from latenthive.protocols.generation import Message, Prompt, Sampling

MESSAGES = [Message("user", "Name a river of Europe.")]


class InlineThread:
    core_count = 1

    async def run(self, work, *args, stay_busy=False):
        await asyncio.sleep(0)
        return work(*args)

    def release_cores(self):
        pass


@pytest.fixture
def actor(llama, monkeypatch):
    monkeypatch.setattr(native, "ModelThread", InlineThread)
    return EngineActor(ModelSettings(name=llama, device="cpu"), EngineSettings(kv_memory_mb=1))


@pytest.fixture
def failing_backend(actor):
    """Its first engine fails at its first step."""
    actor._backend._instance._forward = lambda *_: 1 / 0
    return actor._backend


def generate_reply(backend):
    return asyncio.wait_for(backend.generate_completion(Prompt((5, 6)), Sampling(2), ""), 30)


async def test_generate_matches_engine_and_omits_latents(actor, llama):
    engine, latents, sampling = start_engine(llama), make_random_latents(0), make_fixed_length_sampling(4)
    (expected,) = run_requests(engine, [(engine.chat.prompt(MESSAGES, latents), sampling)])
    assert expected.prompt.latents == latents and expected.prompt.latents_at > 0
    completion = await actor.generate(MESSAGES, latents, sampling)
    assert completion == replace(expected, prompt=replace(expected.prompt, latents=None))


async def test_stream_receives_prefixes_of_its_own_reply(actor):
    async def read_stream(stream, seed):
        sampling = make_fixed_length_sampling(12, temperature=1.0, seed=seed)
        reply_task = asyncio.create_task(actor.generate(MESSAGES, make_random_latents(0), sampling, stream))
        return [await actor.wait_for_partial_completion(stream) for _ in range(3)], await reply_task

    results = await asyncio.wait_for(asyncio.gather(read_stream("a", 1), read_stream("b", 2)), 30)
    assert results[0][1].reply_ids[:3] != results[1][1].reply_ids[:3]
    for partial_completions, completion in results:
        assert [partial.reply_ids for partial in partial_completions] == [completion.reply_ids[:n] for n in (1, 2, 3)]
        assert {(partial.prompt, partial.stop_reason) for partial in partial_completions} == {(Prompt(()), None)}


async def test_cancelled_request_is_removed_from_the_engine(actor):
    reply_task = asyncio.create_task(actor.generate(MESSAGES, None, make_fixed_length_sampling(200), "a"))
    await actor.wait_for_partial_completion("a")
    reply_task.cancel()
    await actor._backend._step_task
    stats = await actor.get_stats()
    assert (stats.running, stats.kv_tokens) == (0, 0) and stats.decoded_tokens < 10


async def test_invalid_request_fails_only_its_caller(actor):
    error, completion = await asyncio.gather(
        *(actor.generate(MESSAGES, None, make_fixed_length_sampling(count)) for count in (0, 2)), return_exceptions=True
    )
    assert isinstance(error, InputError) and len(completion.reply_ids) == 2


async def test_simulated_engine_returns_token_counts_and_omits_latents():
    actor = SimulatedEngine(SimulationSettings())
    completion = await actor.generate([Message("user", "a" * 40)], make_random_latents(0), Sampling(3), "a")
    assert completion.prompt == Prompt((0,) * 10, None, 10)
    assert len(completion.reply_ids) == len(completion.logprobs) == 3
    assert await actor.count_reply_tokens(["a" * 8, "a" * 20]) == 5


async def test_failed_engine_is_freed_before_it_is_rebuilt(failing_backend):
    old_engine, build, was_freed = weakref.ref(failing_backend._instance), failing_backend._build, []
    failing_backend._build = lambda: was_freed.append(old_engine() is None) or build()
    with pytest.raises(ServiceError, match="ZeroDivisionError"):
        await generate_reply(failing_backend)
    assert (await generate_reply(failing_backend)).reply_ids
    assert was_freed == [True]


async def test_failed_rebuild_fails_every_caller_and_exits_the_process(failing_backend, monkeypatch):
    exit_event, waiting_tasks = asyncio.Event(), []
    monkeypatch.setattr(native.os, "_exit", lambda status: exit_event.set())
    run_on_thread = failing_backend._thread.run

    async def fail_rebuild_with_a_caller_waiting(work, *args, **options):
        if work is not failing_backend._build:
            return await run_on_thread(work, *args, **options)
        waiting_tasks.append(asyncio.create_task(generate_reply(failing_backend)))
        await asyncio.sleep(0.01)
        raise MemoryError("out of memory")

    failing_backend._thread.run = fail_rebuild_with_a_caller_waiting
    with pytest.raises(ServiceError, match="ZeroDivisionError"):
        await generate_reply(failing_backend)
    with pytest.raises(ServiceError, match="could not be rebuilt: out of memory"):
        await waiting_tasks[0]
    await asyncio.wait_for(exit_event.wait(), 30)
