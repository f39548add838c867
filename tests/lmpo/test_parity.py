import pytest
from lmpo_helpers import ROLES, make_composer_request, make_messages, make_trainer
from tiny_models import FAMILIES, save_tiny_model

from latenthive.actors.engine.engine import Engine
from latenthive.actors.engine.settings import EngineSettings
from latenthive.memory_hierarchy.composer.composer import Composer
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.protocols.generation import Message, Sampling
from latenthive.protocols.rollouts import Group, Sample


def sample_group(engine, composer, task, temperature):
    """Four runs of two turns. The second turn's prompt holds the first as a past turn of the chat."""
    runs = [[] for _ in range(4)]
    for role in ROLES:
        (latents,) = composer.compose([make_composer_request(task, role)])
        for index, run in enumerate(runs):
            history = [(Message("assistant", f"<think>a</think>{turn.text}"), Message("user", "Again")) for turn in run]
            prompt = engine.chat.prompt(sum(history, make_messages(task, role)), latents)
            engine.add(index, prompt, Sampling(3 + 4 * index, temperature, seed=index))
        while engine.busy:
            for index, completion in engine.step():
                runs[index].append(completion)
    return Group(task, 0, temperature, tuple(Sample(index % 2, tuple(run)) for index, run in enumerate(runs)))


@pytest.mark.parametrize("readout", ["drafting", "grounded", "projection"])
@pytest.mark.parametrize("family", FAMILIES)
def test_learner_logprobs_match_sampler_at_lag_0(tmp_path, family, readout):
    model = ModelSettings(name=save_tiny_model(tmp_path, family), device="cpu")
    trainer, engine = make_trainer(model.name, {"readout": readout}), Engine(model, EngineSettings(kv_memory_mb=8))
    sampling_composer = Composer(model, trainer.composer.settings, seed=1)
    for step in range(2):
        sampling_composer.load(trainer.composer.export())
        groups = [
            sample_group(engine, sampling_composer, f"task {temperature}", temperature) for temperature in (0.6, 1.0)
        ]
        metrics = trainer.run_lmpo_step(groups, step)
        assert metrics.max_logprob_gap < 1e-4
        assert metrics.tokens == sum(len(c.reply_ids) for g in groups for s in g.samples for c in s.completions)
        assert (metrics.clipped_share, metrics.effective_sample_size) == (0, pytest.approx(1))
    assert trainer.run_lmpo_step(groups, 2).max_logprob_gap > 1e-3  # The same groups, at lag 1.
