"""What an episode records: enough to train on it, and to replay it from any turn."""

from collections import Counter
from dataclasses import dataclass

from .generation import Completion, Message, Sampling
from .latents import ComposerVersion
from .reads import Retrieval
from .trajectories import Role, Trajectory
from .versions import CausalToken

TurnKey = tuple[str, int]
"""A role's name and its occurrence. Unlike a turn's position, it does not depend on which branch ran first."""


@dataclass(frozen=True, slots=True)
class TurnRequest:
    """A request for one turn of a role."""

    role: Role
    messages: tuple[Message, ...]
    """Without memory."""
    occurrence: int
    """The role's count of earlier turns."""
    parent_tokens: tuple[CausalToken, ...]
    """The causal tokens of the replies that the turn reads."""


@dataclass(frozen=True, slots=True)
class Spoken:
    """The result of one turn."""

    completion: Completion
    retrieval: Retrieval | None
    token: CausalToken
    design_tokens: int
    """Prompt and reply tokens of the design's own model calls."""
    sampling: Sampling
    """With the turn's own seed."""


@dataclass(frozen=True, slots=True)
class Decision:
    """A discrete choice that a team made between turns."""

    name: str
    choice_index: int
    logprob: float | None = None


@dataclass(frozen=True, slots=True)
class Episode:
    trajectory: Trajectory
    turns: tuple[Spoken, ...]
    """In the order of the trajectory's turns."""
    number: int
    """Determines which agents run its turns."""
    started: float
    """Seconds since the epoch."""
    team_name: str = ""
    design_name: str = ""
    seed: int = 0
    sample_index: int = 0
    """With `seed` and the task's id, it determines the seed of every turn."""
    composer_version: ComposerVersion | None = None
    decisions: tuple[Decision, ...] = ()

    @property
    def is_truncated(self) -> bool:
        """Whether it failed after a reply had reached its length limit."""
        return not self.trajectory.success and any(turn.completion.stop_reason == "length" for turn in self.turns)

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(id for turn in self.turns if turn.retrieval for id in turn.retrieval.ids))

    def get_turns_by_key(self, turn_count: int) -> dict[TurnKey, Spoken]:
        """The first `turn_count` turns."""
        occurrences, turns = Counter[str](), {}
        for turn, turn_result in zip(self.trajectory.turns[:turn_count], self.turns, strict=False):
            turns[turn.role, occurrences[turn.role]] = turn_result
            occurrences[turn.role] += 1
        return turns
