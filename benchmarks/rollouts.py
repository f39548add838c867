"""Rollout throughput of the `latenthive` command against the plain baseline, interleaved in one run.

The standard workload: the AutoGen team on PopQA questions, system prompts of 130 tokens, K = 1, groups of 8 at
temperature 1, exactly 32 new tokens a turn, 16 tasks. Every repeat restarts the command on unseen tasks, so its
caches are cold. Startup time is excluded on both sides. LATENTHIVE_DATA names the directory that contains
popqa/popqa_full_qa.jsonl.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from baseline import measure_matmul_limit
from plain_rollouts import PlainRollouts

from latenthive.actors.tasks.base import Task
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.questions import Question
from latenthive.actors.teams.roles import ASSISTANT, USER_PROXY
from latenthive.cluster.config import Config
from latenthive.memory_hierarchy.models.backbone import load_tokenizer

COMMAND = Path(sys.executable).with_name("latenthive")
BANK_SIZE, SYSTEM_TOKENS, LONG_PROMPT_TOKENS = 1000, 130, 950
MODEL_ACTORS = ("ray::EngineActor", "ray::ComposerActor")


@dataclass(frozen=True)
class Workload:
    task_count: int
    batch_sizes: tuple[int, ...]
    """The baseline tries each size once, and is then timed on one full batch of the fastest size."""
    overrides: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=lambda: {"fp32": {}})
    command: str = "collect"
    long_prompts: bool = False


WORKLOADS = {
    "standard": Workload(
        16,
        (16, 32, 64),
        variants={
            "fp32": {},
            "paper": {"composer.readout": "projection", "composer.layers": 256},
            "int8": {"engine.int8": True},
        },
    ),
    "greedy": Workload(128, (16, 32, 64), {"lmpo.group_size": 1}, command="eval"),
    "long": Workload(
        8,
        (8, 16),
        {"team.name": "solo", "sampling.max_new_tokens": 256, "sampling.ignore_stop_tokens": False},
        long_prompts=True,
    ),
    "alone": Workload(4, (1,), {"lmpo.group_size": 1, "engine.max_batch": 1}),
}


@dataclass(frozen=True)
class Measurement:
    rate: float
    megabytes: list[float]
    """Proportional set size of all the command's processes, at each tenth of the work."""
    overhead: float
    """CPU seconds of every process but the engine and the composer, per second of collection."""
    flops_per_second: float
    reply_lengths: list[int]


def list_process_tree(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def measure_overhead_seconds(pid: int) -> float:
    total = 0.0
    for process in list_process_tree(pid):
        with contextlib.suppress(psutil.Error):
            total += 0 if " ".join(process.cmdline()).startswith(MODEL_ACTORS) else sum(process.cpu_times()[:2])
    return total


def measure_pss_megabytes(pid: int) -> float:
    total = 0
    for process in list_process_tree(pid):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def write_tasks(path: Path, tasks: Sequence[Task]) -> Path:
    path.write_text("".join(json.dumps({"question": task.question, "answer": task.gold}) + "\n" for task in tasks))
    return path


def measure_command(
    run_directory: Path, config: Config, command: str, tasks: Sequence[Task], sample_memory: bool
) -> Measurement:
    (run_directory / "config.toml").write_text(config.to_toml())
    tasks_path = write_tasks(run_directory.parent / "tasks.jsonl", tasks)
    rollouts = run_directory.parent / "rollouts.jsonl"
    options = ["--tasks", tasks_path, "--rollouts", rollouts] if command == "collect" else ["--test", tasks_path]
    arguments = [COMMAND, command, run_directory, *options, "--json"]
    memory_samples, cpu_samples, stderr_lines = [], [], []
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        for line in child.stderr or ():
            stderr_lines.append(line)
            if line.startswith(("Collecting: ", "Evaluating: ")):
                cpu_samples.append(measure_overhead_seconds(child.pid))
                # Reading PSS takes CPU time from the command, so a timed run samples only its first and last results.
                if sample_memory or len(cpu_samples) == 2 or f": {len(tasks)}/" in line:
                    memory_samples.append(measure_pss_megabytes(child.pid))
        output = child.communicate()[0]
    if child.returncode:
        sys.exit("".join(stderr_lines))
    result, lengths = json.loads(output), []
    if command == "collect":
        lengths = [len(json.loads(line)["turns"][0]["reply_ids"]) for line in rollouts.read_text().splitlines()]
    seconds = result["seconds"]
    rate, flops = (result.get("rollouts") or result["tasks"]) / seconds, result.get("engine_flops", 0) / seconds
    return Measurement(rate, memory_samples, (max(cpu_samples) - cpu_samples[0]) / seconds, flops, lengths)


def make_standard_config(model: str) -> Config:
    tokenizer, prompts = load_tokenizer(model), {}
    for role in (ASSISTANT, USER_PROXY):
        ids = tokenizer.encode(f"{role.instructions} " * SYSTEM_TOKENS, add_special_tokens=False)
        prompts[role.name] = tokenizer.decode(ids[:SYSTEM_TOKENS])
    sampling = {"sampling.max_new_tokens": 32, "sampling.ignore_stop_tokens": True}
    return Config().override({"model.name": model, "memory.k": 1, "team.instructions": prompts, **sampling})


def generate_long_tasks(questions: Iterator[Task], model: str) -> Iterator[Task]:
    """Yields tasks that share no prefix and prompt for long replies."""
    tokenizer = load_tokenizer(model)
    while True:
        notes = " ".join(f"{task.question} {task.gold}." for task in itertools.islice(questions, 100))
        notes = tokenizer.decode(
            tokenizer.encode(notes, add_special_tokens=False)[: LONG_PROMPT_TOKENS - SYSTEM_TOKENS + 20]
        )
        yield Question(f"{notes}\n\nWrite a short essay about these notes.", ("none",))


def compare_workload(
    name: str,
    run_directory: Path,
    base_config: Config,
    baseline: PlainRollouts,
    unseen_tasks: Iterator[Task],
    options: Any,
) -> None:
    workload = WORKLOADS[name]
    # Every side gets 8 latents a turn, as the plain baseline does.
    config = base_config.override({"composer.readout": "grounded"} | workload.overrides)
    variants = {key: value for key, value in workload.variants.items() if key in (options.variants or [key])}
    unseen_tasks = generate_long_tasks(unseen_tasks, config.model.name) if workload.long_prompts else unseen_tasks
    temperature, group_size = 0.0 if workload.command == "eval" else 1.0, config.lmpo.group_size
    measurements = {variant: [] for variant in variants}
    baseline_rates = []
    batch_sizes = options.batch_size or workload.batch_sizes
    for _ in range(options.repeats):
        tasks = list(itertools.islice(unseen_tasks, workload.task_count))
        for variant, overrides in variants.items():
            measurements[variant].append(
                measure_command(run_directory, config.override(overrides), workload.command, tasks, False)
            )
        lengths = measurements[next(iter(measurements))][-1].reply_lengths or itertools.repeat(
            config.sampling.max_new_tokens
        )
        rollout_specs = list(zip((task for task in tasks for _ in range(group_size)), lengths, strict=False))
        rates = {
            batch_size: baseline.measure_rate(config, rollout_specs[: max(batch_size, 2)], batch_size, temperature)
            for batch_size in batch_sizes
        }
        batch_sizes = [max(rates, key=rates.__getitem__)]
        baseline_rates.append(max(rates.values()))
        baseline_summary = ", ".join(f"{rate:.3f} at batch {batch_size}" for batch_size, rate in rates.items())
        variant_summary = ", ".join(f"{variant} {results[-1].rate:.2f}" for variant, results in measurements.items())
        reply_lengths = sorted(length for _, length in rollout_specs)
        length_summary = f"{reply_lengths[0]} to {reply_lengths[-1]}, median {statistics.median(reply_lengths):.0f}"
        print(
            f"  {name}: rollouts/s: {variant_summary}; baseline {baseline_summary}; reply tokens {length_summary}",
            flush=True,
        )

    device = "cuda" if torch.cuda.is_available() else "cpu"
    for variant, results in measurements.items():
        ratios = [result.rate / rate for result, rate in zip(results, baseline_rates, strict=True)]
        utilization = statistics.median(r.flops_per_second for r in results) / measure_matmul_limit(
            variant == "int8", device
        )
        print(
            f"{name}, {variant}: {statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f}); "
            f"{max(max(result.megabytes) for result in results):.0f} MB; "
            f"plumbing {statistics.median(result.overhead for result in results):.0%}"
            + f"; {utilization:.0%} of the matrix-product limit"
            * (utilization > 0),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default, standard")
    parser.add_argument("--variants", nargs="+", help="of the standard workload: fp32, paper, int8")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch-size", type=int, nargs="+", help="the baseline's batch sizes, overriding the defaults")
    parser.add_argument("--soak", action="store_true", help="print memory over ten times the standard workload instead")
    parser.add_argument("--model", default=Config().model.name)
    options = parser.parse_args()
    if "LATENTHIVE_DATA" not in os.environ:
        parser.error("set LATENTHIVE_DATA to the directory that contains popqa/")

    questions = {task.id: task for task in load_tasks(f"{os.environ['LATENTHIVE_DATA']}/popqa/popqa_full_qa.jsonl")}
    unseen_tasks = iter(random.Random(0).sample(list(questions.values()), len(questions)))
    bank, config = list(itertools.islice(unseen_tasks, BANK_SIZE)), make_standard_config(options.model)
    with tempfile.TemporaryDirectory() as temp_directory:
        run_directory, tasks_path = Path(temp_directory) / "run", write_tasks(Path(temp_directory) / "bank.jsonl", bank)
        subprocess.run([COMMAND, "bank", "add", run_directory, tasks_path], check=True, capture_output=True)
        if options.soak:
            soak_result = measure_command(
                run_directory, config, "collect", list(itertools.islice(unseen_tasks, 160)), True
            )
            print(
                f"{soak_result.rate:.2f} rollouts/s; MB at each tenth:", *(f"{mb:.0f}" for mb in soak_result.megabytes)
            )
            return
        baseline = PlainRollouts(config, bank)
        baseline.measure_rate(config, [(bank[0], 2)], 1, 1.0)  # Only the baseline is warmed up.
        print(
            f"{torch.get_num_threads()} threads; fp32 matrix products reach {measure_matmul_limit() / 1e9:.0f} GFLOP/s"
        )
        for name in options.workloads or ["standard"]:
            compare_workload(name, run_directory, config, baseline, unseen_tasks, options)


if __name__ == "__main__":
    main()
