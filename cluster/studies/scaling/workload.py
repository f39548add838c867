"""A closed-loop load generator that submits turns to the real population."""

import math
import random
import time
from collections.abc import Awaitable
from dataclasses import dataclass

from pydantic import Field

from ....actors.episode_runner import EpisodeRunner
from ....actors.runtime.concurrency import gather_or_cancel
from ....actors.runtime.serialization import serialize_user_value
from ....memory_hierarchy.designs.base import MemoryRequest
from ....protocols.generation import Message
from ....protocols.settings import Settings
from ....protocols.trajectories import Trajectory, Turn
from ...async_hive import AsyncHive
from ...deployment.population import make_rollout_spec
from ..measures import ZipfSampler


class ScalingWorkload(Settings):
    entries: int = Field(default=10_000, ge=1, le=10_000_000)
    """Runs in the bank. A write replaces one of them."""
    queries: int = Field(default=10_000, ge=1, le=10_000_000)
    """Distinct questions."""
    skew: float = Field(default=1.0, ge=0, le=10)
    """The Zipf exponent with which a turn draws its question. 0 is uniform."""
    write_share: float = Field(default=0.01, ge=0, le=1)
    """The share of the turns after which the agent stores a run."""
    warm_turns: int = Field(default=5000, ge=0, le=100_000_000)
    """Turns before the measurement; more if that is needed for every agent to have had one."""
    seconds: float = Field(default=5.0, ge=0.1, le=86_400)
    """How long new turns are started for."""
    project_to: int | None = Field(default=None, ge=1, le=1 << 16)
    """If set, the cell's service times are projected to 1, 2, 4 and up to this many engines, each on its own GPU."""
    cores_per_gpu: int = Field(default=8, ge=1, le=1024)
    """The cores for agents and shards that come with each projected GPU."""


@dataclass(frozen=True, slots=True)
class LoadResult:
    seconds: float
    latencies: list[float]
    """Seconds, one per turn."""
    write_count: int


class LoadGenerator:
    """Each agent has at most one turn in flight, and no more are in flight than the engines' batches hold.

    The turns run in the agent actors, as those of episodes do. The driver hands out one job per actor and engine.
    """

    def __init__(self, hive: AsyncHive, workload: ScalingWorkload) -> None:
        self.in_flight = min(hive.population.size, hive.population.capacity)
        self._hive = hive
        self._workload = workload
        self._spec = make_rollout_spec(hive.config, hive.versions.current)
        self._rng = random.Random(hive.config.seed)

    async def warm_up(self) -> None:
        await self._hive.session.remember(map(_make_trajectory, range(self._workload.entries)))
        await self._run_jobs(max(self._workload.warm_turns, self._hive.population.size), math.inf)

    async def measure_load(self) -> LoadResult:
        return await self._run_jobs(math.inf, self._workload.seconds)

    async def _run_jobs(self, turn_count: float, seconds: float) -> LoadResult:
        population, start_time = self._hive.population, time.perf_counter()
        actor_count, workload = len(population.roster.actor_names), serialize_user_value(self._workload)
        job_count = min(self.in_flight, math.lcm(actor_count, len(self._hive.deployment.engines.members)))

        def run_job(index: int) -> Awaitable[LoadResult]:
            worker_count, seed = len(range(index, self.in_flight, job_count)), self._rng.getrandbits(62)
            arguments = worker_count, turn_count / job_count, seconds, seed
            return population.run_serialized_job(
                generate_load, self._spec, str(index), workload, *arguments, actor_index=index % actor_count
            )

        results = await gather_or_cancel(map(run_job, range(job_count)))
        latencies = [latency for result in results for latency in result.latencies]
        return LoadResult(time.perf_counter() - start_time, latencies, sum(result.write_count for result in results))


async def generate_load(
    runner: EpisodeRunner, workload: ScalingWorkload, worker_count: int, turn_count: float, seconds: float, seed: int
) -> LoadResult:
    """Runs in an agent actor, until `turn_count` turns have started or `seconds` have passed."""
    questions, rng, roles = ZipfSampler(workload.queries, workload.skew), random.Random(seed), runner.spec.team.roles
    start_time, latencies, write_count = time.perf_counter(), list[float](), 0
    turns = enumerate((number, role) for number in iter(runner.take_episode_number, None) for role in roles)

    async def run_worker() -> None:
        nonlocal write_count
        for turn_index, (episode_number, role) in turns:
            if turn_index >= turn_count or (turn_start_time := time.perf_counter()) >= start_time + seconds:
                return
            question = f"What is known about subject {questions.sample_rank(rng)}?"
            request, messages = MemoryRequest(question, question, role), (Message("user", question),)
            result = await runner.run_turn(episode_number, request, messages, runner.spec.sampling)
            latencies.append(time.perf_counter() - turn_start_time)
            if rng.random() < workload.write_share:
                write_count += 1
                turn = Turn(role.name, f"finding {rng.getrandbits(48)}")
                trajectory = _make_trajectory(rng.randrange(workload.entries), turn)
                sources = result.retrieval.ids if result.retrieval else ()
                await runner.store_trajectory(episode_number, trajectory, sources, [result.token])

    await gather_or_cancel(run_worker() for _ in range(worker_count))
    return LoadResult(time.perf_counter() - start_time, latencies, write_count)


def _make_trajectory(index: int, *turns: Turn) -> Trajectory:
    return Trajectory(f"task {index}", f"Look into subject {index}.", f"finding {index}", turns=turns)
