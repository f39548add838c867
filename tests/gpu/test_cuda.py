"""The engine, composer, learner and embedder on a GPU, against the CPU and transformers. Run by `make gpu-check`."""

import multiprocessing

import numpy as np
import pytest
import torch
from engine_reference import (
    VARIANTS,
    compute_logprob_gap,
    make_fixed_length_sampling,
    make_mixed_prompts,
    make_random_ids,
    run_requests,
    start_engine,
)
from lmpo_helpers import EXAMPLES, ROLES, make_composer_request, make_groups, make_trainer, run_learner
from naive_lmpo import run_naive_backward
from tiny_models import save_tiny_model

from latenthive.memory_hierarchy.composer import tree
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone
from latenthive.memory_hierarchy.models.embedding import Embedder
from latenthive.protocols.generation import Prompt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
FLOAT32 = {"device": "cuda", "dtype": "float32"}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3")


def get_gradient(trainer):
    return torch.cat([weight.grad.flatten() for weight in trainer.composer.trained.values()]).cpu()


@pytest.mark.parametrize("fused_kernels", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
@pytest.mark.parametrize("variant", ["llama3", "qwen2", "qwen3-yarn"])
def test_engine_matches_transformers(tmp_path, variant, dtype, tolerance, fused_kernels):
    family, overrides = VARIANTS[variant]
    name = save_tiny_model(tmp_path, family, **overrides)
    model = load_backbone(ModelSettings(name=name, device="cpu"))
    engine = start_engine(name, dtype, "cuda", kv_memory_mb=16, fused_kernels=fused_kernels)
    assert not engine.warning
    # The first arrival order fits a prefill graph, and the second is too large for one.
    for arrivals_per_step, extra_prompts in ((1, []), (None, [Prompt(make_random_ids(900, 5))])):
        requests = [
            (
                prompt,
                make_fixed_length_sampling(4 + index, temperature=0.7, seed=index, top_p=0.9, top_logprobs=index % 3),
            )
            for index, prompt in enumerate(make_mixed_prompts() + extra_prompts)
        ]
        assert (
            max(compute_logprob_gap(model, c, 0.7) for c in run_requests(engine, requests, arrivals_per_step))
            < tolerance
        )


def test_seeded_replies_match_cpu_under_preemption(qwen3):
    requests = [
        (Prompt(make_random_ids(20, seed)), make_fixed_length_sampling(100, temperature=1.0, seed=seed))
        for seed in range(40)
    ]
    engine = start_engine(qwen3, device="cuda", kv_memory_mb=3)
    actual, expected = run_requests(engine, requests), run_requests(start_engine(qwen3), requests)
    assert engine.stats().prefilled_tokens > 40 * 20
    # A draw that falls within rounding error of a boundary may differ.
    assert sum(a.reply_ids == b.reply_ids for a, b in zip(actual, expected, strict=True)) >= 38


@pytest.mark.parametrize("readout", ["drafting", "grounded", "projection"])
def test_composer_exported_on_cpu_gives_same_latents_on_gpu(qwen3, readout):
    cpu_composer = make_trainer(qwen3, {"readout": readout}).composer
    gpu_composer = make_trainer(qwen3, {"readout": readout}, seed=1, model=FLOAT32).composer
    gpu_composer.load(cpu_composer.export())
    requests = [make_composer_request(task, role) for task in ("first", "second") for role in ROLES]
    for actual, expected in zip(gpu_composer.compose(requests), cpu_composer.compose(requests), strict=True):
        np.testing.assert_allclose(np.frombuffer(actual.data, "<f4"), np.frombuffer(expected.data, "<f4"), atol=1e-4)
        assert gpu_composer.nearest_tokens(expected, 1) == cpu_composer.find_nearest_tokens(expected, 1)
    assert gpu_composer.digest == cpu_composer.digest


@pytest.mark.parametrize("recomputes_layers", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
@pytest.mark.parametrize("readout", ["drafting", "grounded", "projection"])
def test_lmpo_gradient_matches_naive_reference(qwen3, readout, dtype, tolerance, recomputes_layers, monkeypatch):
    if recomputes_layers:
        monkeypatch.setitem(tree.MAX_ACTIVATION_BYTES, "cuda", 0)
    trainer = make_trainer(qwen3, {"readout": readout}, model={"device": "cuda", "dtype": dtype})
    groups = make_groups(trainer)
    for weight in trainer.composer.trained.values():
        weight.grad = torch.zeros_like(weight)
    run_naive_backward(trainer.backbone, trainer.composer, groups, clip=0.2)
    expected = get_gradient(trainer)
    trainer.run_lmpo_step(groups, 0)
    assert (get_gradient(trainer) - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_warm_start_lowers_the_loss_and_its_checkpoint_resumes_on_either_device(qwen3, dtype):
    model = {"device": "cuda", "dtype": dtype}
    trainer = make_trainer(qwen3, rehearsals=0, model=model)
    losses = [trainer.run_warm_start_step(EXAMPLES, step).loss for step in range(12)]
    assert losses[-1] < losses[0] - 0.1
    checkpoint = trainer.checkpoint()
    expected = [trainer.run_warm_start_step(EXAMPLES, step).loss for step in (12, 13)]
    for resumed_trainer in (make_trainer(qwen3, rehearsals=0, model=model), make_trainer(qwen3, rehearsals=0)):
        resumed_trainer.restore_checkpoint(checkpoint)
        actual = [resumed_trainer.run_warm_start_step(EXAMPLES, step).loss for step in (12, 13)]
        assert actual == pytest.approx(expected, abs=1e-3 if dtype == "float32" else 0.1)


def test_two_learners_on_one_gpu_match_single_learner_gradient(qwen3, tmp_path):
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=run_learner, args=(qwen3, tmp_path, rank, 2, FLOAT32)) for rank in range(2)]
    for process in processes:
        process.start()
    expected = run_learner(qwen3, tmp_path, 0, 1, FLOAT32)["gradients"][0]
    for process in processes:
        process.join(200)
    first, second = (torch.load(tmp_path / f"{rank}-of-2") for rank in range(2))
    assert torch.equal(first["weights"], second["weights"])
    assert (first["gradients"][0] - expected).norm() < 1e-4 * expected.norm()


def test_embedder_matches_the_cpu(tiny_embedder):
    texts = ["a", "a longer text", "another text!", "x" * 900]
    actual, expected = (Embedder(str(tiny_embedder), device).embed_texts(texts) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
