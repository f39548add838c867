"""The task and environment protocols."""

from dataclasses import dataclass
from typing import Protocol

from ...protocols.errors import HiveError
from ...protocols.task_identity import task_id as task_id


class UngradableError(HiveError):
    """Raised by `step` when no answer to this task can be graded here. Exclude the task from every score."""


class MissingLibraryError(UngradableError):
    """The task's tests or its reference solution need a library that is not installed."""


class OversizedTaskError(UngradableError):
    """The task exceeds a token limit of the model or the composer."""


@dataclass(frozen=True, slots=True)
class Outcome:
    observation: str = ""
    done: bool = True
    reward: float = 0.0
    """From 0 to 1, for the episode so far."""
    success: bool = False


class Environment(Protocol):
    """Runs one episode, and sets `done` itself at the step limit."""

    async def step(self, action: str) -> Outcome: ...


class Task(Protocol):
    """A multi-turn task also has `max_steps`, so that `latenthive score` runs each answer line as one action."""

    @property
    def id(self) -> str:
        """A hash of the question, so that it identifies the same task in every file."""
        ...

    @property
    def question(self) -> str:
        """The text that the bank embeds and the agents read."""
        ...

    @property
    def instructions(self) -> str:
        """How to answer. Tasks of one kind share it, so it goes early in the prompt. May be empty."""
        ...

    @property
    def gold(self) -> str | None:
        """A correct answer, if the data has one."""
        ...

    def start(self) -> Environment: ...
