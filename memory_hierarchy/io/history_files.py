"""Records a history from many processes, merges their parts into one file, and reads such a file."""

import bisect
import contextlib
import functools
import itertools
import math
import os
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from ...protocols.errors import InputError, ServiceError
from ...protocols.history import FORMAT, Event, EventType, Function, RequestedLevel

MAX_CLOCK_DRIFT = 1e-3
"""The assumed maximum rate difference between two hosts' clocks. NTP slews each by at most half of this."""


class ClockReading(NamedTuple):
    clock: str
    seconds: float


@functools.cache
def _get_clock_name() -> str:
    """Equal for the processes that share a monotonic clock: those of one boot of one host."""
    boot_id_path, time_offsets_path = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/timens_offsets")
    identifiers = [" ".join(path.read_text().split()) for path in (boot_id_path, time_offsets_path) if path.exists()]
    return " ".join([socket.gethostname(), *identifiers])


def read_clock() -> ClockReading:
    """The reference host's response to `Recorder.align`."""
    return ClockReading(_get_clock_name(), time.monotonic())


class Invocation(NamedTuple):
    process: str
    f: Function
    op: str


class Recorder:
    """Writes one process's part of a history to a separate file in the directory `folder`.

    Call `invoke` before an operation reads any state, and `ok` once its result is final. Writes are unbuffered, so
    killing the process loses no event, and leaves its operations in flight with unknown outcomes.
    """

    def __init__(self, folder: Path | str, clock: Callable[[], ClockReading] = read_clock) -> None:
        self._name = uuid.uuid4().hex[:10]
        self._clock = clock
        self._op_counter = itertools.count()
        self.path = Path(folder) / f"{self._name}.part"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(self.path, "ab", buffering=0, opener=_open_private)  # noqa: SIM115
        except OSError as error:
            raise ServiceError(f"Cannot record a history in {folder}: {error.strerror}.") from error
        self._append_record({"format": FORMAT, "clock": clock().clock})

    def invoke(
        self, process: str, f: Function, key: Any = None, value: Any = None, level: RequestedLevel | None = None
    ) -> Invocation:
        call = Invocation(process, f, f"{self._name}:{next(self._op_counter)}")
        event: Event = {"process": process, "type": "invoke", "f": f, "key": key, "value": value, "op": call.op}
        if level is not None:
            event["level"] = level
        self._record_event(event)
        return call

    def ok(self, call: Invocation, value: Any = None) -> None:
        self._record_completion(call, "ok", value)

    def fail(self, call: Invocation, reason: str | None = None) -> None:
        """The operation certainly took no effect."""
        self._record_completion(call, "fail", reason)

    def info(self, call: Invocation, reason: str | None = None) -> None:
        """The operation may have taken effect, or may yet."""
        self._record_completion(call, "info", reason)

    def note(self, process: str, f: Function, key: Any = None, value: Any = None) -> None:
        """Records an instantaneous operation: `start`, `send` or `receive`."""
        self._record_event({"process": process, "type": "ok", "f": f, "key": key, "value": value})

    async def align(self, ask: Callable[[], Awaitable[tuple[str, float]]]) -> None:
        """Records a handshake between this clock and the reference clock, whose `read_clock()` is fetched by `ask`.

        A run on several hosts calls this at the start and then about once a second.
        """
        send_time = self._clock().seconds
        reference, seconds = await ask()
        self._append_record({"reference": reference, "handshake": [send_time, seconds, self._clock().seconds]})

    def close(self) -> None:
        self._file.close()

    def _record_completion(self, call: Invocation, outcome: EventType, value: Any) -> None:
        self._record_event({"process": call.process, "type": outcome, "f": call.f, "value": value, "op": call.op})

    def _record_event(self, event: Event) -> None:
        event["time"] = self._clock().seconds
        self._append_record(event)

    def _append_record(self, record: object) -> None:
        line = to_json(record, bytes_mode="base64", inf_nan_mode="strings") + b"\n"
        written_count = 0
        try:
            while written_count < len(line):
                written_count += self._file.write(line[written_count:])
        except OSError as error:
            # A full disk may recover, and the next record would then continue this partial line.
            with contextlib.suppress(OSError):
                self._file.truncate(self.path.stat().st_size - written_count)
            raise ServiceError(f"Cannot record to {self.path}: {error.strerror}. Check the disk.") from error


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@dataclass(frozen=True, slots=True)
class _Handshake:
    """The reference clock read `reference` at some moment from `send_time` to `received` on the local one."""

    send_time: float
    reference_time: float
    receive_time: float


class _Alignment:
    """Bounds on the reference time of a local time, from the handshakes on either side of it."""

    def __init__(self, handshakes: Sequence[_Handshake]) -> None:
        self._by_sent = sorted(handshakes, key=lambda handshake: handshake.send_time)
        self._by_received = sorted(handshakes, key=lambda handshake: handshake.receive_time)
        within_drift_bound = all(
            (later.send_time - earlier.receive_time) * (1 - MAX_CLOCK_DRIFT)
            <= later.reference_time - earlier.reference_time
            <= (later.receive_time - earlier.send_time) * (1 + MAX_CLOCK_DRIFT)
            for earlier, later in itertools.pairwise(self._by_sent)
            if earlier.receive_time <= later.send_time
        )
        # If the handshakes violate the drift bound, assume only that the clock is monotonic.
        self._min_rate, self._max_rate = (
            (1 - MAX_CLOCK_DRIFT, 1 + MAX_CLOCK_DRIFT) if within_drift_bound else (0.0, math.inf)
        )

    def get_lower_bound(self, local: float) -> float:
        index = bisect.bisect_right(self._by_received, local, key=lambda handshake: handshake.receive_time)
        return max(
            handshake.reference_time
            + (local - handshake.receive_time) * (self._min_rate if local >= handshake.receive_time else self._max_rate)
            for handshake in self._by_received[max(index - 1, 0) : index + 1]
        )

    def get_upper_bound(self, local: float) -> float:
        index = bisect.bisect_left(self._by_sent, local, key=lambda handshake: handshake.send_time)
        return min(
            handshake.reference_time
            + (local - handshake.send_time) * (self._min_rate if local <= handshake.send_time else self._max_rate)
            for handshake in self._by_sent[max(index - 1, 0) : index + 1]
        )


def merge(folder: Path | str, out: Path | str) -> list[Event]:
    """Writes the parts in `folder` as one history, and returns its events. Merge once the recorders are idle."""
    events: dict[str, list[Event]] = {}
    handshakes: dict[str, list[_Handshake]] = {}
    references: set[str] = set()
    for path in sorted(Path(folder).glob("*.part")):
        # Text after the last newline was truncated by a kill or a full disk, before its operation continued.
        try:
            records = [from_json(line) for line in path.read_bytes().split(b"\n")[:-1]]
        except ValueError:
            raise InputError(f"{path} is damaged, as by a power failure. Delete its directory to discard it.") from None
        if not records:
            continue
        if records[0].get("format") != FORMAT:
            raise InputError(f"{path} is not in history format {FORMAT}. Merge it with the version that wrote it.")
        clock = records[0]["clock"]
        for record in records[1:]:
            if "handshake" in record:
                references.add(record["reference"])
                handshakes.setdefault(clock, []).append(_Handshake(*record["handshake"]))
            else:
                events.setdefault(clock, []).append(record)

    references = references or set(events)
    if len(references) > 1 or set(events) - references - set(handshakes):
        raise InputError(
            f"The parts in {folder} come from clocks that were not aligned to one reference. Record each run in a "
            "separate directory, and on several hosts call Recorder.align in every process."
        )
    for clock in set(events) - references:
        alignment = _Alignment(handshakes[clock])
        for event in events[clock]:
            event["local"] = local = _get_time(event)
            # Alignment only widens an operation's interval, so every order in the file is a real-time order.
            event["time"] = (
                alignment.get_lower_bound(local) if event["type"] == "invoke" else alignment.get_upper_bound(local)
            )

    # Equal times prove no order, so invocations go first.
    merged_events = sorted(
        itertools.chain(*events.values()), key=lambda event: (_get_time(event), event["type"] != "invoke")
    )
    finite_times = [seconds for seconds in map(_get_time, merged_events) if math.isfinite(seconds)] or [0.0]
    for event in merged_events:
        event["time"] = round(min(max(_get_time(event), finite_times[0]), finite_times[-1]) - finite_times[0], 7)
    if merged_events:
        merged_events[0]["format"] = FORMAT
    write_history(out, merged_events)
    return merged_events


def _get_time(event: Event) -> float:
    return event.get("time", 0.0)


def write_history(path: Path | str, events: Sequence[Event]) -> None:
    temporary_path = Path(f"{path}.tmp")
    try:
        with open(temporary_path, "wb", opener=_open_private) as file:
            file.writelines(to_json(event) + b"\n" for event in events)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        raise ServiceError(f"Cannot write {path}: {error.strerror}.") from error


def read_history(path: Path | str) -> list[Event]:
    """The events of a file. The checker validates their fields, and also reports line numbers."""
    events: list[Any] = []
    try:
        with open(path, encoding="utf-8-sig") as file:
            for line_number, line in enumerate(file, 1):
                if line.isspace():
                    continue
                try:
                    event = from_json(line, allow_inf_nan=False)
                except ValueError as error:
                    cause = str(error).split(" at line ")[0]
                    raise InputError(
                        f"{path}, line {line_number}: {cause}. Each line must be one JSON object."
                    ) from None
                if not isinstance(event, dict):
                    raise InputError(f"{path}, line {line_number}: each line must be one JSON object.")
                if "line" in event or line_number != len(events) + 1:
                    event["line"] = line_number
                events.append(event)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return events
