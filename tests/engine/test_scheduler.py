"""Scheduler invariants, against a simulated KV cache in which each slot holds the prefix that it was computed from."""

import pytest
from engine_reference import make_random_latents
from hypothesis import given, settings
from hypothesis import strategies as st

from latenthive.actors.engine import scheduler as scheduler_module
from latenthive.actors.engine.prefix_tree import MAX_IDLE_FRACTION
from latenthive.actors.engine.request import Request
from latenthive.actors.engine.scheduler import Scheduler
from latenthive.actors.engine.spans import batch_spans, find_spans
from latenthive.protocols.generation import Prompt, Sampling

MAX_REPLY_TOKENS = 24
MAX_SEQUENCE_LENGTH = 5 * 7 + 2 + MAX_REPLY_TOKENS


@st.composite
def draw_request(draw):
    segments = draw(st.lists(st.sampled_from([(0,), (1,), (0,) * 7, (0, 0, 0, 1, 1, 1, 1)]), min_size=1, max_size=5))
    ids = sum(segments, ())
    latents = draw(st.sampled_from([None, *(make_random_latents(seed, count=2, width=2) for seed in range(2))]))
    prompt = Prompt(ids, latents, draw(st.sampled_from([len(ids), len(ids) // 2])))
    cache_salt = draw(st.sampled_from(["", "", "tenant"]))
    return Request(prompt, Sampling(draw(st.integers(1, MAX_REPLY_TOKENS))), 2, 2, cache_salt)


@pytest.fixture(scope="module", autouse=True)
def small_reply_blocks():
    """Replies span several blocks, so that requests grow and are preempted."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(scheduler_module, "REPLY_BLOCK_SLOTS", 2)
        yield


def run_step(scheduler, kv_cache):
    decodes, prefills = scheduler.schedule_step()
    chunks = [*decodes.values(), *prefills]
    rows = []
    for chunk in chunks:
        prefix = (*chunk.request.symbols.tolist(), *chunk.request.reply_ids)
        for offset, slot in enumerate(chunk.slots[-chunk.length :]):
            kv_cache[slot] = prefix[: chunk.start + offset + 1]
            rows.append(kv_cache[slot])
    attended_keys = [[] for _ in rows]
    for batch in batch_spans(find_spans(chunks)):
        for span in batch:
            for later_row_count, row in enumerate(reversed(span.rows)):
                attended_keys[row] += [
                    kv_cache[slot] for slot in span.slots[: len(span.slots) - later_row_count * span.causal]
                ]
    for prefix, keys in zip(rows, attended_keys, strict=True):
        assert sorted(keys, key=len) == [prefix[: length + 1] for length in range(len(prefix))]
    for request_id, chunk in decodes.items():
        chunk.request.reply_ids.append(request_id % 2)
        if len(chunk.request.reply_ids) == chunk.request.sampling.max_new_tokens:
            scheduler.remove(request_id)
    return len(chunks)


def check_slot_accounting(scheduler):
    tree, nodes = scheduler.tree, list(scheduler.tree.root.children.values())
    for node in nodes:
        nodes += node.children.values()
        assert node.reference_count == sum(node in running.prefix.get_path() for running in scheduler.running.values())
    allocated_slots = [slot for node in nodes for slot in node.slots]
    allocated_slots += [slot for running in scheduler.running.values() for slot in running.private_slots]
    assert len(set(allocated_slots)) == len(allocated_slots) == tree.capacity - tree.free_slot_count
    assert (
        tree.idle_slot_count
        == sum(len(node.slots) for node in nodes if not node.reference_count)
        <= MAX_IDLE_FRACTION * tree.capacity
    )


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    events=st.lists(st.one_of(draw_request(), draw_request(), st.none(), st.integers(0, 12)), min_size=8, max_size=30),
    capacity=st.sampled_from([MAX_SEQUENCE_LENGTH, 80, 400]),
    max_batch=st.sampled_from([1, 3, 16]),
    budget=st.sampled_from([3, 100]),
)
def test_every_query_attends_to_exactly_its_prefix(events, capacity, max_batch, budget):
    scheduler, kv_cache = Scheduler(capacity, max_batch, budget), {}
    for index, event in enumerate(events):
        if isinstance(event, Request):
            scheduler.add(index, event)
        elif event is None:
            run_step(scheduler, kv_cache)
        else:
            scheduler.remove(event)
        assert len(scheduler.running) <= max_batch
        check_slot_accounting(scheduler)
    while scheduler.running or scheduler.waiting:
        assert run_step(scheduler, kv_cache) > 0
        check_slot_accounting(scheduler)
    assert scheduler.tree.free_slot_count + scheduler.tree.idle_slot_count == capacity
