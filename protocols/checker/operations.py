"""Pairs a history's events into operations, and rejects malformed events."""

import contextlib
import functools
import gc
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

from .. import history
from ..errors import InputError

NEVER = sys.maxsize
"""The end of an operation whose outcome is unknown."""

BANK_READS = frozenset({"retrieve", "recall"})
RECORD_FUNCTIONS = frozenset({"read", "write", "cas"})
_INSTANT_FUNCTIONS = frozenset({"start", "send", "receive"})
_KEYED_FUNCTIONS = frozenset({"forget", "grant", "revoke", "send", "receive", "clear"})
_TYPES = get_args(history.EventType)
_FUNCTIONS = get_args(history.Function)
_VALUE_TYPES: dict[tuple[str, str], Any] = {
    ("start", "ok"): history.Start,
    ("retrieve", "invoke"): history.Query,
    ("retrieve", "ok"): history.Answer,
    ("recall", "invoke"): history.Query,
    ("recall", "ok"): history.Answer,
    ("remember", "invoke"): list[history.NewEntry],
    ("remember", "ok"): list[history.Position],
    ("forget", "ok"): history.Position | None,
    ("grant", "invoke"): history.Right,
    ("revoke", "invoke"): history.Right,
    ("publish", "invoke"): int | None,
    ("publish", "ok"): int,
}


@dataclass(slots=True, eq=False)
class Operation:
    process: str | int
    f: str
    key: Any
    argument: Any
    level: history.RequestedLevel | None
    start: int
    """Position among the events, as `end` is. `a.end < b.start` means that a really ended before b began."""
    line: int
    start_time: float | None
    local_start_time: float | None
    outcome: str = "info"
    result: Any = None
    end: int = NEVER
    end_line: int | None = None
    end_time: float | None = None
    local_end_time: float | None = None

    def __str__(self) -> str:
        description = f"{self.f} by {format_value(self.process)}"
        if self.end_line in (None, self.line):
            return f"{description} (line {self.line})"
        return f"{description} (lines {self.line}-{self.end_line})"


def format_value(value: Any) -> str:
    """A value from the file, short and with control characters escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def make_line_error(line: int | None, problem: str) -> InputError:
    return InputError(f"line {line}: {problem}")


def pair_events(events: Iterable[history.Event]) -> list[Operation]:
    """The operations, in the order of their invocation."""
    operations: list[Operation] = []
    in_flight: dict[tuple[Any, Any], Operation] = {}
    for position, event in enumerate(events):
        line = event.get("line", position + 1)
        _validate_event(event, line)
        process, f, event_type, value = event["process"], event["f"], event["type"], event.get("value")
        operation_key = (process, event.get("op"))
        op = (
            in_flight.pop(operation_key, None)
            if event_type == "invoke" or f not in _INSTANT_FUNCTIONS or _is_in_flight(in_flight, operation_key, f)
            else None
        )
        if event_type == "invoke" and op is not None:
            raise make_line_error(line, f"the {op} is still in flight. Complete it first, or give each its own `op`.")
        if op is None:
            if event_type != "invoke" and f not in _INSTANT_FUNCTIONS:
                raise make_line_error(
                    line, f"this {event_type} completes nothing: process {format_value(process)} has no such invoke."
                )
            key = event.get("key")
            if f in _KEYED_FUNCTIONS and type(key) is not str and (f == "clear" or type(key) is not int):
                raise make_line_error(line, f"a {f} needs a `key` that is a string.")
            if f == "cas" and not (type(value) is list and len(value) == 2):
                raise make_line_error(line, f"the value of a cas must be [expected, new], not {format_value(value)}.")
            op = Operation(
                process, f, key, value, event.get("level"), position, line, event.get("time"), event.get("local")
            )
            operations.append(op)
        if event_type == "invoke":
            in_flight[operation_key] = op
            continue
        if op.f != f or event.get("key") not in (None, op.key):
            raise make_line_error(line, f"its `f` or `key` differs from that of the {op}, which it completes.")
        op.outcome, op.end_line = event_type, line
        if event_type == "ok":
            op.result, op.end, op.end_time, op.local_end_time = value, position, event.get("time"), event.get("local")
            if f == "remember" and len(op.result) != len(op.argument):
                raise make_line_error(line, f"the {op} needs one position for each of its {len(op.argument)} entries.")
    return operations


def _is_in_flight(in_flight: dict[tuple[Any, Any], Operation], operation_key: tuple[Any, Any], f: str) -> bool:
    return operation_key in in_flight and in_flight[operation_key].f == f


def _validate_event(event: Any, line: int) -> None:
    if event.get("format", history.FORMAT) != history.FORMAT:
        raise make_line_error(
            line, f"this is history format {format_value(event['format'])}; this version reads {history.FORMAT}."
        )
    for field, allowed_values in (("type", _TYPES), ("f", _FUNCTIONS)):
        if event.get(field) not in allowed_values:
            raise make_line_error(
                line, f"`{field}` is {format_value(event.get(field))}. Use one of {', '.join(allowed_values)}."
            )
    if type(event.get("process")) not in (str, int) or type(event.get("op", 0)) not in (str, int):
        raise make_line_error(line, "`process` is required, and it and `op` must be strings or integers.")
    for field in ("time", "local"):
        seconds = event.get(field, 0.0)
        if type(seconds) not in (float, int) or not -math.inf < seconds < sys.float_info.max:
            raise make_line_error(line, f"`{field}` must be a number of seconds, not {format_value(seconds)}.")
    if "value" not in event and (event["f"], event["type"]) in (("write", "invoke"), ("read", "ok")):
        raise make_line_error(line, "this event needs a `value`, even if that is null.")
    if value_type := _VALUE_TYPES.get((event["f"], event["type"])):
        _validate_field(value_type, event.get("value"), "value", line)
    if event.get("level") is not None:
        _validate_field(history.RequestedLevel, event["level"], "level", line)


@functools.cache
def _get_validator(value_type: Any) -> Callable[..., Any]:
    # Imported late: a plain register history is checked in less time than pydantic takes to load.
    from pydantic import TypeAdapter

    return TypeAdapter(value_type).validator.validate_python


def _validate_field(value_type: Any, value: Any, field: str, line: int) -> None:
    try:
        _get_validator(value_type)(value, strict=True)
    except ValueError as error:
        from pydantic import ValidationError

        assert isinstance(error, ValidationError)
        first_error = error.errors()[0]
        raise make_line_error(
            line, f"`{'.'.join(map(str, (field, *first_error['loc'])))}`: {first_error['msg']}."
        ) from None


@contextlib.contextmanager
def pause_gc() -> Iterator[None]:
    """Disables garbage collection: a history has millions of live objects, and scanning them doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
