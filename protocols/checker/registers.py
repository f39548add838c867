"""Key-value records as registers: the value that each operation expects, and the value that it writes."""

import bisect
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .operations import NEVER, RECORD_FUNCTIONS, Operation, format_value
from .prefix_maximum import PrefixMaximum, build_last_end_index
from .promises import Lag

_UNKNOWN = object()


@dataclass(frozen=True, slots=True, eq=False)
class Access:
    op: Operation
    expected_value: int | None
    """None for a write."""
    new_value: int | None
    """None for a read."""


def _canonicalize_value(value: Any) -> Any:
    # In Python true equals 1, and containers have no hash.
    return (json.dumps(value, sort_keys=True),) if isinstance(value, bool | list | dict) else value


class Register:
    def __init__(self, key: Any, initial: Any, operations: list[Operation]) -> None:
        self.key = key
        self.values: list[Any] = []
        """Elsewhere a value is represented by its index in this list."""
        self._value_indices: dict[Any, int] = {}
        self.accesses = [self._build_access(op) for op in operations]
        self.writers: dict[int, list[Operation]] = defaultdict(list)
        """For each value, the operations that wrote or may write it, in order of invocation."""
        for access in self.accesses:
            if access.new_value is not None:
                self.writers[access.new_value].append(access.op)
        self._sources = {value: build_last_end_index(ops) for value, ops in self.writers.items()}
        self._acknowledged = [op for op in operations if op.f != "read" and op.outcome == "ok"]
        self._starts = [op.start for op in operations if op.f != "read"]
        self.last_write = PrefixMaximum(self._acknowledged, lambda op: op.end, lambda op: op.end)
        self.initial_values = self._infer_initial_values() if initial is _UNKNOWN else {self._intern_value(initial)}
        """The values that it may have started with."""

    def _infer_initial_values(self) -> set[int]:
        first_write_end = min((op.end for op in self._acknowledged), default=NEVER)
        early_values = [
            a.expected_value for a in self.accesses if a.expected_value is not None and a.op.start < first_write_end
        ]
        unwritten_values = [value for read, value in self.iter_observers() if self.find_source(read, value) is None]
        return set(unwritten_values[:1] or early_values or [self._intern_value(None)])

    def _build_access(self, op: Operation) -> Access:
        if op.f == "read":
            return Access(op, self._intern_value(op.result), None)
        if op.f != "cas":
            return Access(op, None, self._intern_value(op.argument if op.f == "write" else None))
        return Access(op, self._intern_value(op.argument[0]), self._intern_value(op.argument[1]))

    def _intern_value(self, value: Any) -> int:
        index = self._value_indices.setdefault(_canonicalize_value(value), len(self.values))
        if index == len(self.values):
            self.values.append(value)
        return index

    def iter_observers(self) -> Iterator[tuple[Operation, int]]:
        """The reads and the successful compare-and-sets, with the value that each found."""
        return (
            (a.op, a.expected_value) for a in self.accesses if a.expected_value is not None and a.op.outcome == "ok"
        )

    def find_source(self, read: Operation, value: int) -> Operation | None:
        """Of the writes of `value` that the read may have seen, the one that can take effect latest."""
        return self._sources[value].get_max_before(read.end) if value in self._sources else None

    def find_unique_source(self, read: Operation, value: int) -> Operation | None:
        writers = [op for op in self.writers.get(value, [])[:2] if op.start < read.end]
        return writers[0] if len(writers) == 1 and value not in self.initial_values else None

    def has_write_between(self, low: int, high: int) -> bool:
        """Whether any write began between two positions."""
        index = bisect.bisect_right(self._starts, low)
        return index < len(self._starts) and self._starts[index] < high

    def describe_read(self, value: int) -> str:
        return f"found {format_value(self.values[value])} in {format_value(self.key)}"

    def compute_lags(self) -> Iterator[Lag]:
        """The observers whose value was certainly overwritten before they began, however the writes are ordered."""
        first_after = PrefixMaximum(self._acknowledged, lambda op: -op.start, lambda op: -op.end)
        pending_writes = sorted(self._acknowledged, key=lambda op: -op.end)
        starts: list[int] = []
        for read, value in self.iter_observers():
            while pending_writes and pending_writes[-1].end < read.start:
                bisect.insort(starts, pending_writes.pop().start)
            source = self.find_source(read, value)
            if source is None and value not in self.initial_values:
                continue
            write_position = source.end if source else -1
            missed_write = first_after.get_max_before(-write_position)
            if missed_write and missed_write.end < read.start:
                versions = len(starts) - bisect.bisect_right(starts, write_position)
                description = (
                    f"{self.describe_read(value)}, from the {source}"
                    if source
                    else f"{self.describe_read(value)}, its first value"
                )
                yield Lag(
                    read,
                    description,
                    missed_write,
                    versions,
                    self.last_write.get_max_before(read.start) or missed_write,
                    source,
                )


def build_registers(operations: Sequence[Operation]) -> list[Register]:
    start = next((op.result for op in operations if op.f == "start" and op.result), {"records": {}})
    by_key: dict[Any, list[Operation]] = defaultdict(list)
    for op in operations:
        if op.f in RECORD_FUNCTIONS and (op.outcome == "ok" or (op.outcome == "info" and op.f != "read")):
            by_key[_canonicalize_value(op.key)].append(op)
    keys = {name: ops[0].key for name, ops in by_key.items()}
    string_keys = sorted(name for name in by_key if isinstance(name, str))
    for op in operations:
        if op.f == "clear" and op.outcome != "fail":
            index = bisect.bisect_left(string_keys, op.key)
            while index < len(string_keys) and string_keys[index].startswith(op.key):
                bisect.insort(by_key[string_keys[index]], op, key=lambda op: op.start)
                index += 1
    return [
        Register(keys[name], start["records"].get(name) if "records" in start else _UNKNOWN, ops)
        for name, ops in by_key.items()
    ]
