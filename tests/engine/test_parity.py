"""The engine matches transformers, regardless of the contents of the batch and the prefix cache."""

import pytest
import torch
from engine_reference import (
    VARIANTS,
    compute_logprob_gap,
    compute_reference_logprobs,
    make_fixed_length_sampling,
    make_mixed_prompts,
    make_random_ids,
    make_random_latents,
    run_requests,
    start_engine,
)
from tiny_models import save_tiny_model

from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone
from latenthive.protocols.generation import Prompt


@pytest.fixture(scope="module", params=VARIANTS)
def model_name(request, tmp_path_factory):
    family, overrides = VARIANTS[request.param]
    return save_tiny_model(tmp_path_factory.mktemp("model"), family, **overrides)


@pytest.fixture(scope="module")
def model(model_name):
    return load_backbone(ModelSettings(name=model_name, device="cpu"))


def test_single_request_matches_transformers_generate(model_name, model):
    ids = make_random_ids(30, 0)
    (completion,) = run_requests(start_engine(model_name), [(Prompt(ids), make_fixed_length_sampling(12))])
    expected = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12, eos_token_id=None)
    assert completion.reply_ids == tuple(expected[0, 30:].tolist())
    assert compute_logprob_gap(model, completion) < 1e-4


@pytest.mark.parametrize("arrivals_per_step", [None, 1])
def test_mixed_batch_matches_reference_tokens_and_logprobs(model_name, model, arrivals_per_step):
    requests = [
        (prompt, make_fixed_length_sampling(5 + i, top_logprobs=20)) for i, prompt in enumerate(make_mixed_prompts())
    ]
    for completion in run_requests(start_engine(model_name), requests, arrivals_per_step):
        expected = compute_reference_logprobs(model, completion)
        assert completion.reply_ids == tuple(expected.argmax(1).tolist())
        alternatives = torch.tensor(completion.alternatives)
        torch.testing.assert_close(alternatives[..., 1], expected.topk(20).values, atol=1e-4, rtol=0)
        torch.testing.assert_close(
            alternatives[..., 1], expected.gather(1, alternatives[..., 0].long()), atol=1e-4, rtol=0
        )


def test_logprobs_use_request_temperature(model_name, model):
    requests = [
        (prompt, make_fixed_length_sampling(8, temperature=(0.6, 1.0, 0.0)[i % 3], seed=i))
        for i, prompt in enumerate(make_mixed_prompts())
    ]
    for (_, sampling), completion in zip(requests, run_requests(start_engine(model_name), requests), strict=True):
        assert compute_logprob_gap(model, completion, sampling.temperature or 1.0) < 1e-4


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"int8": True}], ids=["bfloat16", "int8"])
def test_low_precision_logprobs_are_within_tolerance(model_name, model, options):
    requests = [
        (prompt, make_fixed_length_sampling(4, temperature=1.0, seed=i))
        for i, prompt in enumerate(make_mixed_prompts())
    ]
    gaps = [
        compute_logprob_gap(model, completion)
        for completion in run_requests(start_engine(model_name, **options), requests)
    ]
    assert 1e-4 < max(gaps) < 0.15


@pytest.mark.slow
def test_default_model_matches_reference_logprobs():
    settings = ModelSettings(device="cpu")
    model, engine = load_backbone(settings), start_engine(settings.name)
    token_ids = engine.chat.encode_reply(
        "Name three rivers of Europe, and say which countries each of them flows through."
    )
    prompts = [Prompt(token_ids[:-1], make_random_latents(seed // 2, width=576), 15) for seed in range(4)]
    requests = [(prompt, make_fixed_length_sampling(16, temperature=0.6, seed=i)) for i, prompt in enumerate(prompts)]
    assert max(compute_logprob_gap(model, completion, 0.6) for completion in run_requests(engine, requests)) < 1e-4
