"""Runs one cell's workload, and records its history."""

import asyncio
import random
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ....actors.agent_host import MemoryDependencies
from ....actors.runtime.concurrency import gather_or_cancel
from ....memory_hierarchy.io.history_files import Recorder, merge
from ....memory_hierarchy.memory import MemoryStats
from ....protocols.history import Event
from ...async_hive import AsyncHive
from ...config import Config
from ..measures import ZipfSampler, sample_poisson_times
from .agents import EpisodeAnswer, StalenessAgents
from .workload import StalenessWorkload, TopicDataset

DEFAULT_AGENTS, DEFAULT_CACHES = 8, 2
_MARKER = "study"


@dataclass(frozen=True)
class Trial:
    events: list[Event]
    start_time: float
    end_time: float
    """The measurement window, in the history's clock."""
    stats_before: list[MemoryStats]
    stats_after: list[MemoryStats]
    answers: list[EpisodeAnswer]
    revisions: dict[str, tuple[int, int]]
    """The topic and the revision of each write, by the id of its first entry."""


def get_population_size(config: Config) -> tuple[int, int]:
    """Returns the agent count and the actor count. Each actor has one cache."""
    agent_count = config.cluster.agents or DEFAULT_AGENTS
    return agent_count, min(agent_count, config.cluster.agent_actors or DEFAULT_CACHES)


async def run_trial(
    hive: AsyncHive, workload: StalenessWorkload, actors: Sequence[StalenessAgents], redis_url: str, history_path: Path
) -> Trial:
    config, deployment = hive.config, hive.deployment
    agent_count, _ = get_population_size(config)
    # Every cache starts fresh, so measurement starts after the longest invalidation delay.
    max_delay = config.faults.delay_seconds + config.faults.jitter_seconds
    warm_up_seconds = min(max_delay, config.consistency.rules()[config.consistency.level].seconds)
    with tempfile.TemporaryDirectory(dir=history_path.parent) as parts_directory:

        def build_dependencies(index: int) -> MemoryDependencies:
            layers = config.consistency, config.cache, config.faults
            services = deployment.bank, deployment.composers, deployment.checkpoints, redis_url
            return MemoryDependencies(*services, *layers, Path(parts_directory), config.cluster.deadline).reseed_faults(
                config.seed, index
            )

        owner_memory = build_dependencies(-1).create_memory()
        recorder = owner_memory.recorder
        assert recorder is not None
        try:
            await deployment.bank.begin_history(recorder)
            dataset = TopicDataset(config.simulation.enabled)
            session = owner_memory.session(hive.session.principal, hive.session.namespace)
            await session.remember(
                trajectory for topic in range(workload.topics) for trajectory in dataset.build_trajectories(topic)
            )
            engines = [member.actor for member in deployment.engines.members]
            await gather_or_cancel(
                actor.open_memory(
                    build_dependencies(actor_index), config, workload, engines[actor_index % len(engines)]
                )
                for actor_index, actor in enumerate(actors)
            )
            seconds = warm_up_seconds + workload.seconds
            (before, after), revisions, *answers = await gather_or_cancel(
                [
                    _mark_window(recorder, actors, warm_up_seconds, workload.seconds),
                    _run_writers(actors, agent_count, workload, config.seed, seconds),
                    *(
                        actor.run_agents(range(actor_index, agent_count, len(actors)), seconds)
                        for actor_index, actor in enumerate(actors)
                    ),
                ]
            )
            await gather_or_cancel(actor.close_memory() for actor in actors)
        finally:
            deployment.bank.recorder = None
            await owner_memory.close()
            recorder.close()
        events = merge(parts_directory, history_path)
    start_time, end_time = (event.get("time", 0.0) for event in events if event["process"] == _MARKER)
    return Trial(
        events,
        start_time,
        end_time,
        before,
        after,
        [answer for actor_answers in answers for answer in actor_answers],
        revisions,
    )


async def _mark_window(
    recorder: Recorder, actors: Sequence[StalenessAgents], *delays: float
) -> list[list[MemoryStats]]:
    deadline, stats = time.monotonic(), []
    for index, delay in enumerate(delays):
        deadline += delay
        await asyncio.sleep(deadline - time.monotonic())
        recorder.note(_MARKER, "send", f"{_MARKER} {index}")
        stats.append(await gather_or_cancel(actor.get_stats() for actor in actors))
    return stats


async def _run_writers(
    actors: Sequence[StalenessAgents], agent_count: int, workload: StalenessWorkload, seed: int, seconds: float
) -> dict[str, tuple[int, int]]:
    """A random agent writes, then sends its token to another: `causal` must honour it, and `eventual` need not."""
    rng, topics = random.Random(f"writes {seed}"), ZipfSampler(workload.topics, workload.skew)
    start_time = time.monotonic()
    latest_revisions = Counter[int]()
    topic_locks = defaultdict[int, asyncio.Lock](asyncio.Lock)
    revisions: dict[str, tuple[int, int]] = {}

    async def write_revision(offset_seconds: float, topic: int, writer: int, receiver: int) -> None:
        await asyncio.sleep(start_time + offset_seconds - time.monotonic())
        async with topic_locks[topic]:  # A topic's revisions reach the bank in their order.
            if time.monotonic() > start_time + seconds:
                return
            latest_revisions[topic] += 1
            id, token = await actors[writer % len(actors)].rewrite_topic(writer, topic, latest_revisions[topic])
            revisions[id] = topic, latest_revisions[topic]
        await actors[receiver % len(actors)].observe_token(receiver, token)

    await gather_or_cancel(
        write_revision(offset_seconds, topics.sample_rank(rng), rng.randrange(agent_count), rng.randrange(agent_count))
        for offset_seconds in sample_poisson_times(rng, workload.write_rate, seconds)
    )
    return revisions
