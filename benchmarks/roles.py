"""What roles cost and what they gain.

`cost`: five roles on one query, as a multiple of one role, with the `grounded` read-out.
`gain`: accuracy with and without the role, on a generated task where each role needs its own line of one past run.
"""

import argparse
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from latenthive.actors.engine.engine import Engine
from latenthive.actors.engine.settings import EngineSettings
from latenthive.actors.lmpo.settings import LmpoSettings, WarmStartSettings
from latenthive.actors.lmpo.trainer import Trainer
from latenthive.actors.tasks.builtin_wordings import ADJECTIVES, NOUNS
from latenthive.actors.tasks.matching import is_correct
from latenthive.memory_hierarchy.composer.composer import Composer
from latenthive.memory_hierarchy.composer.settings import ComposerSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.protocols.generation import Message, Sampling
from latenthive.protocols.latents import ComposerRequest, Source
from latenthive.protocols.rollouts import Example

DRAFTER_STEPS = 100
SHARED_TOKENS, ROLE_TOKENS = 256, 32
ROLE_PROFILES = {
    "Ship": "books the ship",
    "Port": "picks the port",
    "Cargo": "loads the cargo",
    "Crew": "hires the crew",
}
CODE_NAMES = [f"{adjective} {noun}" for adjective in ADJECTIVES for noun in NOUNS]


@dataclass(frozen=True, slots=True)
class RoleCost:
    """Per repeat, the time of five roles over that of one."""

    batched_ratios: list[float]
    sequential_ratios: list[float]
    max_difference: float
    """Between a latent composed in a batch with the other roles and the same latent composed alone."""


def measure_role_cost(model: ModelSettings, repeats: int = 15) -> RoleCost:
    composer, reference = (Composer(model, ComposerSettings(readout="grounded"), 0) for _ in range(2))
    with torch.no_grad():  # Untrained, the latents would not depend on the encoder, and any two would be equal.
        for weight in composer.trained.values():
            weight += 0.01 * torch.randn_like(weight)
    reference.load(composer.export())
    rng = random.Random(0)

    def make_uncached_requests() -> list[ComposerRequest]:
        """Five requests with unseen sources, grown a word at a time to the stated lengths."""
        source_task, requests = "", []

        def make_request(profile: str) -> ComposerRequest:
            return ComposerRequest("Which name?", profile, (Source(source_task, CODE_NAMES[0], 0.8),))

        while composer.tokenize(make_request("")).role_at < SHARED_TOKENS:
            source_task += f" {rng.choice(NOUNS)}"
        for profile in rng.sample(list(ADJECTIVES), 5):
            while (
                len((composer_input := composer.tokenize(make_request(f"{profile} a"))).token_ids)
                - composer_input.role_at
                <= ROLE_TOKENS
            ):
                profile += " a"
            requests.append(make_request(profile))
        return requests

    def time_calls(calls: Sequence[Sequence[ComposerRequest]]) -> float:
        start_time = time.perf_counter()
        for requests in calls:
            composer.compose(requests)
        return time.perf_counter() - start_time

    batched_ratios, sequential_ratios = [], []
    for _ in range(1 + repeats):
        single_role_seconds = time_calls([make_uncached_requests()[:1]])
        batched_ratios.append(time_calls([make_uncached_requests()]) / single_role_seconds)
        sequential_ratios.append(time_calls([[request] for request in make_uncached_requests()]) / single_role_seconds)
    requests = make_uncached_requests()
    batched_latents = np.array([np.frombuffer(latents.data, "<f4") for latents in composer.compose(requests)])
    unbatched_latents = np.array(
        [reference([reference.tokenize(request)])[0].detach().cpu().numpy().ravel() for request in requests]
    )
    return RoleCost(batched_ratios[1:], sequential_ratios[1:], float(np.abs(batched_latents - unbatched_latents).max()))


def make_examples(rng: random.Random, names: Sequence[str]) -> list[Example]:
    """One past run, its lines in random order, and a turn for each role. Every agent's prompt names its own line."""
    task = f"Repeat the plan of voyage {rng.randrange(100)}."
    names_by_line = dict(
        zip(rng.sample(list(ROLE_PROFILES), len(ROLE_PROFILES)), rng.sample(names, len(ROLE_PROFILES)), strict=True)
    )
    source = Source(task, "\n".join(f"{line}: {name}" for line, name in names_by_line.items()), 1.0)
    return [
        Example(
            (Message("system", f"Reply with the name of the {line} alone."), Message("user", task)),
            ComposerRequest(task, profile, (source,)),
            names_by_line[line],
        )
        for line, profile in ROLE_PROFILES.items()
    ]


def measure_role_accuracy(model: ModelSettings, role: bool, steps: int, seed: int, run_count: int = 50) -> float:
    """Warm-starts a composer, and scores the engine's greedy replies on code names that training never used."""
    rng = random.Random(seed)
    names = rng.sample(CODE_NAMES, len(CODE_NAMES))
    test_names, train_names = names[: len(names) // 4], names[len(names) // 4 :]
    trainer = Trainer(model, ComposerSettings(role=role), WarmStartSettings(steps=steps), LmpoSettings(), seed)
    for step in range(DRAFTER_STEPS):
        examples = [example for _ in range(8) for example in make_examples(rng, train_names)]
        trainer.run_drafter_step(examples, step, DRAFTER_STEPS)
    for step in range(steps):
        trainer.run_warm_start_step(make_examples(rng, train_names), step)
    engine, correct_count = Engine(model, EngineSettings()), 0
    test_examples = [example for _ in range(run_count) for example in make_examples(rng, test_names)]
    for index, latents in enumerate(trainer.composer.compose([example.request for example in test_examples])):
        engine.add(index, engine.chat.prompt(test_examples[index].messages, latents), Sampling(12))
    while engine.busy:
        correct_count += sum(
            is_correct(completion.text, [test_examples[index].reply]) for index, completion in engine.step()
        )
    return correct_count / len(test_examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", nargs="?", choices=["cost", "gain"], default="cost")
    parser.add_argument("--model", default=ModelSettings().name)
    parser.add_argument("--steps", type=int, default=10, help="of the warm start through the model, for `gain`")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = ModelSettings(name=options.model)
    if options.figure == "gain":
        for role in (True, False):
            print(
                f"composer.role={role}: {measure_role_accuracy(model, role, options.steps, options.seed):.1%}",
                flush=True,
            )
        return
    cost = measure_role_cost(model)
    for name, ratios in [("together", cost.batched_ratios), ("one after another", cost.sequential_ratios)]:
        print(f"five roles {name}: {statistics.median(ratios):.2f}x one role ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"largest difference from composing alone: {cost.max_difference:.1e}")


if __name__ == "__main__":
    main()
