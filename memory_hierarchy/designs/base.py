"""The interface of a memory design."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from ...protocols.generation import Message
from ...protocols.latents import ComposerVersion, Latents
from ...protocols.reads import Retrieval
from ...protocols.trajectories import Role, Trajectory
from ..memory import Session
from ..revisions import RepeatPolicy
from .settings import MemorySettings


@dataclass(frozen=True, slots=True)
class DesignContext:
    """The session, settings, model and composer version of one agent's call to a design."""

    session: Session
    settings: MemorySettings
    generate: Callable[[Sequence[Message], int], Awaitable[str]]
    """generate(messages, max_new_tokens) returns the frozen model's greedy reply. Counted as design_tokens."""
    composer: ComposerVersion | None = None
    """The version that the group pinned, if any."""
    on_repeat: RepeatPolicy = "update"
    """For `remember` and `note`. It is "skip" for a training group, which may run again after a failure."""


@dataclass(frozen=True, slots=True)
class MemoryRequest:
    """The task and role of the turn to retrieve memory for."""

    task_id: str
    task: str
    role: Role


@dataclass(frozen=True, slots=True)
class Remembered:
    """The content that is added to the agent's prompt."""

    retrieval: Retrieval | None = None
    exchanges: tuple[tuple[str, str], ...] = ()
    """Past tasks and replies, shown as earlier chat turns."""
    note: str = ""
    """Text shown before the task."""
    latents: Latents | None = None


class Design:
    """The base design, which reads and writes nothing. Subclasses override `read`, `write` or both."""

    trains_composer: bool = False
    """Whether `read` returns the composer's latents, so that a run trains the composer."""

    async def read(self, context: DesignContext, cue: MemoryRequest) -> Remembered:
        return Remembered()

    async def write(self, context: DesignContext, trajectory: Trajectory, sources: Sequence[str]) -> None:
        """Stores a finished trajectory. `sources` holds the ids of the entries that its agents recalled."""
