"""Partitioning a step across threads does not change its result."""

import functools
import random

import pytest
import torch
from engine_reference import make_fixed_length_sampling, make_random_ids, start_engine

from latenthive.actors.engine import partitions
from latenthive.actors.engine.request import Request
from latenthive.actors.engine.scheduler import Scheduler
from latenthive.protocols.generation import Prompt, Sampling


def make_branching_prompts(rng, count):
    """Each prompt extends a prefix of an earlier one."""
    prompts = [make_random_ids(30, 0)]
    for seed in range(1, count):
        parent_ids = rng.choice(prompts)
        prompts.append(parent_ids[: rng.randint(0, len(parent_ids))] + make_random_ids(rng.randint(1, 40), seed))
    return list(map(Prompt, prompts))


@pytest.mark.parametrize("seed", range(20))
def test_no_partition_reads_slots_that_another_writes(seed, monkeypatch):
    monkeypatch.setattr(partitions, "MIN_COST", 1)
    rng, scheduler, partitioned_step_count = random.Random(seed), Scheduler(10_000, 64, 100), 0
    for request_id, prompt in enumerate(make_branching_prompts(rng, 40)):
        scheduler.add(request_id, Request(prompt, Sampling(40), 1000, 8))
    for _ in range(20):
        decodes, prefills = scheduler.schedule_step()
        chunk_lists = [
            [*partition.decodes, *partition.prefills]
            for partition in partitions.partition_batch(partitions.BatchPartition([*decodes.values()], prefills), 2)
        ]
        assert sorted(id(c) for chunks in chunk_lists for c in chunks) == sorted(
            map(id, [*decodes.values(), *prefills])
        )
        partitioned_step_count += len(chunk_lists) > 1
        for reader, writer in [chunk_lists, chunk_lists[::-1]] if len(chunk_lists) > 1 else []:
            read_slots = {slot for chunk in reader for node in (*chunk.context, chunk) for slot in node.slots}
            assert read_slots.isdisjoint(slot for chunk in writer for slot in chunk.slots[-chunk.length :])
    assert partitioned_step_count


def test_partitioned_step_matches_single_threaded_step(tiny_model, monkeypatch, request):
    monkeypatch.setattr(partitions, "MIN_COST", 1)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    replies, worker_counts = {}, {}
    for core_count in (1, 3):
        torch.set_num_threads(core_count)
        engine, replies[core_count] = start_engine(str(tiny_model)), {}
        for request_id, prompt in enumerate(make_branching_prompts(random.Random(0), 90)):
            engine.add(request_id, prompt, make_fixed_length_sampling(6))
        while engine.busy:
            replies[core_count].update(engine.step())
        assert torch.get_num_threads() == core_count
        worker_counts[core_count] = len(engine._threads._pool._threads)
    assert worker_counts[1] == 0 and worker_counts[3] > 1
    for request_id, expected in replies[1].items():
        assert replies[3][request_id].reply_ids == expected.reply_ids
        assert replies[3][request_id].logprobs == pytest.approx(expected.logprobs, abs=1e-4)
