"""The predecessors of each operation in its session, and in the sessions whose tokens it received."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from .operations import Operation
from .verdict import Kind


class Sessions:
    """Links each operation to the last one that its session had completed. Operations in flight add no dependency."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.before_start: dict[Operation, Operation | None] = {}
        self.before_end: dict[Operation, Operation | None] = {}
        self.span: dict[Operation, tuple[float, float]] = {}
        """When a completed operation began and ended, comparable within its session."""
        self._sends: dict[Any, Operation] = {}
        by_process: dict[Any, list[Operation]] = defaultdict(list)
        for op in operations:
            if op.outcome != "fail":
                by_process[op.process].append(op)
                if op.f == "send":
                    self._sends.setdefault(op.key, op)
        for session in by_process.values():
            self._link_operations(session)

    def _link_operations(self, session: list[Operation]) -> None:
        has_local_clock = all(
            op.local_start_time is not None and (op.local_end_time is not None or op.outcome != "ok") for op in session
        )
        events: list[tuple[float, bool, Operation]] = []
        for op in session:
            start_time, end_time = (
                (op.local_start_time or 0.0, op.local_end_time or 0.0) if has_local_clock else (op.start, op.end)
            )
            events.append((start_time, False, op))
            if op.outcome == "ok":
                events.append((end_time, True, op))
                self.span[op] = (start_time, end_time)
        last_completed = None
        for _, is_completion, op in sorted(events, key=lambda event: event[:2]):
            if is_completion:
                self.before_end[op], last_completed = last_completed, op
            else:
                self.before_start[op] = last_completed

    def get_send(self, op: Operation) -> Operation | None:
        return self._sends.get(op.key) if op.f == "receive" else None

    def get_sender_predecessor(self, op: Operation) -> Operation | None:
        """For a receive, the last operation that the sender had completed."""
        send = self.get_send(op)
        return self.before_start[send] if send else None

    def iter_causal_order(self) -> Iterator[Operation]:
        """The completed operations, each after its dependencies. Across hosts, this can differ from file order."""
        visited: set[Operation] = set()
        for root in self.before_end:
            stack = [(root, False)]
            while stack:
                op, is_expanded = stack.pop()
                if is_expanded:
                    yield op
                elif op not in visited:
                    visited.add(op)
                    stack.append((op, True))
                    stack += [
                        (predecessor, False)
                        for predecessor in (self.before_end[op], self.get_sender_predecessor(op))
                        if predecessor
                    ]


def describe_violation(observed_op: Operation, through: Operation | None) -> tuple[Kind, str]:
    """The guarantee that required a read to reflect `observed_op`, observed directly or `through` another operation."""
    if through is not None:
        return "missed-dependency", f"it had learned of the {observed_op} through its {through}"
    if observed_op.f in ("read", "retrieve", "recall"):
        return "monotonic-reads", f"the earlier {observed_op} had returned something newer"
    return "read-your-writes", f"it had already completed the {observed_op}"
