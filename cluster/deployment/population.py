"""The driver's view of the agents: sends each job to an actor with an engine, and does no work per turn."""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ray import cloudpickle

from ...actors.agent_actor import AgentActor
from ...actors.agent_host import AgentCallContext
from ...actors.engine_actor import EngineActor
from ...actors.episode_runner import Assignment, EpisodeRunner, RolloutSpec, derive_seed
from ...actors.roster import Roster
from ...actors.runtime.concurrency import gather_or_cancel
from ...actors.runtime.serialization import MissingModuleError, register_by_value, serialize_user_value
from ...actors.tasks.base import OversizedTaskError, Task
from ...actors.teams.registry import make_team
from ...actors.turn_executor import Briefing
from ...memory_hierarchy.designs.base import MemoryRequest
from ...memory_hierarchy.memory import MemoryStats
from ...protocols.access import Principal
from ...protocols.episode_records import Spoken
from ...protocols.errors import InputError, TooLongError
from ...protocols.generation import Message, Sampling
from ...protocols.latents import ComposerVersion
from ...protocols.trajectories import Trajectory
from ...protocols.versions import CausalToken
from ..config import Config
from .deployment import Deployment

ACTORS_PER_CORE = 2
"""An actor uses about 60 MB, so above this ratio agents share actors, unless `cluster.agent_actors` is set."""
_DRAIN_POLL_SECONDS = 0.02


def make_rollout_spec(
    config: Config, composer: ComposerVersion | None, temperature: float = 0.0, team_name: str = ""
) -> RolloutSpec:
    team_name, settings = team_name or config.team.name, config.sampling
    sampling = Sampling(
        settings.max_new_tokens, temperature, config.seed, ignore_stop_tokens=settings.ignore_stop_tokens
    )
    factory = functools.partial(make_team, team_name, config.team, config.seed)
    spec = RolloutSpec(team_name, cloudpickle.dumps(factory), config.agent_memory, sampling, composer)
    if team_name.startswith("__main__:"):
        # An actor cannot import the driver's main script. The team is not cached, since a notebook may redefine it.
        team = factory()
        return replace(spec, team_factory=serialize_user_value(lambda: team))
    _ = spec.team  # An invalid team is reported here, not by every job.
    return spec


class Population:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        config = deployment.config
        teams = [make_team(name, config.team, config.seed) for name in (config.team.name, *config.team.also)]
        self.roster = Roster(tuple(dict.fromkeys(role.name for team in teams for role in team.roles)), 0, (), 0)
        self._tokens: dict[Principal, CausalToken] = {}
        """Of the principals that callers name, whose calls may go to any actor."""
        self._oversized_ids: set[str] = set()
        self._actor_count: int | None = None
        self._job_counter = itertools.count()
        self._active_call_count = 0
        self._is_admitting = asyncio.Event()
        self._resize_lock = asyncio.Lock()

    @property
    def size(self) -> int:
        return self.roster.agent_count

    @property
    def capacity(self) -> int:
        """The count of concurrent episodes that fills the engines' batches."""
        return self._deployment.config.engine.max_batch * len(self._deployment.engines.members)

    async def resize(self, agents: int | None, actors: int | None = None) -> None:
        """Every role has at least one agent. If `actors` is None, its previous value applies."""
        if (agents is not None and agents < 1) or (actors is not None and actors < 1):
            raise InputError(f"agents and actors must be at least 1, got agents={agents}, actors={actors}.")
        deployment, roles, pool = self._deployment, self.roster.roles, self._deployment.agents
        async with self._resize_lock:
            agent_count = max(agents or len(roles) * len(deployment.nodes), len(roles))
            max_actor_count = max(8, ACTORS_PER_CORE * sum(node.cpus for node in deployment.nodes))
            self._actor_count = actors or self._actor_count
            actor_count = min(agent_count, self._actor_count or max_actor_count)
            await pool.resize(max(actor_count, len(pool.members)))
            await gather_or_cancel(member.actor.wait_until_ready() for member in pool.members)
            # Drained first: a moved agent's new session must start after the last call of its old one.
            self._is_admitting.clear()
            try:
                while self._active_call_count:
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)
                names = tuple(deployment.get_actor_name("agent", member.id) for member in pool.members[:actor_count])
                self.roster = Roster(roles, agent_count, names, self.roster.generation + 1)
                await pool.resize(actor_count)
            finally:
                self._is_admitting.set()

    async def run_job[T, *Ts](
        self, job: Callable[[EpisodeRunner, Task, *Ts], Awaitable[T]], spec: RolloutSpec, task: Task, *args: *Ts
    ) -> T:
        """Runs `job(runner, task, *args)` in the least-loaded agent actor. A restart of that actor runs it again."""
        serialized_task, missing_modules = serialize_user_value(task), set[str]()
        while True:
            try:
                return await self.run_serialized_job(job, spec, task.id, serialized_task, *args)
            except MissingModuleError as error:
                register_by_value(error.module_name)
                if error.module_name in missing_modules:
                    raise
                missing_modules.add(error.module_name)
                serialized_task = serialize_user_value(task)
            except TooLongError as error:
                if task.id not in self._oversized_ids:
                    self._oversized_ids.add(task.id)
                    logging.getLogger(__name__).warning("Skipping task %s (%.60r): %s", task.id, task.question, error)
                raise OversizedTaskError(str(error)) from error

    async def run_serialized_job[T](
        self,
        job: Callable[..., Awaitable[T]],
        spec: RolloutSpec,
        affinity_key: str,
        task: bytes,
        *args: Any,
        actor_index: int | None = None,
    ) -> T:
        pool = self._deployment.agents
        async with self._admit_call():
            actor_count = len(self.roster.actor_names)
            if actor_index is None:
                first_index = next(self._job_counter)  # Ties rotate, so that sequential jobs use every agent.
                indices = (index % actor_count for index in range(first_index, first_index + actor_count))
                actor_index = min(indices, key=lambda index: pool.members[index].load)
            with pool.track_call(pool.members[actor_index]) as member, self._assign(spec, affinity_key) as assignment:
                return await member.actor.run_job(assignment, actor_index, job, task, *args)

    async def run_turn(
        self, spec: RolloutSpec, request: MemoryRequest, messages: Sequence[Message], sampling: Sampling
    ) -> Spoken:
        """Runs a turn outside any team."""
        async with self._find_agent_by_task(spec, request.role.name, request.task) as (actor, context):
            turn_result = await actor.run_turn(context, request, messages, sampling)
        self._record_token(spec, turn_result.token)
        return turn_result

    async def prepare_turn(self, spec: RolloutSpec, request: MemoryRequest, messages: Sequence[Message]) -> Briefing:
        """Reads memory for a turn outside any team. The caller completes it."""
        async with self._find_agent_by_task(spec, request.role.name, request.task) as (actor, context):
            briefing = await actor.prepare_turn(context, request, messages)
        self._record_token(spec, briefing.token)
        return briefing

    async def store_trajectory(self, spec: RolloutSpec, trajectory: Trajectory, sources: Sequence[str]) -> None:
        async with self._find_agent_by_task(spec, trajectory.turns[-1].role, trajectory.task) as (actor, context):
            token, _ = await actor.store_trajectory(context, trajectory, sources)
        self._record_token(spec, token)

    async def call_agent[T](
        self, agent_index: int, spec: RolloutSpec, function: Callable[..., Awaitable[T]], *args: Any
    ) -> T:
        """Runs `function(executor, *args)` as one agent, in its actor."""
        async with self._admit_call():
            self.check_agent_index(agent_index)
            with self._assign(spec, f"agent {agent_index}") as assignment:
                context = assignment.make_call_context(agent_index, "", ())
                return await self._get_actor(agent_index).call_agent(context, function, *args)

    def check_agent_index(self, index: int) -> None:
        if not (isinstance(index, int) and 0 <= index < self.size):
            raise InputError(
                f"An agent's index must be from 0 to {self.size - 1}, got {index!r}. "
                "Set cluster.agents or call scale(agents=...) for more agents."
            )

    @contextlib.contextmanager
    def acquire_engine(self, task: str) -> Iterator[EngineActor]:
        """Acquires an engine for turns on `task`. Scaling down does not stop it before the block exits."""
        engines = self._deployment.engines
        with engines.track_call(engines.select_member(task), task) as member:
            yield member.actor

    async def get_cache_stats(self) -> list[MemoryStats]:
        async with self._admit_call():
            return await gather_or_cancel(member.actor.get_stats() for member in self._deployment.agents.members)

    async def get_hit_rate(self) -> float:
        """The fraction of latents served so far that needed no composer call."""
        stats = await self.get_cache_stats()
        served_count = sum(sum(actor_stats.latents.values()) for actor_stats in stats)
        composed_count = sum(actor_stats.composer_calls for actor_stats in stats)
        return max(0.0, 1 - composed_count / served_count) if served_count else 0.0

    @contextlib.asynccontextmanager
    async def _admit_call(self) -> AsyncIterator[None]:
        """The roster does not change during the block."""
        while not self._is_admitting.is_set():
            await self._is_admitting.wait()
        self._active_call_count += 1
        try:
            yield
        finally:
            self._active_call_count -= 1

    @contextlib.contextmanager
    def _assign(self, spec: RolloutSpec, affinity_key: str) -> Iterator[Assignment]:
        engines = self._deployment.engines
        with engines.track_call(engines.select_member(affinity_key), affinity_key) as engine:
            yield Assignment(spec, self.roster, self._deployment.get_actor_name("engine", engine.id))

    @contextlib.asynccontextmanager
    async def _find_agent_by_task(
        self, spec: RolloutSpec, role: str, task: str
    ) -> AsyncIterator[tuple[AgentActor, AgentCallContext]]:
        """Turns of the same task go to the same agent, whose actor has their memory cached."""
        async with self._admit_call():
            agent_index = self.roster.get_agent_index(role, derive_seed(task))
            tokens = [self._tokens[spec.principal]] if spec.principal in self._tokens else []
            with self._assign(spec, task) as assignment:
                yield self._get_actor(agent_index), assignment.make_call_context(agent_index, role, tokens)

    def _get_actor(self, agent_index: int) -> AgentActor:
        return self._deployment.agents.members[self.roster.get_actor_index(agent_index)].actor

    def _record_token(self, spec: RolloutSpec, token: CausalToken) -> None:
        if spec.principal:
            previous = self._tokens.get(spec.principal, token)
            self._tokens[spec.principal] = CausalToken(token.version.join(previous.version), token.name)
