"""Chart data, independent of rendering."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    """For the legend. A chart's only series may have none."""
    x: Sequence[float | str]
    """Numbers, or the names of categories."""
    y: Sequence[float | None]
    """None leaves a gap."""
    low: Sequence[float | None] = ()
    high: Sequence[float | None] = ()
    """The ends of each point's interval."""
    dashed: bool = False
    """Set for values that were not measured: a prediction or a projection."""

    def __post_init__(self) -> None:
        if len(self.x) != len(self.y) or len(self.low) != len(self.high) or len(self.low) not in (0, len(self.y)):
            raise ValueError(
                f"Series {self.name!r} needs one y for each x, and low and high for all points or none, got "
                f"{len(self.x)} x, {len(self.y)} y, {len(self.low)} low and {len(self.high)} high."
            )


@dataclass(frozen=True, slots=True)
class VerticalLine:
    """A labelled vertical line."""

    x: float
    label: str


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    x: str
    y: str
    """The titles of the axes."""
    series: tuple[Series, ...]
    kind: Literal["line", "bar", "scatter"] = "line"
    log_x: bool = False
    log_y: bool = False
    note: str = ""
    marks: tuple[VerticalLine, ...] = ()
    percent: bool = False
    """Shows y, a fraction, as a percentage."""
