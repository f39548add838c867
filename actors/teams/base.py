"""The team interface."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ...protocols.trajectories import Role


@dataclass(frozen=True, slots=True)
class Reply:
    role: str
    text: str
    position: int
    """Its index among the episode's turns."""


class Ask(Protocol):
    @property
    def task_id(self) -> str: ...

    @property
    def question(self) -> str:
        """A team gets the question and not the task, which would expose the gold answer."""
        ...

    def record_decision(self, name: str, choice_index: int, logprob: float | None = None) -> None:
        """Adds a choice of the team's own, such as a route, to the episode's `decisions`."""
        ...

    async def __call__(self, role: Role, context: Sequence[Reply] = (), /) -> Reply:
        """Gives a role the task, the episode so far, its memory and the replies in `context`."""
        ...


@dataclass(frozen=True, slots=True)
class Team:
    roles: tuple[Role, ...]
    play: Callable[[Ask], Awaitable[Reply]]
    """Runs once per environment step, and returns the reply that is the team's action."""
