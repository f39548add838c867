"""The consistency levels, as data. docs/consistency.md gives the guarantees of each."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from .settings import Settings

Level = Literal["strong", "bounded", "causal", "eventual"]
LEVELS: tuple[Level, ...] = ("strong", "bounded", "causal", "eventual")


@dataclass(frozen=True, slots=True)
class Rule:
    """A level's freshness requirements. Every level also applies the invalidations that have been received."""

    seconds: float
    """The result covers the bank's head as it was at most this long before the read began."""
    versions: int | None = None
    """If set, it lacks at most this many of the changes made before the read began."""
    session: bool = False
    """Whether it covers the session's token."""


class ConsistencySettings(Settings):
    level: Level = "strong"
    """The level of reads that name none: strong, bounded, causal or eventual."""
    max_seconds: float = Field(default=1.0, ge=0, le=86_400)
    """At bounded, a read reflects every write acknowledged more than this long before it began."""
    max_versions: int | None = Field(default=None, ge=0, le=1_000_000_000)
    """At bounded, a read also misses at most this many changes; each read then asks the bank for its version."""
    converge_seconds: float = Field(default=10.0, gt=0, le=86_400)
    """At causal and eventual, the longest that a lost invalidation leaves a cached search stale."""

    def rules(self) -> dict[Level, Rule]:
        return {
            "strong": Rule(seconds=0.0),
            "bounded": Rule(seconds=self.max_seconds, versions=self.max_versions),
            "causal": Rule(seconds=self.converge_seconds, session=True),
            "eventual": Rule(seconds=self.converge_seconds),
        }
