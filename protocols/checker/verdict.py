"""The result records of a check, and its CPU budget."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from .operations import Operation

Kind = Literal[
    # At every level.
    "never-written", "forgotten-entry", "revoked-entry", "out-of-scope", "wrong-composer", "future-version",
    "omitted-entry", "superseded-entry", "not-linearizable",
    # strong
    "stale-read",
    # bounded
    "too-many-versions", "too-old",
    # causal
    "read-your-writes", "monotonic-reads", "missed-dependency",
    # eventual
    "not-converged",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Anomaly:
    kind: Kind
    line: int
    """Where the offending operation is invoked."""
    witness: tuple[int, ...]
    """The lines that show it."""
    message: str


@dataclass(frozen=True, slots=True)
class Verdict:
    ok: bool | None
    """None if the budget ran out before any anomaly was found."""
    level: str
    operations: int
    anomalies: tuple[Anomaly, ...]
    """The first of each kind, in file order."""
    counts: dict[str, int]
    """How many there are of each kind."""
    undecided: tuple[str, ...]
    """What could not be decided, in sentences."""


class Findings:
    def __init__(self, limit: int | None) -> None:
        self.anomalies: list[Anomaly] = []
        self.counts: Counter[str] = Counter()
        self.undecided: list[str] = []
        self._limit = limit

    def add(self, kind: Kind, failing_op: Operation, message: str, *evidence: Operation | None) -> None:
        self.counts[kind] += 1
        if self._limit is None or self.counts[kind] <= self._limit:
            lines = {line for op in (failing_op, *evidence) if op for line in (op.line, op.end_line) if line}
            self.anomalies.append(Anomaly(kind, failing_op.line, tuple(sorted(lines)), message))


class SearchLimitError(Exception):
    """A search reached a limit, which the message names."""


class Budget:
    """CPU seconds for the searches. The passes that take linear time always run to their end."""

    _STEPS_PER_CLOCK_CHECK = 2048

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.process_time() + seconds
        self._step_count = 0

    def consume_step(self) -> None:
        if self._step_count % self._STEPS_PER_CLOCK_CHECK == 0 and time.process_time() >= self._deadline:
            raise SearchLimitError(f"the budget of {self._seconds:g} s ran out")
        self._step_count += 1
