"""The engine's prefix caching, queueing, cancellation, stop conditions and input validation."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from engine_reference import (
    make_fixed_length_sampling,
    make_random_ids,
    make_random_latents,
    run_requests,
    start_engine,
)
from tiny_models import save_tiny_model

from latenthive.protocols.errors import InputError
from latenthive.protocols.generation import Prompt, Sampling

MB_PER_TOKEN = 2 * 2 * 2 * 16 * 4 / 2**20


def get_reply_ids(completions):
    return [completion.reply_ids for completion in completions]


def make_group(prompt, count=8, token_count=6):
    return [(prompt, make_fixed_length_sampling(token_count, temperature=1.0, seed=seed)) for seed in range(count)]


@pytest.mark.parametrize("arrivals_per_step", [None, 1])
def test_shared_prompt_is_prefilled_once(llama, arrivals_per_step):
    engine = start_engine(llama)
    completions = run_requests(
        engine, make_group(Prompt(make_random_ids(46, 0), make_random_latents(0), 40)), arrivals_per_step
    )
    stats = engine.stats()
    assert (stats.prefilled_tokens, stats.reused_tokens, stats.decoded_tokens) == (49 + 8, 7 * 49, 8 * 6)
    assert len(set(get_reply_ids(completions))) == 8


def test_prefix_stays_cached_after_its_requests_finish(llama):
    engine, system = start_engine(llama), make_random_ids(100, 0)
    for token_id in (3, 4, 5):
        run_requests(engine, make_group(Prompt((*system, token_id, 9, 9)), count=1))
    assert engine.stats().prefilled_tokens == 100 + 3 * 3


def test_prefix_cache_distinguishes_latents_on_same_text(llama):
    first, second = (
        make_group(Prompt(make_random_ids(30, 0), make_random_latents(seed), 20), count=1) for seed in range(2)
    )
    engine = start_engine(llama)
    (other_completion,), (cached_completion,) = run_requests(engine, first), run_requests(engine, second)
    (uncached_completion,) = run_requests(start_engine(llama), second)
    assert engine.stats().reused_tokens == 20
    assert cached_completion.reply_ids == uncached_completion.reply_ids
    assert cached_completion.logprobs == pytest.approx(uncached_completion.logprobs, abs=1e-5)
    assert cached_completion.logprobs != pytest.approx(other_completion.logprobs, abs=1e-3)


def test_seeded_reply_is_independent_of_batch(llama):
    requests = [
        request for seed in range(3) for request in make_group(Prompt(make_random_ids(20 + seed, seed)), count=3)
    ]
    unbatched_completions = run_requests(start_engine(llama, max_batch=1), requests)
    assert get_reply_ids(run_requests(start_engine(llama), requests)) == get_reply_ids(unbatched_completions)


def test_requests_wait_for_kv_memory(llama):
    requests = [request for seed in range(6) for request in make_group(Prompt(make_random_ids(40, seed)), count=2)]
    engine = start_engine(llama, kv_memory_mb=100 * MB_PER_TOKEN)
    for request_id, request in enumerate(requests):
        engine.add(request_id, *request)
    completions = dict(engine.step())
    assert (engine.stats().kv_capacity, engine.stats().running, engine.stats().waiting) == (100, 3, 9)
    while engine.busy:
        completions.update(engine.step())
    assert [completions[i].reply_ids for i in range(12)] == get_reply_ids(run_requests(start_engine(llama), requests))


def test_preempted_requests_resume_with_the_same_tokens(llama):
    requests = [
        request
        for seed in range(4)
        for request in make_group(Prompt(make_random_ids(20, seed)), count=1, token_count=150)
    ]
    engine = start_engine(llama, kv_memory_mb=350 * MB_PER_TOKEN)
    completions = run_requests(engine, requests)
    assert engine.stats().prefilled_tokens > 4 * 20 + 50, "no reply was prefilled again"
    assert get_reply_ids(completions) == get_reply_ids(run_requests(start_engine(llama), requests))


def test_unlimited_replies_run_concurrently_up_to_kv_capacity(llama):
    engine = start_engine(llama, kv_memory_mb=300 * MB_PER_TOKEN)
    requests = make_group(Prompt((5,) * 20), 3, token_count=None)
    for request_id, request in enumerate(requests):
        engine.add(10 + request_id, *request)
    engine.step()
    assert engine.stats().running == 3
    for request_id in range(3):
        engine.cancel(10 + request_id)
    assert [(len(c.reply_ids), c.stop_reason) for c in run_requests(engine, requests)] == [(281, "length")] * 3


def test_prefixes_are_reused_only_under_the_same_cache_salt(llama):
    engine, reused_counts = start_engine(llama), []
    for cache_salt in ("first", "second", "", "first"):
        engine.add(0, Prompt(make_random_ids(50, 0)), make_fixed_length_sampling(1), cache_salt)
        engine.step()
        reused_counts.append(engine.stats().reused_tokens)
    assert reused_counts == [0, 0, 0, 49]


def test_cancel_frees_slots_without_affecting_other_requests(llama):
    engine, requests = start_engine(llama), make_group(Prompt(make_random_ids(700, 0)), count=2)
    for request_id, request in enumerate(requests):
        engine.add(request_id, *request)
    engine.step()  # Part of the prompt is prefilled for request 0.
    allocated_slot_count = engine.stats().kv_tokens
    engine.cancel(0)
    engine.cancel(0)
    assert engine.stats().kv_tokens == allocated_slot_count - 6
    completions = []
    while engine.busy:
        completions += engine.step()
    assert [(i, c.reply_ids) for i, c in completions] == [(1, run_requests(start_engine(llama), requests)[1].reply_ids)]
    assert (engine.stats().kv_tokens, engine.step()) == (0, [])


def test_every_eos_token_stops_reply(tmp_path):
    name, prompt = save_tiny_model(tmp_path), Prompt(make_random_ids(10, 0))
    sampling = Sampling(12, temperature=1.0, seed=1)
    (full_completion,) = run_requests(start_engine(name), [(prompt, sampling)])
    assert (full_completion.stop_reason, len(full_completion.reply_ids), len(full_completion.logprobs)) == (
        "length",
        12,
        12,
    )

    end_id = full_completion.reply_ids[4]
    Path(name, "generation_config.json").write_text(json.dumps({"eos_token_id": [2, end_id], "pad_token_id": end_id}))
    engine = start_engine(name)
    variants = [sampling, replace(sampling, max_new_tokens=5), replace(sampling, ignore_stop_tokens=True)]
    stopped_completion, limit_completion, ignore_stop_completion = run_requests(
        engine, [(prompt, variant) for variant in variants]
    )
    assert (stopped_completion.stop_reason, stopped_completion.reply_ids, len(stopped_completion.logprobs)) == (
        "stop",
        full_completion.reply_ids[:5],
        5,
    )
    assert stopped_completion.text == engine.chat.decode(full_completion.reply_ids[:4])
    assert (limit_completion.stop_reason, ignore_stop_completion.reply_ids) == ("stop", full_completion.reply_ids)


def test_peek_returns_prefixes_of_final_text(llama):
    engine, prompt = start_engine(llama), Prompt(make_random_ids(10, 0))
    sampling = make_fixed_length_sampling(80, temperature=1.0)
    text = run_requests(engine, [(prompt, sampling)])[0].text
    engine.add(0, prompt, replace(sampling, stop=(text[40:44],)))
    partial_texts = [engine.peek(0).text]
    while not (finished := engine.step()):
        partial_texts.append(engine.peek(0).text)
    completion = finished[0][1]
    assert (completion.stop_reason, completion.text) == ("stop", text[:40])
    partial_texts.append(completion.text)
    assert len(set(partial_texts)) > 10
    assert all(partial_texts[i + 1].startswith(partial_texts[i]) for i in range(len(partial_texts) - 1))


@pytest.mark.parametrize(
    ("prompt", "sampling", "expected_message"),
    [
        (Prompt(()), Sampling(1), "empty"),
        (Prompt((-1,)), Sampling(1), "token ids"),
        (Prompt((10**30,)), Sampling(1), "token ids"),
        (Prompt((3,) * 301), Sampling(1), "max_prompt_tokens"),
        (Prompt((3,) * 100), Sampling(102), "kv_memory_mb"),
        (Prompt((3,)), Sampling(8192), "context"),
        (Prompt((3,), make_random_latents(0, width=8)), Sampling(1), "hidden_size"),
        (Prompt((3,), make_random_latents(0), 2), Sampling(1), "latents_at"),
        (Prompt((3,), replace(make_random_latents(0), data=b"\xff" * 1024)), Sampling(1), "NaN"),
        (Prompt((3,)), Sampling(0), "max_new_tokens"),
        (Prompt((3,)), Sampling(1, temperature=math.nan), "temperature"),
        (Prompt((3,)), Sampling(1, top_p=1.5), "top_p"),
        (Prompt((3,)), Sampling(1, top_logprobs=21), "top_logprobs"),
        (Prompt((3,)), Sampling(1, stop=("",)), "stop"),
    ],
)
def test_invalid_request_is_rejected_and_engine_stays_usable(llama, prompt, sampling, expected_message):
    engine = start_engine(llama, kv_memory_mb=200 * MB_PER_TOKEN, max_prompt_tokens=300)
    with pytest.raises(InputError, match=expected_message):
        engine.add(0, prompt, sampling)
    assert len(run_requests(engine, [(Prompt((3,) * 199), make_fixed_length_sampling(2))])[0].reply_ids) == 2


@pytest.mark.parametrize(
    ("family", "overrides", "expected_message"),
    [
        ("mistral", {}, "mistral architecture"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding-window"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic rope"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_unsupported_model_is_rejected_with_feature_name(tmp_path, family, overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        start_engine(save_tiny_model(tmp_path, family, **overrides))
