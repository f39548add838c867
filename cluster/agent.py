"""One addressable agent. Its calls run in its actor, with its own session, cache, rights and causal token."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..actors.turn_executor import TurnExecutor
from ..memory_hierarchy.memory import Session
from ..protocols.episode_records import Spoken
from ..protocols.errors import InputError
from ..protocols.generation import Sampling
from ..protocols.levels import Level
from ..protocols.reads import Recall, Retrieval
from ..protocols.trajectories import Trajectory
from ..protocols.versions import CausalToken
from .conversation import Conversation, to_trajectories
from .run_context import RunContext

MAX_UNREAD_MESSAGES = 10_000


@dataclass(frozen=True, slots=True)
class AgentMessage:
    sender: int
    """The sending agent's index."""
    text: str


class AsyncAgent:
    def __init__(self, context: RunContext, index: int) -> None:
        self.index = index
        self.principal = context.population.roster.get_principal(index)
        self.role = context.roles[self.principal.role]
        self._context = context
        # Kept in the driver, so that unread messages survive a restart or a move of the agent's actor.
        self._inbox = asyncio.Queue[AgentMessage](MAX_UNREAD_MESSAGES)

    async def remember(self, runs: Mapping[str, str] | Iterable[Trajectory], namespace: str | None = None) -> list[str]:
        """Durably stores answers by task, or trajectories. Returns the entry ids."""
        trajectories, origin = to_trajectories(runs)
        write_id = uuid.uuid4().hex  # A call that is resent after a restart takes effect once.
        return await self._call_session(Session.remember, trajectories, origin, (), namespace, None, write_id)

    async def search(
        self, task: str, k: int | None = None, *, namespace: str | None = None, level: Level | None = None
    ) -> Retrieval:
        """The successful trajectories of the `k` most similar tasks, best first."""
        return await self._call_session(Session.retrieve, self._context.make_query(task, k, namespace), level)

    async def recall(
        self, task: str, k: int | None = None, *, namespace: str | None = None, level: Level | None = None
    ) -> Recall:
        """The result of `search`, and the latents that the current composer produces from it for the agent's role."""
        with self._context.versions.pin_version() as version:
            query = self._context.make_query(task, k, namespace)
            return await self._call_session(Session.recall, query, self.role, level, version)

    async def generate(
        self,
        conversation: Conversation,
        sampling: Sampling | None = None,
        *,
        namespace: str | None = None,
        level: Level | None = None,
    ) -> Spoken:
        """Runs one turn with the agent's role and memory, and stores nothing."""
        context = self._context
        request, messages = context.make_turn_input(conversation, self.role)
        with context.versions.pin_version() as version:
            spec = context.make_turn_spec(version, namespace, level)
            arguments = request, messages, sampling or spec.sampling
            return await context.population.call_agent(self.index, spec, TurnExecutor.run_turn, *arguments)

    async def get_token(self) -> CausalToken:
        """It covers all that the agent has written, read or received."""
        return await self._call_session(_get_token)

    async def send(self, receiver: AsyncAgent, text: str = "") -> None:
        """Once this returns, the receiver's causal reads reflect all that this agent had written, read or received."""
        if not (isinstance(receiver, AsyncAgent) and receiver._context is self._context and isinstance(text, str)):
            raise InputError("send takes an agent from this hive's get_agent, and a str.")
        await receiver._call_session(_observe_token, await self.get_token())
        if receiver._inbox.full():
            raise InputError(f"Agent {receiver.index} has {MAX_UNREAD_MESSAGES} unread messages. Call its receive().")
        receiver._inbox.put_nowait(AgentMessage(self.index, text))

    async def receive(self, timeout: float | None = None) -> AgentMessage | None:
        """The oldest unread message. Waits for one, and returns None after `timeout` seconds."""
        try:
            return await asyncio.wait_for(self._inbox.get(), None if self._inbox.qsize() else timeout)
        except TimeoutError:
            return None

    async def _call_session[T](self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        context = self._context
        return await context.population.call_agent(self.index, context.default_spec, _run_on_session, function, *args)


async def _run_on_session[T](executor: TurnExecutor, function: Callable[..., Awaitable[T]], *args: Any) -> T:
    return await function(executor.session, *args)


async def _get_token(session: Session) -> CausalToken:
    return session.token


async def _observe_token(session: Session, token: CausalToken) -> None:
    session.observe(token)
