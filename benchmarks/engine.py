"""The engine alone, on random tokens in the shapes of real workloads.

python benchmarks/engine.py standard --int8 --baseline 32
"""

import argparse
import random
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from baseline import generate_replies, measure_matmul_limit

from latenthive.actors.engine.engine import Engine
from latenthive.actors.engine.settings import EngineSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import choose_device, load_backbone, load_config
from latenthive.protocols.generation import Prompt, Sampling
from latenthive.protocols.latents import ComposerInput, Latents

SYSTEM_TOKENS, CAPTION_TOKENS, LATENT_COUNT, HEADER_TOKENS = 130, 6, 8, 5


@dataclass(frozen=True)
class Workload:
    tasks: int
    samples: int
    turns: int
    task_tokens: int
    reply_tokens: tuple[int, int]
    temperature: float = 1.0


WORKLOADS = {
    "standard": Workload(tasks=16, samples=8, turns=2, task_tokens=16, reply_tokens=(32, 32)),
    "greedy": Workload(tasks=64, samples=1, turns=2, task_tokens=16, reply_tokens=(32, 32), temperature=0.0),
    "long": Workload(tasks=4, samples=8, turns=1, task_tokens=851, reply_tokens=(20, 256)),
    "single": Workload(tasks=1, samples=1, turns=2, task_tokens=16, reply_tokens=(32, 32)),
}

ReplyGenerator = Callable[[list[Prompt], list[int]], list[tuple[int, ...]]]


def time_workload(
    workload: Workload, model: ModelSettings, generate_batch: ReplyGenerator, seed: int
) -> tuple[float, float]:
    """Wall and CPU seconds. Each turn has its own system prompt, and reads the sample's previous reply."""
    config, rng = load_config(model.name), random.Random(seed)

    def draw_token_ids(length: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(100, config.vocab_size), k=length))

    def draw_latents() -> Latents:
        vectors = 0.1 * np.random.default_rng(rng.getrandbits(32)).standard_normal((LATENT_COUNT, config.hidden_size))
        return Latents(vectors.astype("<f4").tobytes(), LATENT_COUNT, "user", ComposerInput((), ()))

    tasks = [draw_token_ids(workload.task_tokens) for _ in range(workload.tasks)]
    replies: list[tuple[int, ...]] = [()] * (workload.tasks * workload.samples)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    for _ in range(workload.turns):
        system = draw_token_ids(SYSTEM_TOKENS)
        caption = draw_token_ids(CAPTION_TOKENS)
        header = draw_token_ids(HEADER_TOKENS)
        task_latents = [draw_latents() for _ in tasks]
        prompts = []
        for row, reply in enumerate(replies):
            prefix_ids = system + tasks[row // workload.samples] + reply + caption
            prompts.append(Prompt(prefix_ids + header, task_latents[row // workload.samples], len(prefix_ids)))
        replies = generate_batch(prompts, [rng.randint(*workload.reply_tokens) for _ in prompts])
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def make_engine_generator(engine: Engine, temperature: float) -> ReplyGenerator:
    def generate_batch(prompts: list[Prompt], lengths: list[int]) -> list[tuple[int, ...]]:
        for row, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            engine.add(row, prompt, Sampling(length, temperature, seed=row, ignore_stop_tokens=True))
        completions = {}
        while engine.busy:
            completions.update(engine.step())
        return [completions[row].reply_ids for row in range(len(prompts))]

    return generate_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--model", default=ModelSettings().name)
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--baseline", type=int, metavar="BATCH", help="also time transformers, at this batch size")
    options = parser.parse_args()
    model = ModelSettings(name=options.model)
    engine = Engine(model, EngineSettings(int8=options.int8))
    limit = measure_matmul_limit(options.int8, choose_device(model).type)
    print(f"{torch.get_num_threads()} threads, matrix-product limit {limit / 1e9:.0f} GFLOP/s")
    for seed, name in enumerate(options.workloads):
        workload, stats_before = WORKLOADS[name], engine.stats()
        wall_seconds, cpu_seconds = time_workload(
            workload, model, make_engine_generator(engine, workload.temperature), seed
        )
        stats_after = engine.stats()
        print(
            f"{name}: {wall_seconds:.2f} s ({cpu_seconds:.2f} s of CPU), "
            f"{stats_after.prefilled_tokens - stats_before.prefilled_tokens} tokens "
            f"prefilled, {stats_after.decoded_tokens - stats_before.decoded_tokens} decoded, "
            f"{(stats_after.flops - stats_before.flops) / wall_seconds / limit:.0%} of the limit, "
            f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
        )
        if options.baseline:
            generate_baseline = partial(
                generate_replies, load_backbone(model), batch_size=options.baseline, temperature=workload.temperature
            )
            baseline_wall_seconds, baseline_cpu_seconds = time_workload(workload, model, generate_baseline, seed)
            print(
                f"  transformers: {baseline_wall_seconds:.2f} s ({baseline_cpu_seconds:.2f} s of CPU), "
                f"{baseline_wall_seconds / wall_seconds:.1f} times as long"
            )


if __name__ == "__main__":
    main()
