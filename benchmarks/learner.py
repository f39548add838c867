"""One LMPO step in which every group has mixed rewards, against one composer pass and one full pass per turn.

Every side computes the same gradient and makes the same update, on groups that it has not seen: two roles with
system prompts of 130 tokens, one source, groups of 8, and 32 tokens a turn sampled by the engine at temperature 1.
"""

import argparse
import itertools
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from latenthive.actors.engine.engine import Engine
from latenthive.actors.engine.settings import EngineSettings
from latenthive.actors.lmpo.optimiser import BETAS
from latenthive.actors.lmpo.settings import LmpoSettings, WarmStartSettings
from latenthive.actors.lmpo.trainer import Trainer
from latenthive.actors.tasks.builtin import builtin_tasks
from latenthive.actors.teams.roles import ASSISTANT, USER_PROXY
from latenthive.actors.turn_executor import CAPTION
from latenthive.memory_hierarchy.composer.composer import Composer
from latenthive.memory_hierarchy.composer.settings import ComposerSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone
from latenthive.memory_hierarchy.models.linear import optimize_linear_layers
from latenthive.protocols.generation import Completion, Message, Sampling
from latenthive.protocols.latents import ComposerRequest, Source
from latenthive.protocols.rollouts import Group, Sample

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from naive_lmpo import run_naive_backward

GROUP_SIZE, SYSTEM_TOKENS, REPLY_TOKENS = 8, 130, 32
LMPO = LmpoSettings(warmup=0, schedule="constant")


def sample_group(engine: Engine, composer: Composer, question: str, source: Source, seed: int) -> Group:
    runs: list[list[Completion]] = [[] for _ in range(GROUP_SIZE)]
    for role in (ASSISTANT, USER_PROXY):
        ids = itertools.cycle(engine.chat.encode_reply(f" {role.instructions}")[:-1])
        system = Message("system", engine.chat.decode(list(itertools.islice(ids, SYSTEM_TOKENS))))
        (latents,) = composer.compose([ComposerRequest(question, role.profile, (source,))])
        for index, run in enumerate(runs):
            user = Message("user", "\n\n".join([question, *(f"assistant: {turn.text}" for turn in run)]) + CAPTION)
            sampling = Sampling(REPLY_TOKENS, 1.0, seed * GROUP_SIZE + index, ignore_stop_tokens=True)
            engine.add(index, engine.chat.prompt([system, user], latents), sampling)
        while engine.busy:
            for index, completion in engine.step():
                runs[index].append(completion)
    return Group(question, 0, 1.0, tuple(Sample(float(index % 2), tuple(run)) for index, run in enumerate(runs)))


def make_naive_step(
    model: ModelSettings, settings: ComposerSettings, use_fast_kernels: bool
) -> Callable[[Sequence[Group]], float]:
    """Builds a step function that returns the gradient norm. `use_fast_kernels` applies the trainer's kernels."""
    backbone = optimize_linear_layers(load_backbone(model)) if use_fast_kernels else load_backbone(model)
    composer = Composer(model, settings, 0, backbone)
    optimiser = torch.optim.AdamW(composer.trained.values(), LMPO.lr, BETAS, weight_decay=0.0)

    def run_step(groups: Sequence[Group]) -> float:
        optimiser.zero_grad()
        run_naive_backward(backbone, composer, groups, LMPO.clip)
        norm = torch.nn.utils.clip_grad_norm_(composer.trained.values(), LMPO.max_grad_norm)
        optimiser.step()
        return float(norm)

    return run_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ModelSettings().name)
    parser.add_argument("--paper", action="store_true", help="the paper's composer on every side")
    parser.add_argument("--groups", type=int, default=2, help="per step")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    model = ModelSettings(name=options.model)
    settings = (
        ComposerSettings(readout="projection", layers=256) if options.paper else ComposerSettings(readout="grounded")
    )

    engine, trainer = Engine(model, EngineSettings()), Trainer(model, settings, WarmStartSettings(), LMPO, 0)
    implementations = {
        "plain": make_naive_step(model, settings, use_fast_kernels=False),
        "plain, same kernels": make_naive_step(model, settings, use_fast_kernels=True),
        "learner": lambda groups: trainer.run_lmpo_step(groups, 0).gradient_norm,
    }
    tasks = iter(random.Random(0).sample(builtin_tasks("train"), 2 * (1 + options.groups * options.repeats)))

    def sample_next_group(seed: int) -> Group:
        task, source_task = next(tasks), next(tasks)
        return sample_group(
            engine, trainer.composer, task.question, Source(source_task.question, source_task.gold or "", 0.7), seed
        )

    warmup_group = sample_next_group(0)
    for run_step in implementations.values():
        run_step([Group(warmup_group.task_id, 0, 1.0, warmup_group.samples[:2])])
    seconds: dict[str, list[float]] = {name: [] for name in implementations}
    for repeat in range(options.repeats):
        groups = [sample_next_group(1 + repeat * options.groups + index) for index in range(options.groups)]
        for name, run_step in implementations.items():
            start_time = time.perf_counter()
            norm = run_step(groups)
            seconds[name].append(time.perf_counter() - start_time)
            print(f"{name:20} {seconds[name][-1]:7.2f} s   gradient norm {norm:.4f}", flush=True)

    trainer_seconds = seconds.pop("learner")
    for name, baseline_seconds in seconds.items():
        ratios = [slow / fast for slow, fast in zip(baseline_seconds, trainer_seconds, strict=True)]
        print(f"against {name}: {statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})")
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(
        f"{torch.get_num_threads()} threads on {trainer.backbone.device}; peak memory of all sides {peak_megabytes} MB"
    )


if __name__ == "__main__":
    main()
