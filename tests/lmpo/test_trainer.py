import math
import multiprocessing
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lmpo_helpers import EXAMPLES, make_groups, make_trainer, run_learner
from naive_lmpo import compute_naive_logprobs, run_naive_backward
from tiny_models import FAMILIES, save_tiny_model

from latenthive.actors.engine.chat import ChatFormat
from latenthive.actors.lmpo import scoring
from latenthive.actors.lmpo.loss import compute_advantages
from latenthive.actors.lmpo.optimiser import compute_learning_rate
from latenthive.actors.lmpo.settings import LmpoSettings
from latenthive.protocols.errors import InputError
from latenthive.protocols.generation import Message
from latenthive.protocols.latents import ComposerRequest, Source
from latenthive.protocols.rollouts import Example


@pytest.fixture(scope="module")
def model_name(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def get_gradient(trainer):
    weights = trainer.composer.trained.values()
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])


def assert_same_gradient(actual, expected):
    assert expected.norm() > 1e-4
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def replace_rewards(group, rewards):
    return replace(group, samples=tuple(replace(s, reward=r) for s, r in zip(group.samples, rewards, strict=False)))


@pytest.mark.parametrize(
    "readout, options",
    [
        ("grounded", {}),
        ("grounded", {"micro_batch_tokens": 1}),
        ("grounded", {"correction": False}),
        ("projection", {"micro_batch_tokens": 60}),
        ("prefix", {}),
        ("drafting", {"micro_batch_tokens": 60}),
    ],
)
def test_lmpo_gradient_matches_naive_reference(model_name, readout, options):
    trainer, reference = (make_trainer(model_name, {"readout": readout}, **options) for _ in range(2))
    groups = make_groups(trainer, drift=0.3)
    groups.append(replace_rewards(groups[0], [1.0] * 4))
    loss = run_naive_backward(reference.backbone, reference.composer, groups, 0.2, options.get("correction", True))
    metrics = trainer.run_lmpo_step(groups, 0)
    assert_same_gradient(get_gradient(trainer), get_gradient(reference))
    assert metrics.loss == pytest.approx(loss, abs=1e-5)
    assert metrics.groups_with_signal == 2
    assert (0 < metrics.clipped_share < 1) == options.get("correction", True)
    assert 0.9 < metrics.effective_sample_size < 0.99 and 0.2 < metrics.max_logprob_gap < 0.31


def test_chunked_logits_give_same_gradient(model_name, monkeypatch):
    unchunked_trainer, chunked_trainer = make_trainer(model_name), make_trainer(model_name)
    groups = make_groups(unchunked_trainer)
    unchunked_trainer.run_lmpo_step(groups, 0)
    monkeypatch.setattr(scoring, "MAX_LOGITS", 3000)
    chunked_trainer.run_lmpo_step(groups, 0)
    assert_same_gradient(get_gradient(chunked_trainer), get_gradient(unchunked_trainer))


@pytest.mark.parametrize("readout", ["grounded", "projection"])
def test_warm_start_loss_is_cross_entropy_of_reply_and_end_token(model_name, readout):
    trainer, reference = (make_trainer(model_name, {"readout": readout}, rehearsals=0) for _ in range(2))
    chat, composer, logprobs = ChatFormat(reference.composer.tokenizer), reference.composer, []
    for make_example in EXAMPLES:
        (latents,) = composer.compose([make_example.request])
        prompt, ids = chat.prompt(make_example.messages, latents), chat.encode_reply(make_example.reply)
        logprobs.append(
            compute_naive_logprobs(reference.backbone, composer([latents.composer_input])[0], prompt, ids, 1)
        )
    metrics = trainer.run_warm_start_step(EXAMPLES, 0)
    assert metrics.loss == pytest.approx(-torch.cat(logprobs).mean().item(), abs=1e-4)
    assert metrics.tokens == len(torch.cat(logprobs))
    assert trainer.run_warm_start_step(EXAMPLES, 1).loss < metrics.loss


def test_training_updates_all_trained_weights_and_not_backbone(model_name):
    trainer = make_trainer(model_name)
    backbone_state = {key: tensor.clone() for key, tensor in trainer.backbone.state_dict().items()}
    initial_weights = {key: weight.clone() for key, weight in trainer.composer.trained.items()}
    digests = {trainer.composer.digest}
    for step in range(2):
        trainer.run_warm_start_step([*EXAMPLES, replace(EXAMPLES[0], reply="Or blue")], step)
        digests.add(trainer.composer.digest)
        # New groups after each update: sources encoded with stale weights would raise max_logprob_gap.
        assert trainer.run_lmpo_step(make_groups(trainer), step).max_logprob_gap < 1e-4
        digests.add(trainer.composer.digest)
    assert len(digests) == 5
    assert not [key for key, weight in trainer.composer.trained.items() if torch.equal(weight, initial_weights[key])]
    assert all(torch.equal(tensor, backbone_state[key]) for key, tensor in trainer.backbone.state_dict().items())
    assert all(weight.grad is None for weight in trainer.backbone.parameters())


def test_step_with_zero_advantages_leaves_state_unchanged(model_name):
    passes = []
    trainer = make_trainer(model_name, before_batch=lambda: passes.append(1))
    groups = make_groups(trainer)
    trainer.run_lmpo_step(groups, 0)  # Leaves momentum, which the next step must not apply.
    assert passes
    passes.clear()
    initial_checkpoint = trainer.checkpoint()
    zero_advantage_rewards = [[1.0] * 4, [0.3, 0.1 + 0.2], [math.nan] * 4, [1.0], [1.0, math.nan, math.inf], []]
    metrics = trainer.run_lmpo_step([replace_rewards(groups[0], rewards) for rewards in zero_advantage_rewards], 1)
    assert (metrics.groups_with_signal, metrics.tokens, metrics.loss, passes) == (0, 0, 0, [])
    assert math.isfinite(metrics.mean_reward) and trainer.checkpoint() == initial_checkpoint


def test_non_finite_gradient_leaves_state_unchanged(model_name):
    trainer = make_trainer(model_name)
    initial_checkpoint = trainer.checkpoint()
    with pytest.raises(InputError, match="log-probabilities"):
        trainer.run_lmpo_step(make_groups(trainer, drift=math.nan), 0)
    trainer.composer.network.readout.queries.register_hook(lambda grad: grad * math.nan)
    assert math.isnan(trainer.run_lmpo_step(make_groups(trainer), 0).gradient_norm)
    assert trainer.checkpoint() == initial_checkpoint


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.floats(-1e6, 1e6) | st.sampled_from([math.nan, math.inf, 1.0, 1 + 1e-7]), max_size=8))
def test_advantages_are_finite_and_bounded(rewards):
    values = compute_advantages(rewards)
    assert len(values) == len(rewards)
    assert all(abs(value) <= math.sqrt(len(rewards)) for value in values)


def test_shared_prefix_is_computed_once_and_cached_across_steps(model_name):
    trainer = make_trainer(model_name)
    (group, _), rows = make_groups(trainer), []
    turn = group.samples[0].completions[0]
    samples = [replace(sample, completions=(turn,)) for sample in group.samples]
    layer = trainer.backbone.model.layers[0].input_layernorm
    layer.register_forward_hook(lambda _, args, __: rows.append((len(args[0]), args[0].requires_grad)))
    for step in range(2):
        trainer.run_lmpo_step([replace(group, samples=tuple(samples))], step)
    suffix_length = len(turn.prompt.token_ids) - turn.prompt.latents_at + 8 + len(turn.reply_ids) - 1
    assert rows == [(turn.prompt.latents_at, False), (suffix_length, True), (suffix_length, True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_restored_trainer_matches_uninterrupted_trainer(tmp_path, family):
    model_name = save_tiny_model(tmp_path, family)
    original_trainer, restored_trainer = (make_trainer(model_name, {"lora_dropout": 0.1}, seed=0) for _ in range(2))
    groups = make_groups(original_trainer)
    original_trainer.run_warm_start_step(EXAMPLES, 0)
    original_trainer.run_lmpo_step(groups, 0)
    restored_trainer.restore_checkpoint(original_trainer.checkpoint())
    for trainer in (original_trainer, restored_trainer):
        trainer.run_warm_start_step(EXAMPLES, 1)
        trainer.run_lmpo_step(groups, 1)
    torch.testing.assert_close(restored_trainer.composer.trained, original_trainer.composer.trained, atol=1e-6, rtol=0)
    with pytest.raises(InputError, match="not a saved checkpoint"):
        restored_trainer.restore_checkpoint(original_trainer.composer.export())


def test_learning_rate_warms_up_then_decays():
    rates = [compute_learning_rate(LmpoSettings(steps=100, lr=1, warmup=0.1, schedule="cosine"), n) for n in range(100)]
    assert rates[:10] == pytest.approx([n / 10 for n in range(1, 11)])
    assert rates[10:] == sorted(rates[10:], reverse=True) and 0 < rates[-1] < 0.01


def test_two_learners_match_single_learner_update(model_name, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("spawn")
    learners = [context.Process(target=run_learner, args=(model_name, tmp_path, rank, 2)) for rank in range(2)]
    try:
        for learner in learners:
            learner.start()
        expected = run_learner(model_name, tmp_path, 0, 1)
        for learner in learners:
            learner.join(120)
    finally:
        for learner in learners:
            learner.kill()
    assert [learner.exitcode for learner in learners] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}-of-2", weights_only=True) for rank in range(2))
    assert torch.equal(first["weights"], second["weights"])
    assert 0 < first["passes"] < expected["passes"]
    for actual, expected_gradient in zip(first["gradients"], expected["gradients"], strict=True):
        assert_same_gradient(actual, expected_gradient)
    torch.testing.assert_close(first["metrics"], expected["metrics"], atol=1e-4, rtol=1e-3)
    assert (first["weights"] - expected["weights"]).norm() < 0.01 * expected["update_norm"]


def test_warm_start_learns_role_specific_lines(model_name):
    trainer, rng = make_trainer(model_name, perturb=False), random.Random(0)

    def make_example(role):
        lines = [f"{key} {rng.randrange(10**4, 10**5)}" for key in ("A", "Z")]
        source = Source("job", "\n".join(rng.sample(lines, 2)), 1.0)
        return Example(
            (Message("user", "job"),), ComposerRequest("job", ["AAAA", "ZZZZ"][role], (source,)), lines[role]
        )

    def measure_accuracy():
        examples = [make_example(n % 2) for n in range(20)]
        composed_latents = trainer.composer.compose([example.request for example in examples])
        texts = ["".join(row[0] for row in trainer.composer.nearest_tokens(latents, 1)) for latents in composed_latents]
        return sum(example.reply[2:] in text for example, text in zip(examples, texts, strict=True)) / 20

    assert measure_accuracy() == 0
    for step in range(40):
        trainer.run_warm_start_step([make_example(n % 2) for n in range(4)], step)
    assert measure_accuracy() >= 0.8
