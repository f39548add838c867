"""The entries that the bank stores."""

from dataclasses import dataclass
from typing import Literal

from .trajectories import Trajectory

SUCCESSES = "successes"
FAILURES = "failures"

Origin = Literal["original", "demonstration", "reflection"]
ORIGINS: tuple[Origin, ...] = ("original", "demonstration", "reflection")


@dataclass(frozen=True, slots=True)
class Provenance:
    writer: str
    role: str
    time: float
    """Seconds since the epoch, on the writer's clock."""
    sources: tuple[str, ...] = ()
    """Ids of the entries that the writer used."""
    origin: Origin = "original"

    @property
    def derived_from(self) -> tuple[str, ...]:
        """Ids of the entries whose removal cascades to this one: a reflection's sources, but not a trajectory's."""
        return self.sources if self.origin == "reflection" else ()


@dataclass(frozen=True, slots=True)
class Entry:
    id: str
    """A hash of the content, without the writer or the time. See `codec.compute_entry_id`."""
    namespace: str
    shelf: str
    key: str
    """The text that is embedded."""
    task_id: str
    """Searches see only the newest entry of a task on a shelf. Entries without a task never replace each other."""
    trajectory: Trajectory | None
    text: str
    provenance: Provenance
    expires: float | None = None
    """Seconds since the epoch."""

    def is_expired(self, now: float) -> bool:
        return self.expires is not None and self.expires <= now


def get_shelf(trajectory: Trajectory) -> str:
    return SUCCESSES if trajectory.success else FAILURES
