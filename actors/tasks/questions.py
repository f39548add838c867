"""Questions with known answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...protocols.errors import InputError
from .base import Environment, Outcome, task_id
from .matching import MatchMode, is_correct


@dataclass(frozen=True, slots=True)
class Question:
    """A single-turn task: `Question("Capital of Peru?", "Lima")`."""

    question: str
    answers: Sequence[str]
    """Every correct answer, the canonical one first. A single string is one answer."""
    instructions: str = ""
    match: MatchMode = "exact"

    def __post_init__(self) -> None:
        answers = (self.answers,) if isinstance(self.answers, str) else tuple(self.answers)
        if not answers:
            raise InputError(f"The question {self.question[:80]!r} needs at least one answer.")
        object.__setattr__(self, "answers", answers)

    @property
    def id(self) -> str:
        return task_id(self.question)

    @property
    def gold(self) -> str:
        return self.answers[0]

    def start(self) -> Environment:
        return self  # A single-turn task has no state.

    async def step(self, action: str) -> Outcome:
        success = is_correct(action, self.answers, self.match)
        return Outcome(reward=float(success), success=success)
