"""Collects the warm start's examples, in the agent actors."""

import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from ...actors.episode_runner import EpisodeRunner, RolloutSpec
from ...actors.episodes import run_episode
from ...actors.runtime.concurrency import map_ordered
from ...actors.tasks.base import Task
from ...actors.tasks.selection import sample_tasks
from ...actors.turn_executor import append_caption
from ...memory_hierarchy.designs.base import MemoryRequest
from ...protocols.episode_records import Spoken, TurnRequest
from ...protocols.generation import Completion, Prompt
from ...protocols.rollouts import Example
from ...protocols.versions import CausalToken
from ..run_context import RunContext
from ..storage.metrics_log import Status
from ..task_skipping import TaskSkipper

type TaskExamples = list[tuple[Task, list[Example]]]
type _BuildExamples = Callable[[EpisodeRunner, Task], Awaitable[list[Example]]]


async def collect_episode_examples(context: RunContext, tasks: Sequence[Task], min_example_count: int) -> TaskExamples:
    """Returns the examples of each successful episode, until their total reaches `min_example_count`."""
    config = context.config
    use_gold = config.memory.fill == "gold" and any(task.gold is not None for task in tasks)
    sampled_tasks = sample_tasks(tasks, None if use_gold else config.run.team_runs, config.seed)
    task_examples, example_count = [], 0
    async with aclosing(_map_tasks(context, build_episode_examples, sampled_tasks, 64)) as results:
        async for task, examples in results:
            if examples and not config.composer.is_drafting:
                examples = [replace(example, messages=append_caption(example.messages)) for example in examples]
            task_examples += [(task, examples)] if examples else []
            example_count += len(examples or ())
            if example_count >= min_example_count:
                break
    return task_examples


async def collect_gold_examples(context: RunContext, tasks: Sequence[Task]) -> TaskExamples:
    """Returns examples without messages, for tasks that have gold answers. The model is not run."""
    task_examples = []
    async with aclosing(_map_tasks(context, build_gold_examples, tasks, 256)) as results:
        async for task, examples in results:
            task_examples.append((task, examples or []))
            context.on_status(Status("Retrieving examples", len(task_examples), len(tasks)))
    return [(task, examples) for task, examples in task_examples if examples]


def _map_tasks(
    context: RunContext, build_examples: _BuildExamples, tasks: Sequence[Task], concurrency: int
) -> AsyncGenerator[tuple[Task, list[Example] | None]]:
    specs, skipper = context.make_rollout_specs(context.versions.current, design="text"), TaskSkipper()

    async def run_job(job: tuple[Task, RolloutSpec]) -> tuple[Task, list[Example] | None]:
        task, spec = job
        return task, await skipper.run(task, context.population.run_job(build_examples, spec, task))

    return map_ordered(run_job, zip(tasks, itertools.cycle(specs)), concurrency)


async def build_episode_examples(runner: EpisodeRunner, task: Task) -> list[Example]:
    """Answering roles reply with the gold answer, if there is one; others use the model."""
    spec, episode_number = runner.spec, runner.take_episode_number()
    gold = task.gold if spec.memory.fill == "gold" else None
    examples_by_turn: dict[int, Example] = {}

    async def run_turn(request: TurnRequest) -> Spoken:
        memory_request = MemoryRequest(task.id, task.question, request.role)
        retrieval = await runner.retrieve(episode_number, memory_request)
        if gold is not None and request.role.answers:
            result = Spoken(Completion(Prompt(()), gold, (), (), "stop"), None, CausalToken(), 0, spec.sampling)
        else:
            result = await runner.run_turn(episode_number, memory_request, request.messages, spec.sampling)
        composer_request = retrieval.build_composer_request(task.question, request.role, spec.memory.k)
        examples_by_turn[id(result)] = Example(tuple(request.messages), composer_request, result.completion.text)
        return result

    episode = await run_episode(task, spec.team, run_turn)
    return [examples_by_turn[id(result)] for result in episode.turns] if episode.trajectory.success else []


async def build_gold_examples(runner: EpisodeRunner, task: Task) -> list[Example]:
    """One example for each answering role. These roles recall the same replies, so they share one retrieval."""
    roles = [role for role in runner.spec.team.roles if role.answers]
    if not roles or task.gold is None:
        return []
    retrieval = await runner.retrieve(runner.take_episode_number(), MemoryRequest(task.id, task.question, roles[0]))
    request = retrieval.build_composer_request(task.question, roles[0], runner.spec.memory.k)
    return [Example((), replace(request, profile=role.profile), task.gold) for role in roles]
