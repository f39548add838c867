"""A tiny trainer and its input groups, in a separate module so that spawned processes can import them."""

import random
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from naive_lmpo import compute_naive_logprobs

from latenthive.actors.engine.chat import ChatFormat
from latenthive.actors.lmpo.settings import LmpoSettings, WarmStartSettings
from latenthive.actors.lmpo.trainer import Trainer
from latenthive.memory_hierarchy.composer.settings import ComposerSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.protocols.generation import Completion, Message
from latenthive.protocols.latents import ComposerRequest, Source
from latenthive.protocols.rollouts import Example, Group, Sample

ROLES = ("solver", "checker")


def make_composer_request(task, role):
    return ComposerRequest(task, role, (Source("one", "red. Or blue", 0.7), Source(task, "green", 0.72)))


def make_messages(task, role, previous_reply=""):
    return (Message("system", f"Be a {role}."), Message("user", task + previous_reply))


EXAMPLES = [
    Example(make_messages(task, role), make_composer_request(task, role), reply)
    for task, role, reply in [("a", "solver", "green"), ("a", "checker", "green"), ("b", "solver", "no")]
]


def make_trainer(
    model_name, composer=None, seed=0, perturb=True, before_batch=lambda: None, rehearsals=2, model=None, **lmpo
):
    """Disables gradient clipping and perturbs zero-initialized weights, so that every weight has a gradient."""
    trainer = Trainer(
        ModelSettings(name=model_name, **model or {"device": "cpu"}),
        ComposerSettings(**{"readout": "grounded"} | (composer or {})),
        WarmStartSettings(max_grad_norm=1e6, warmup=0, lr=1e-3, rehearsals=rehearsals),
        LmpoSettings(max_grad_norm=1e6, warmup=0, **lmpo),
        seed,
        before_batch,
    )
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in trainer.composer.trained.values() if perturb else ():
            weight += 0.02 * torch.randn(weight.shape, generator=generator).to(weight.device)
    return trainer


@torch.no_grad()
def make_groups(trainer, drift=0.0):
    """Two-turn runs with repeated replies and stop tokens anywhere. Log-probabilities are off by up to `drift`."""
    rng, chat = random.Random(0), ChatFormat(trainer.composer.tokenizer)
    groups = []
    for task, temperature in [("first", 1.0), ("second", 0.6)]:
        samples = []
        for reward in (1.0, 0.0, 0.25, 0.0):
            turns, previous_reply = [], ""
            for role in ROLES:
                (latents,) = trainer.composer.compose([make_composer_request(task, role)])
                prompt = chat.prompt(make_messages(task, role, previous_reply), latents)
                ids = tuple(rng.choices([0, chat.end_id, 70], k=rng.randint(1, 5)))
                vectors = torch.tensor(np.frombuffer(latents.data, "<f4")).view(latents.count, -1)
                vectors = vectors.to(trainer.backbone.device)
                exact_logprobs = compute_naive_logprobs(trainer.backbone, vectors, prompt, ids, temperature).tolist()
                logprobs = tuple(logprob + drift * rng.uniform(-1, 1) for logprob in exact_logprobs)
                previous_reply = chat.decode(ids)
                turns.append(Completion(prompt, previous_reply, ids, logprobs, "length"))
            samples.append(Sample(reward, tuple(turns)))
        groups.append(Group(task, 0, temperature, tuple(samples)))
    return groups


def run_learner(model_name, output_directory, rank, world_size, model=None):
    """Runs three steps as `rank` of `world_size`. The last step has work for only one rank."""
    if world_size > 1:
        store = dist.FileStore(str(output_directory / "store"), world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=100))
    passes = []
    trainer = make_trainer(model_name, before_batch=lambda: passes.append(1), model=model, micro_batch_tokens=30)
    groups, weights = make_groups(trainer, drift=0.3), list(trainer.composer.trained.values())
    initial_weights = torch.nn.utils.parameters_to_vector(weights).detach()
    gradients, metrics = [], []
    for run_step, batch in [
        (trainer.run_lmpo_step, groups),
        (trainer.run_warm_start_step, EXAMPLES),
        (trainer.run_warm_start_step, EXAMPLES[:1]),
    ]:
        step_metrics = run_step(batch, 0)
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))
        metrics.append(
            [
                step_metrics.loss,
                step_metrics.tokens,
                step_metrics.clipped_share,
                step_metrics.effective_sample_size,
                step_metrics.max_logprob_gap,
            ]
        )
    final_weights = torch.nn.utils.parameters_to_vector(weights).detach()
    result = {
        "weights": final_weights,
        "update_norm": (final_weights - initial_weights).norm(),
        "gradients": gradients,
        "metrics": torch.tensor(metrics),
        "passes": len(passes),
    }
    torch.save(result, output_directory / f"{rank}-of-{world_size}")
    if world_size > 1:
        dist.destroy_process_group()
    return result
