"""Runs episodes inside an agent actor, and routes each turn to the actor that hosts its agent."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from ray import cloudpickle

from ..memory_hierarchy.designs.base import MemoryRequest
from ..memory_hierarchy.designs.settings import MemorySettings
from ..memory_hierarchy.revisions import RepeatPolicy
from ..protocols.access import Principal
from ..protocols.episode_records import Episode, Spoken, TurnKey, TurnRequest
from ..protocols.generation import Message, Sampling
from ..protocols.latents import ComposerVersion
from ..protocols.levels import Level
from ..protocols.reads import Retrieval
from ..protocols.trajectories import Trajectory
from ..protocols.versions import CausalToken
from .agent_host import AgentCallContext, AgentHost
from .episodes import run_episode
from .group_outbox import GroupOutbox
from .roster import Roster
from .runtime.concurrency import gather_or_cancel
from .runtime.progress_clock import PROGRESS_CLOCK
from .runtime.rpc import connect_actor
from .tasks.base import Task
from .teams.base import Team
from .turn_executor import TurnExecutor

AGENT_TIMEOUT_FACTOR = 2
"""Of an agent actor's timeout to a model's, so that a stalled model is reported before its callers."""


@dataclass(frozen=True, slots=True)
class RolloutSpec:
    """The team, memory, sampling and composer version with which episodes run."""

    team_name: str
    team_factory: bytes
    """A pickled function that returns the team. Each process calls it once."""
    memory: MemorySettings
    sampling: Sampling
    composer: ComposerVersion | None
    level: Level | None = None
    """The consistency level of the agents' reads. None selects the configured level."""
    principal: Principal | None = None
    """The principal that the agents act as. None gives each agent its own."""
    tokens: tuple[CausalToken, ...] = ()
    """The caller's causal tokens, which the agents' causal reads must cover."""
    on_repeat: RepeatPolicy = "update"
    """Applies to the design's writes of content that was written before."""

    @property
    def team(self) -> Team:
        return _load_team(self.team_factory)


@functools.lru_cache(64)
def _load_team(team_factory: bytes) -> Team:
    factory: Callable[[], Team] = cloudpickle.loads(team_factory)
    return factory()


@dataclass(frozen=True, slots=True)
class Assignment:
    """What the driver decides once per job."""

    spec: RolloutSpec
    roster: Roster
    engine_name: str

    def make_call_context(self, agent_index: int, role: str, tokens: Sequence[CausalToken]) -> AgentCallContext:
        spec, generation = self.spec, self.roster.generation
        principal, tokens = spec.principal or self.roster.get_principal(agent_index, role), (*tokens, *spec.tokens)
        return AgentCallContext(
            principal, tokens, spec.memory, self.engine_name, spec.composer, spec.level, generation, spec.on_repeat
        )


class EpisodeRunner:
    """The first argument of a job."""

    def __init__(
        self, assignment: Assignment, host: AgentHost, actor_index: int, counter: Iterator[int], outbox: GroupOutbox
    ) -> None:
        self.spec = assignment.spec
        self.outbox = outbox
        self._assignment = assignment
        self._host = host
        self._actor_index = actor_index
        self._counter = counter
        self._episode_numbers = assignment.roster.get_episode_numbers(actor_index)

    def take_episode_number(self) -> int:
        return self._episode_numbers[next(self._counter) % len(self._episode_numbers)]

    async def run_episode(
        self, task: Task, sample_index: int = 0, recorded_turns: Mapping[TurnKey, Spoken] | None = None
    ) -> Episode:
        """Its sampling depends only on `spec.sampling.seed`, `task.id` and `sample_index`."""
        spec, number, task_id, question = self.spec, self.take_episode_number(), task.id, task.question

        async def run_turn(request: TurnRequest) -> Spoken:
            seed = derive_seed(spec.sampling.seed, task_id, sample_index, request.role.name, request.occurrence)
            memory_request, sampling = MemoryRequest(task_id, question, request.role), replace(spec.sampling, seed=seed)
            return await self.run_turn(number, memory_request, request.messages, sampling, request.parent_tokens)

        return replace(
            await run_episode(task, spec.team, run_turn, recorded_turns),
            number=number,
            team_name=spec.team_name,
            design_name=spec.memory.design,
            seed=spec.sampling.seed,
            sample_index=sample_index,
            composer_version=spec.composer,
        )

    async def run_group(self, task: Task, group_size: int, first_sample: int) -> list[Episode]:
        return await gather_or_cancel(self.run_episode(task, first_sample + offset) for offset in range(group_size))

    async def run_turn(
        self,
        episode_number: int,
        request: MemoryRequest,
        messages: Sequence[Message],
        sampling: Sampling,
        parent_tokens: Sequence[CausalToken] = (),
    ) -> Spoken:
        host, context = self._find_agent(request.role.name, episode_number, parent_tokens)
        turn_result = await host.run_turn(context, request, messages, sampling)
        PROGRESS_CLOCK.record_progress()  # A job of many turns may take longer than the timeout.
        return turn_result

    async def retrieve(self, episode_number: int, request: MemoryRequest) -> Retrieval:
        """The trajectories that the composer would get for a turn."""
        host, context = self._find_agent(request.role.name, episode_number)
        return await host.call_agent(context, TurnExecutor.retrieve_candidates, request)

    async def store_trajectory(
        self, episode_number: int, trajectory: Trajectory, sources: Sequence[str], tokens: Sequence[CausalToken]
    ) -> int:
        """Stores it as the agent of its last turn. Returns the token count of the design's model calls."""
        host, context = self._find_agent(trajectory.turns[-1].role, episode_number, tokens)
        return (await host.store_trajectory(context, trajectory, sources))[1]

    async def store_episode(self, episode: Episode) -> int:
        tokens = [turn.token for turn in episode.turns]
        return await self.store_trajectory(episode.number, episode.trajectory, episode.sources, tokens)

    def _find_agent(
        self, role: str, episode_number: int, tokens: Sequence[CausalToken] = ()
    ) -> tuple[AgentHost, AgentCallContext]:
        """The host is this process's own, or the RPC client of another actor."""
        roster = self._assignment.roster
        agent_index, host = roster.get_agent_index(role, episode_number), self._host
        if (actor_index := roster.get_actor_index(agent_index)) != self._actor_index:
            timeout = AGENT_TIMEOUT_FACTOR * host.dependencies.timeout
            host = cast(AgentHost, connect_actor(roster.actor_names[actor_index], "An agent", timeout))
        return host, self._assignment.make_call_context(agent_index, role, tokens)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
