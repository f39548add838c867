"""The `tasks` section of the config."""

from typing import Literal

from pydantic import Field

from ...protocols.settings import Settings


class SandboxSettings(Settings):
    seconds: float | None = Field(default=None, gt=0, le=3600)
    """Wall-clock time for one answer's tests. Unset: 10, or four times what the reference solution takes if more."""
    memory_mb: int = Field(default=2048, ge=64, le=1 << 20)
    """Memory for one answer, all its processes together."""
    processes: int = Field(default=64, ge=1, le=4096)
    """Processes and threads that one answer may have at once."""
    output_kb: int = Field(default=1024, ge=1, le=1 << 20)
    """What one answer may print before it is stopped."""
    disk_mb: int = Field(default=256, ge=1, le=1 << 16)
    """Size of the scratch directory, a tmpfs."""
    concurrency: int | None = Field(default=None, ge=1, le=1024)
    """Answers that one node grades at once. Unset: one per core."""


class TaskSettings(Settings):
    kind: str = Field(default="auto", min_length=1, max_length=500)
    """`auto`, `questions`, `humaneval`, `bigcodebench`, `kodcode`, `pddl`, or your own loader as `module:function`."""
    question_column: str | None = Field(default=None, min_length=1, max_length=500)
    """The column of questions, if its name is not a usual one."""
    answer_column: str | None = Field(default=None, min_length=1, max_length=500)
    """The column of correct answers, if its name is not a usual one."""
    context_columns: tuple[str, ...] | None = Field(default=None, max_length=64)
    """Columns that are shown with the question. Unset: `context`, `passage`, `input` and other usual ones."""
    match: Literal["exact", "contains"] = "exact"
    """`exact` ignores case and sentence punctuation, and compares numbers by value;

    `contains` also accepts an answer anywhere in the reply's first line.
    """
    instructions: str | None = Field(default=None, max_length=10_000)
    """How to answer a question, as the agents are told. Unset: nothing, or one line for yes-or-no questions."""
    corpus: str | None = Field(default=None, min_length=1, max_length=4096)
    """A file of passages. If set, agents may search it before they answer a question."""
    max_steps: int | None = Field(default=None, ge=1, le=10_000)
    """Actions in one episode of a multi-turn task. Unset: 5 with search; for PDDL 30, or 10 per goal fact if more."""
    sandbox: SandboxSettings = Field(default_factory=SandboxSettings)
    """Limits on the code that agents write."""
