"""Runs requests through the engine, and computes their expected log-probabilities with transformers."""

import random
from dataclasses import replace

import numpy as np
import torch
from tiny_models import HIDDEN_SIZE

from latenthive.actors.engine.engine import Engine
from latenthive.actors.engine.settings import EngineSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.protocols.generation import Prompt, Sampling
from latenthive.protocols.latents import ComposerInput, Draft, Latents

SCALED_ROPE = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE = SCALED_ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", {}),
    "qwen2-published-in-bfloat16": ("qwen2", {"dtype": "bfloat16"}),
    "qwen3": ("qwen3", {}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": SCALED_ROPE | {"rope_type": "yarn"}, "max_position_embeddings": 1024}),
}


def start_engine(name, dtype="float32", device="cpu", **settings):
    return Engine(ModelSettings(name=name, device=device, dtype=dtype), EngineSettings(**settings))


def make_random_ids(count, seed):
    return tuple(random.Random(seed).choices(range(3, 259), k=count))


def make_random_latents(seed, count=4, placement="user", width=HIDDEN_SIZE):
    vectors = 0.1 * np.random.default_rng(seed).standard_normal((count, width))
    return Latents(vectors.astype("<f4").tobytes(), count, placement, ComposerInput((), ()))


def attach_draft(prompt, token_ids, is_hint=False):
    composer_input = ComposerInput((), (), draft=Draft(token_ids=tuple(token_ids), is_hint=is_hint))
    return replace(prompt, latents=replace(prompt.latents, composer_input=composer_input))


def make_mixed_prompts():
    system, task = make_random_ids(40, 0), make_random_ids(20, 1)
    group_prompt = Prompt(system + task, make_random_latents(0), 55)
    return [
        *[group_prompt] * 3,
        *[Prompt(system + task + make_random_ids(9 + i, 10 + i), make_random_latents(1), 66) for i in range(3)],
        Prompt(system + task, make_random_latents(2), 60),
        Prompt(system, make_random_latents(3), 0),
        Prompt(system[:25]),
        Prompt(system + make_random_ids(600, 2), make_random_latents(4), 300),
        Prompt((7,)),
        Prompt((), make_random_latents(5), 0),
    ]


def make_fixed_length_sampling(token_count, **options):
    return Sampling(token_count, ignore_stop_tokens=True, **options)


def run_requests(engine, requests, arrivals_per_step=None):
    """The completions of (prompt, sampling) pairs, which arrive all at once or a fixed number per step."""
    pending_requests, completions = list(enumerate(requests)), {}
    while pending_requests or engine.busy:
        arrival_count = arrivals_per_step or len(pending_requests)
        for request_id, request in pending_requests[:arrival_count]:
            engine.add(request_id, *request)
        del pending_requests[:arrival_count]
        completions.update(engine.step())
    return [completions[request_id] for request_id in range(len(requests))]


@torch.no_grad()
def compute_reference_logprobs(model, completion, temperature=1.0):
    """[reply length, vocabulary], from one plain pass over the prompt and the reply."""
    prompt = completion.prompt
    inputs = model.get_input_embeddings()(torch.tensor(prompt.token_ids + completion.reply_ids[:-1], dtype=torch.long))
    if prompt.latents:
        latents = torch.frombuffer(bytearray(prompt.latents.data), dtype=torch.float32).view(prompt.latents.count, -1)
        inputs = torch.cat((inputs[: prompt.latents_at], latents, inputs[prompt.latents_at :]))
    logits = model(inputs_embeds=inputs[None], logits_to_keep=len(completion.reply_ids)).logits[0]
    return (logits / temperature).log_softmax(1)


def compute_logprob_gap(model, completion, temperature=1.0):
    expected = compute_reference_logprobs(model, completion, temperature)
    expected_logprobs = expected[range(len(expected)), list(completion.reply_ids)]
    return float((expected_logprobs - torch.tensor(completion.logprobs)).abs().max())
