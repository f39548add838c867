"""A team's finished episode, as the bank stores it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Role:
    name: str
    profile: str
    """One short line that conditions the composer."""
    instructions: str = ""
    """The system prompt."""
    answers: bool = True
    """Whether its reply is an answer to the task, so that it can be trained on demonstrations."""


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    reply: str
    step: int = 0
    """The environment step that the turn belongs to."""
    parents: tuple[int, ...] = ()
    """Indices of the earlier turns that it read."""


@dataclass(frozen=True, slots=True)
class Trajectory:
    task_id: str
    task: str
    answer: str
    reward: float = 1.0
    success: bool = True
    turns: tuple[Turn, ...] = ()
    """Empty for a demonstration."""
    observations: tuple[str, ...] = ()
    """The environment's observation after each step."""

    def get_reply(self, role: Role | str) -> str:
        """The part that a role recalls: its own last turn, or else the final answer.

        Of a success, a `Role` that answers recalls the graded answer, since its own turn may have been corrected.
        """
        if isinstance(role, Role) and role.answers and self.success:
            return self.answer
        name = role.name if isinstance(role, Role) else role
        return next((turn.reply for turn in reversed(self.turns) if turn.role == name), self.answer)
