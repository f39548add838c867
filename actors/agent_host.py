"""Hosts agents, which have one session each and share this process's cache."""

import asyncio
import contextlib
import functools
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from cachetools import LRUCache

from ..memory_hierarchy.bank.client import Bank
from ..memory_hierarchy.cache.settings import CacheSettings, FaultSettings
from ..memory_hierarchy.designs.base import Design, MemoryRequest
from ..memory_hierarchy.designs.registry import make_design
from ..memory_hierarchy.designs.settings import MemorySettings
from ..memory_hierarchy.io.history_files import Recorder
from ..memory_hierarchy.memory import Memory, MemoryStats, Session
from ..memory_hierarchy.revisions import RepeatPolicy
from ..protocols.access import Principal
from ..protocols.episode_records import Spoken
from ..protocols.errors import ServiceError
from ..protocols.generation import Message, Sampling
from ..protocols.latents import ComposerVersion
from ..protocols.levels import ConsistencySettings, Level
from ..protocols.trajectories import Trajectory
from ..protocols.versions import CausalToken
from .checkpoints import Checkpoints
from .composer_pool import ComposerPool
from .engine_actor import EngineActor
from .runtime.rpc import connect_actor
from .turn_executor import Briefing, TurnExecutor

# Bounded, because endpoint clients choose namespaces.
_MAX_SESSIONS, _MAX_DESIGNS = 1 << 18, 1024


@dataclass(frozen=True)
class MemoryDependencies:
    """The clients and settings that a process needs to construct a Memory."""

    bank: Bank
    composers: ComposerPool
    checkpoints: Checkpoints
    redis_url: str = field(repr=False)
    consistency: ConsistencySettings
    cache: CacheSettings
    faults: FaultSettings
    history_directory: Path | None
    timeout: float

    def reseed_faults(self, *seed_parts: object) -> MemoryDependencies:
        """Derives a fault seed from `seed_parts`: processes with the same seed would drop the same invalidations."""
        seed = random.Random(repr((self.faults.seed, *seed_parts))).getrandbits(62)
        return replace(self, faults=self.faults.model_copy(update={"seed": seed}))

    def create_memory(self) -> Memory:
        recorder = self.history_directory and Recorder(self.history_directory)
        embed, compose = self.composers.embed_texts, self.composers.compose
        return Memory(self.bank, embed, compose, self.redis_url, self.consistency, self.cache, recorder, self.faults)


@dataclass(frozen=True, slots=True)
class AgentCallContext:
    """The principal, causal tokens, engine name and composer version of one agent call."""

    principal: Principal
    tokens: tuple[CausalToken, ...]
    """Of the caller, and of the messages that the agent reads."""
    memory: MemorySettings
    engine_name: str
    composer_version: ComposerVersion | None
    level: Level | None
    """None selects the configured consistency level."""
    roster_generation: int
    on_repeat: RepeatPolicy


class AgentHost:
    """An agent's session holds its causal token. A new session starts at the bank's head, which covers a lost one."""

    def __init__(self, dependencies: MemoryDependencies) -> None:
        self.dependencies = dependencies
        self._memory = dependencies.create_memory()
        self._sessions = LRUCache[Principal, Session](_MAX_SESSIONS)
        self._roster_generation = -1
        self._get_design = cast(Callable[[MemorySettings], Design], functools.lru_cache(_MAX_DESIGNS)(make_design))
        self._clock_sync_task: asyncio.Task[None] | None = None

    async def wait_until_ready(self) -> None:
        await self._memory.wait_until_ready()

    async def run_turn(
        self, context: AgentCallContext, request: MemoryRequest, messages: Sequence[Message], sampling: Sampling
    ) -> Spoken:
        return await self.call_agent(context, TurnExecutor.run_turn, request, messages, sampling)

    async def prepare_turn(
        self, context: AgentCallContext, request: MemoryRequest, messages: Sequence[Message]
    ) -> Briefing:
        return await self.call_agent(context, TurnExecutor.prepare_turn, request, messages)

    async def store_trajectory(
        self, context: AgentCallContext, trajectory: Trajectory, sources: Sequence[str]
    ) -> tuple[CausalToken, int]:
        """Returns the agent's causal token, and the token count of the design's model calls."""

        async def store(executor: TurnExecutor) -> tuple[CausalToken, int]:
            await executor.store_trajectory(trajectory, sources)
            return executor.session.token, executor.design_tokens

        return await self.call_agent(context, store)

    async def call_agent[T](self, context: AgentCallContext, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Runs `function(executor, *args)` as the agent of `context`."""
        if context.roster_generation != self._roster_generation:
            self._roster_generation = context.roster_generation
            self._sessions.clear()  # Their agents may have run on other actors since.
        session = agent_session = self._sessions.get(context.principal) or await self._open_session(context)
        namespace, level = context.memory.namespace, context.level or self._memory.level
        if session.namespace != namespace or session.level != level:
            session = self._memory.session(context.principal, namespace, level)
            session.observe(agent_session.token)
        for token in context.tokens:
            session.observe(token)
        engine = cast(EngineActor, connect_actor(context.engine_name, "An engine", self.dependencies.timeout))
        design = self._get_design(context.memory)
        executor = TurnExecutor(session, design, context.memory, engine, context.composer_version, context.on_repeat)
        try:
            return await function(executor, *args)
        finally:
            if session is not agent_session:
                agent_session.observe(session.token)

    async def get_stats(self) -> MemoryStats:
        return self._memory.get_stats()

    async def _open_session(self, context: AgentCallContext) -> Session:
        memory = self._memory
        if memory.recorder and self._clock_sync_task is None:
            await memory.recorder.align(self.dependencies.checkpoints.read_clock)
            self._clock_sync_task = self._clock_sync_task or asyncio.create_task(self._sync_clock(memory.recorder))
        await memory.view.request_sync()
        if (session := self._sessions.get(context.principal)) is None:
            session = memory.session(context.principal, context.memory.namespace, context.level)
            session.observe(CausalToken(memory.view.latest_snapshot.version))
            self._sessions[context.principal] = session
        return session

    async def _sync_clock(self, recorder: Recorder) -> None:
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(ServiceError):  # A missed handshake only widens the recorded intervals.
                await recorder.align(self.dependencies.checkpoints.read_clock)
