"""A draft changes how many steps a reply takes, and nothing else."""

import random
from dataclasses import replace

import pytest
from engine_reference import (
    attach_draft,
    make_fixed_length_sampling,
    make_random_ids,
    make_random_latents,
    run_requests,
    start_engine,
)

from latenthive.protocols.generation import Prompt

PROMPT = Prompt(make_random_ids(30, 0), make_random_latents(0), 20)
MB_PER_TOKEN = 2 * 2 * 2 * 16 * 4 / 2**20


@pytest.mark.parametrize(
    "settings", [{}, {"max_batch": 20}, {"kv_memory_mb": 200 * MB_PER_TOKEN}], ids=["default", "few rows", "preemption"]
)
def test_replies_are_equal_with_right_wrong_short_and_long_drafts(llama, settings):
    rng = random.Random(0)
    samplings = [
        make_fixed_length_sampling(rng.randint(1, 70), temperature=seed % 2, seed=seed, top_logprobs=seed % 3)
        for seed in range(16)
    ]
    expected_completions = run_requests(start_engine(llama), [(PROMPT, sampling) for sampling in samplings])
    requests = []
    for sampling, completion in zip(samplings, expected_completions, strict=True):
        ids, index = list(completion.reply_ids), rng.randrange(len(completion.reply_ids))
        draft_ids = rng.choice([ids, ids[:index], [*ids, 5, 6], [*ids[:index], ids[index] ^ 1, *ids[index + 1 :]]])
        requests.append((attach_draft(PROMPT, draft_ids), sampling))
    engine = start_engine(llama, **settings)
    for actual, expected in zip(run_requests(engine, requests), expected_completions, strict=True):
        assert actual.reply_ids == expected.reply_ids and len(actual.alternatives) == len(expected.alternatives)
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert engine.stats().decoded_tokens == sum(sampling.max_new_tokens for sampling in samplings)


@pytest.mark.parametrize("kind, expected_step_count", [("right", 1), ("hint", 12), ("invalid id", 12)])
def test_right_draft_is_verified_in_one_step(llama, kind, expected_step_count):
    sampling, engine = make_fixed_length_sampling(12, temperature=1.0), start_engine(llama)
    (expected,) = run_requests(start_engine(llama), [(PROMPT, sampling)])
    draft_ids = (*expected.reply_ids, 10**6) if kind == "invalid id" else expected.reply_ids
    (actual,) = run_requests(engine, [(attach_draft(PROMPT, draft_ids, kind == "hint"), sampling)])
    assert (actual.reply_ids, engine.stats().steps) == (expected.reply_ids, expected_step_count)


def test_stop_string_ends_reply_inside_draft(llama):
    sampling = make_fixed_length_sampling(24, temperature=1.0)
    (whole,) = run_requests(start_engine(llama), [(PROMPT, sampling)])
    sampling = replace(sampling, stop=(next(filter(str.isalnum, whole.text[3:])),))
    expected, actual = (
        run_requests(start_engine(llama), [(prompt, sampling)])[0]
        for prompt in (PROMPT, attach_draft(PROMPT, whole.reply_ids))
    )
    assert (actual.reply_ids, actual.stop_reason) == (expected.reply_ids, "stop") and len(actual.reply_ids) < 24
