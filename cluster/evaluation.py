"""Scores a team on tasks with greedy decoding."""

import itertools
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from ..actors.episode_runner import EpisodeRunner, RolloutSpec
from ..actors.runtime.concurrency import gather_or_cancel, map_ordered
from ..actors.tasks.base import Outcome, Task
from ..actors.tasks.guarded import GuardedEnvironment
from ..memory_hierarchy.designs.base import MemoryRequest
from ..protocols.episode_records import Episode
from ..protocols.errors import ServiceError
from .deployment.population import Population
from .storage.metrics_log import Status, StatusCallback, ignore_status
from .task_skipping import TaskSkipper

ONLINE_BATCH_SIZE = 16
"""As in the paper, an online evaluation stores its runs after each batch of this many tasks."""


@dataclass(slots=True)
class Score:
    """Token counts are totals over the tasks."""

    tasks: int = 0
    correct: int = 0
    reward: float = 0.0
    ungradable: int = 0
    """Tasks that cannot be graded on this machine, or that are oversized. They count in no other total."""
    oversized: list[str] = field(default_factory=list)
    """The ids of the tasks that exceed a token limit."""
    truncated: int = 0
    """Tasks that were graded wrong after a reply had reached its length limit."""
    memory: str = ""
    """The name of the memory design that was used."""
    prompt_tokens: int = 0
    """Prompt positions, including latents."""
    reply_tokens: int = 0
    composer_tokens: int = 0
    design_tokens: int = 0
    seconds: float = 0.0

    @property
    def accuracy(self) -> float:
        return self.correct / self.tasks

    def add(self, episode: Episode) -> None:
        self.record_outcome(episode.trajectory.success, episode.trajectory.reward)
        self.truncated += episode.is_truncated
        for turn in episode.turns:
            prompt = turn.completion.prompt
            self.prompt_tokens += len(prompt.token_ids)
            self.reply_tokens += len(turn.completion.reply_ids)
            self.design_tokens += turn.design_tokens
            if prompt.latents:
                self.prompt_tokens += prompt.latents.count
                self.composer_tokens += len(prompt.latents.composer_input.token_ids)

    def record_outcome(self, success: bool, reward: float) -> None:
        self.tasks += 1
        self.correct += success
        self.reward += reward

    def merge(self, other: Score) -> None:
        for name in Score.__slots__:
            if isinstance(value := getattr(other, name), int | float):
                setattr(self, name, getattr(self, name) + value)

    def to_json(self) -> dict[str, object]:
        counts = {name: getattr(self, name) for name in Score.__slots__ if name != "reward"}
        interval = compute_wilson_interval(self.correct, self.tasks)
        return {"accuracy": self.accuracy, "interval": interval, "mean_reward": self.reward / self.tasks, **counts}


def compute_wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """95% bounds on a proportion."""
    z_squared = 1.96**2
    centre = (successes + z_squared / 2) / (trials + z_squared)
    half_width = math.sqrt(z_squared * (successes * (trials - successes) / trials + z_squared / 4)) / (
        trials + z_squared
    )
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


EvaluationJob = Callable[[EpisodeRunner, Task, bool], Awaitable[tuple[Score, Episode | None]]]
"""Scores one task in an agent actor. The third argument asks for the episode too."""


async def score_episode(runner: EpisodeRunner, task: Task, returns_episode: bool) -> tuple[Score, Episode | None]:
    score, episode = Score(), await runner.run_episode(task)
    score.add(episode)
    return score, episode if returns_episode else None


async def score_neighbour(runner: EpisodeRunner, task: Task, _: bool) -> tuple[Score, None]:
    """Grades the answer of the nearest successful trajectory, with no model."""
    request = MemoryRequest(task.id, task.question, runner.spec.team.roles[0])
    hits = (await runner.retrieve(runner.take_episode_number(), request)).hits
    answer = next((hit.entry.trajectory.answer for hit in hits if hit.entry.trajectory), "")
    score, outcome = Score(), await GuardedEnvironment(task).step(answer)
    score.record_outcome(outcome.success, outcome.reward)
    return score, None


async def store_episode(runner: EpisodeRunner, _: Task, episode: Episode) -> int:
    return await runner.store_episode(episode)


async def evaluate_tasks(
    population: Population,
    tasks: Sequence[Task],
    spec: RolloutSpec,
    job: EvaluationJob = score_episode,
    *,
    online: bool = False,
    label: str = "",
    on_status: StatusCallback = ignore_status,
    on_episode: Callable[[Episode], None] | None = None,
    on_outcome: Callable[[str, Outcome], None] = lambda *_: None,
    concurrency: int | None = None,
) -> Score:
    """With `online`, finished episodes are stored in the bank. `concurrency` defaults to `population.capacity`."""
    concurrency, skipper = concurrency or population.capacity, TaskSkipper(len(tasks))
    score, start_time = Score(memory=spec.memory.design, oversized=skipper.oversized_ids), time.perf_counter()

    async def run_task(task: Task) -> tuple[Task, tuple[Score, Episode | None] | None]:
        return task, await skipper.run(task, population.run_job(job, spec, task, online or on_episode is not None))

    on_status(Status(label, 0, len(tasks)))
    for batch in itertools.batched(tasks, ONLINE_BATCH_SIZE if online else max(1, len(tasks)), strict=False):
        unstored_episodes = []
        async with aclosing(map_ordered(run_task, batch, concurrency)) as results:
            async for task, result in results:
                task_score, episode = result or (Score(ungradable=1), None)
                score.merge(task_score)
                if result:
                    on_outcome(task.id, Outcome(reward=task_score.reward, success=bool(task_score.correct)))
                if episode and on_episode:
                    on_episode(episode)
                if episode and online:
                    unstored_episodes.append((task, episode))
                on_status(Status(label, score.tasks + score.ungradable, len(tasks), f"{score.correct} right"))
        stores = (population.run_job(store_episode, spec, task, episode) for task, episode in unstored_episodes)
        score.design_tokens += sum(await gather_or_cancel(stores))
    if not score.tasks:
        raise ServiceError(
            "None of the tasks can be graded on this machine. Run `latenthive score` to list what they need."
        )
    score.seconds = time.perf_counter() - start_time
    return score
