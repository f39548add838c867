"""A history as the report shows it: the checker's verdict, a timeline, and the latency of reads."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...protocols.checker import Anomaly, Verdict, check
from ...protocols.checker.operations import BANK_READS
from ...protocols.history import Event

MAX_TIMELINE_POINTS = 3000
"""Applies to reads and to writes separately."""
MAX_TIMELINE_LANES = 24
MAX_EXPLAINED_PER_KIND = 100
_READS = BANK_READS | {"read"}
_MESSAGES = {"start", "send", "receive"}


class TimelinePoint(NamedTuple):
    start_time: float
    end_time: float | None
    lane: int
    label: str


@dataclass(frozen=True, slots=True)
class ExplainedAnomaly:
    kind: str
    message: str
    culprit: TimelinePoint
    witness: list[TimelinePoint]


@dataclass(frozen=True, slots=True)
class Timeline:
    unit: Literal["Seconds", "Line of the history"]
    lanes: list[str]
    reads: list[TimelinePoint]
    writes: list[TimelinePoint]
    read_count: int
    write_count: int
    faulty: list[tuple[float, int]]
    """The time and lane of every operation that has an anomaly."""
    explained: list[ExplainedAnomaly]


@dataclass(frozen=True, slots=True)
class HistoryAnalysis:
    verdict: Verdict
    timeline: Timeline
    latencies: dict[str, list[float]]
    """Seconds, by the tier that served the read."""


def analyse_history(events: Sequence[Event]) -> HistoryAnalysis:
    verdict = check(events, limit=None)
    operations = _OperationIndex(events)
    return HistoryAnalysis(verdict, _build_timeline(operations, verdict.anomalies), operations.compute_latencies())


class _OperationIndex:
    """Events by line number. Skips validation, which the checker has done and which dominates `pair_events`."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.has_timestamps = all("time" in event for event in events)
        self.start_events: dict[int, Event] = {}
        self.end_events: dict[int, tuple[int, Event]] = {}
        in_flight = {}
        for line_number, event in enumerate(events, 1):
            line, name = event.get("line", line_number), (event["process"], event.get("op"))
            if event["type"] == "invoke":
                self.start_events[line], in_flight[name] = event, line
            elif event["f"] in _MESSAGES:
                self.start_events[line], self.end_events[line] = event, (line, event)
            else:
                self.end_events[in_flight.pop(name)] = line, event

    def get_time(self, line: int, event: Event) -> float:
        return round(event.get("time", 0.0), 6) if self.has_timestamps else line

    def get_tier(self, line: int) -> str | None:
        _, end = self.end_events.get(line, (None, None))
        return end.get("value", {}).get("tier") if end and end["type"] == "ok" and end["f"] in BANK_READS else None

    def compute_latencies(self) -> dict[str, list[float]]:
        by_tier = defaultdict(list)
        for line, (_, end) in self.end_events.items() if self.has_timestamps else ():
            if tier := self.get_tier(line):
                # Reference times are widened across hosts; the process's own clock is exact.
                clock = "local" if "local" in end else "time"
                by_tier[tier].append(end.get(clock, 0.0) - self.start_events[line].get(clock, 0.0))
        return dict(by_tier)

    def format_label(self, line: int) -> str:
        start, (_, end) = self.start_events[line], self.end_events.get(line, (None, None))
        outcome = {"ok": "", "fail": ", failed"}.get(end["type"] if end else "info", ", outcome unknown")
        tier = self.get_tier(line)
        return f"{start['f']}{f' from {tier:.20}' if tier else ''}{outcome}, line {line}"


def _build_timeline(operations: _OperationIndex, anomalies: Sequence[Anomaly]) -> Timeline:
    lanes, lane_by_session = _assign_lanes(Counter(event["process"] for event in operations.start_events.values()))

    def get_coordinates(line: int) -> tuple[float, int]:
        return operations.get_time(line, operations.start_events[line]), lane_by_session[
            operations.start_events[line]["process"]
        ]

    def build_point(line: int) -> TimelinePoint:
        start_time, lane = get_coordinates(line)
        return TimelinePoint(
            start_time,
            operations.get_time(*operations.end_events[line]) if line in operations.end_events else None,
            lane,
            operations.format_label(line),
        )

    def sample_points(lines: list[int]) -> list[TimelinePoint]:
        # A random sample: taking every n-th could drop whole lanes when agents alternate.
        return [
            build_point(line) for line in sorted(random.Random(0).sample(lines, min(len(lines), MAX_TIMELINE_POINTS)))
        ]

    reads = [line for line, event in operations.start_events.items() if event["f"] in _READS]
    writes = [
        line
        for line, event in operations.start_events.items()
        if event["f"] not in _READS and event["f"] not in _MESSAGES
    ]
    kind_counts, explained = Counter(), []
    for anomaly in anomalies:
        kind_counts[anomaly.kind] += 1
        if kind_counts[anomaly.kind] <= MAX_EXPLAINED_PER_KIND:
            witness = [
                build_point(line)
                for line in anomaly.witness
                if line in operations.start_events and line != anomaly.line
            ]
            explained.append(ExplainedAnomaly(anomaly.kind, anomaly.message, build_point(anomaly.line), witness))
    faulty = [get_coordinates(line) for line in dict.fromkeys(anomaly.line for anomaly in anomalies)]
    unit = "Seconds" if operations.has_timestamps else "Line of the history"
    return Timeline(
        unit, lanes, sample_points(reads), sample_points(writes), len(reads), len(writes), faulty, explained
    )


def _assign_lanes(sessions: Counter[str | int]) -> tuple[list[str], dict[str | int, int]]:
    """A lane for each principal, whose sessions are named `principal@...`. The least active share the last lane."""
    principals = {session: str(session).rsplit("@", 1)[0] for session in sessions}
    operation_counts = Counter()
    for session, count in sessions.items():
        operation_counts[principals[session]] += count
    capacity = MAX_TIMELINE_LANES if len(operation_counts) <= MAX_TIMELINE_LANES else MAX_TIMELINE_LANES - 1
    lane_names = sorted(
        (name for name, _ in operation_counts.most_common(capacity)),
        key=lambda name: (len(name) * name.isdigit(), name),
    )
    lane_indices = {name: index for index, name in enumerate(lane_names)}
    overflow_lanes = [f"{len(operation_counts) - capacity:,} others"] if len(operation_counts) > capacity else []
    return lane_names + overflow_lanes, {
        session: lane_indices.get(name, len(lane_names)) for session, name in principals.items()
    }
