"""Selects the consistency level of each read, and checks its lag against that level."""

from dataclasses import dataclass
from typing import get_args

from ..errors import InputError
from ..history import LevelName, RequestedLevel
from .operations import Operation, make_line_error
from .verdict import Findings

# For reads that recorded no bound, when the check is given none. They equal the defaults of a run.
BOUND_SECONDS = 1.0
CONVERGE_SECONDS = 10.0

_STRONG: RequestedLevel = {"name": "strong"}


@dataclass(frozen=True, slots=True)
class Lag:
    """A read that misses writes acknowledged before it began."""

    read: Operation
    description: str
    """What it returned, as words that follow the read in a sentence."""
    missed_write: Operation
    """The first of those writes to be acknowledged."""
    versions: int
    last_write: Operation
    """The last write of any kind to be acknowledged before the read."""
    source: Operation | None = None
    """The write whose value it returned."""


def get_seconds_between(write: Operation, read: Operation) -> float | None:
    return None if write.end_time is None or read.start_time is None else max(read.start_time - write.end_time, 0.0)


@dataclass(frozen=True, slots=True)
class CheckPolicy:
    """The caller's level and bounds. A field that is None comes from each read's recorded level."""

    level: str | None
    versions: int | None
    seconds: float | None

    def __post_init__(self) -> None:
        if self.level not in (None, *get_args(LevelName)):
            raise InputError(f"There is no level {self.level!r}. Use one of {', '.join(get_args(LevelName))}.")
        if not all(bound is None or bound >= 0 for bound in (self.versions, self.seconds)):
            raise InputError("The bounds `versions` and `seconds` must be 0 or more.")

    def get_level(self, read: Operation) -> str:
        return "strong" if read.f == "cas" else self.level or (read.level or _STRONG)["name"]

    def get_bounds(self, read: Operation) -> tuple[int | None, float | None]:
        if self.versions is not None or self.seconds is not None:
            return self.versions, self.seconds
        recorded_level = read.level if read.level and read.level["name"] == "bounded" else _STRONG
        bounds = recorded_level.get("versions"), recorded_level.get("seconds")
        return (None, BOUND_SECONDS) if bounds == (None, None) else bounds

    def get_converge_seconds(self, read: Operation) -> float:
        recorded_level = read.level if read.level and read.level["name"] in ("causal", "eventual") else _STRONG
        return next(
            seconds
            for seconds in (self.seconds, recorded_level.get("seconds"), CONVERGE_SECONDS)
            if seconds is not None
        )

    def check_lag(self, lag: Lag, findings: Findings) -> None:
        """Skips causal reads, which have no bound on lag."""
        read, level = lag.read, self.get_level(lag.read)
        if level == "causal":
            return
        message = f"The {read} {lag.description}, but the {lag.missed_write} had been acknowledged before it began."
        evidence = (lag.missed_write, lag.source)
        if level == "strong":
            findings.add("stale-read", read, message, *evidence)
        elif level == "bounded":
            versions, seconds = self.get_bounds(read)
            age = get_seconds_between(lag.missed_write, read)
            if seconds is not None and age is None:
                raise make_line_error(
                    read.line, "this read is stale, and a bound in seconds needs `time`. Give --versions alone."
                )
            if versions is not None and lag.versions > versions:
                message += f" It is {lag.versions} versions behind, and the bound is {versions}."
                findings.add("too-many-versions", read, message, *evidence)
            elif seconds is not None and age is not None and age > seconds:
                findings.add(
                    "too-old", read, f"{message} That was {age:.6g} s before; the bound is {seconds:g} s.", *evidence
                )
        else:
            converge_seconds = self.get_converge_seconds(read)
            idle_seconds = get_seconds_between(lag.last_write, read)
            if idle_seconds is not None and idle_seconds > converge_seconds:
                message += f" Writes had stopped {idle_seconds:.6g} s before, "
                message += f"and reads must converge in {converge_seconds:g} s."
                findings.add("not-converged", read, message, lag.last_write, *evidence)
