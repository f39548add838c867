"""Checks key-value records. Writes and compare-and-sets must be linearizable at every level; only reads may lag."""

from collections.abc import Sequence

from .linearizability import find_first_violation
from .operations import Operation, format_value
from .promises import CheckPolicy
from .registers import Access, Register, build_registers
from .sessions import Sessions, describe_violation
from .verdict import Budget, Findings, SearchLimitError

_WITNESS_OPERATIONS = 6


def check_records(operations: Sequence[Operation], policy: CheckPolicy, budget: Budget, findings: Findings) -> None:
    registers = build_registers(operations)
    # Check small registers first, so that a hard one cannot exhaust the budget before them.
    for register in sorted(registers, key=lambda register: len(register.accesses)):
        anomaly_count = findings.counts.total()
        for read, value in register.iter_observers():
            if value not in register.initial_values and register.find_source(read, value) is None:
                findings.add(
                    "never-written", read, f"The {read} {register.describe_read(value)}, which nobody had written."
                )
        for lag in register.compute_lags():
            policy.check_lag(lag, findings)
        if findings.counts.total() == anomaly_count:
            try:
                _check_order(register, policy, budget, findings)
            except SearchLimitError as error:
                findings.undecided.append(
                    f"Whether {format_value(register.key)} is linearizable is undecided: {error}."
                )
    causal_reads = [
        (register, read, value)
        for register in registers
        for read, value in register.iter_observers()
        if policy.get_level(read) == "causal"
    ]
    if causal_reads:
        causal_pasts = _CausalPasts(registers, Sessions(operations), budget)
        try:
            for register, read, value in causal_reads:
                causal_pasts.check_read(register, read, value, findings)
        except SearchLimitError as error:
            findings.undecided.append(f"Not every causal read of a record was checked: {error}.")


def _check_order(register: Register, policy: CheckPolicy, budget: Budget, findings: Findings) -> None:
    accesses = [a for a in register.accesses if a.op.f != "read" or policy.get_level(a.op) == "strong"]
    failing_access = find_first_violation(accesses, register.initial_values, budget)
    if failing_access is None:
        return
    op = failing_access.op
    other_accesses = [a for a in accesses if a is not failing_access and a.op.start < op.end]
    preceding_accesses = sorted((a for a in other_accesses if a.op.end < op.start), key=lambda a: -a.op.start)
    # The last operations before it, those that write or compete for its expected value, and then overlapping ones.
    related_accesses = [
        *preceding_accesses[:2],
        *[
            a
            for a in reversed(other_accesses)
            if a.new_value is not None and failing_access.expected_value in (a.new_value, a.expected_value)
        ][:2],
        *(a for a in other_accesses if op.start < a.op.end < op.end),
        *(a for a in reversed(other_accesses) if a.op.end > op.end),
    ]
    witness = sorted(list(dict.fromkeys(related_accesses))[:_WITNESS_OPERATIONS], key=lambda a: a.op.start)
    witness_text = "; ".join(f"the {_describe_access(access, register)}" for access in witness)
    message = (
        f"No order of the operations on {format_value(register.key)} up to line {op.end_line} explains the "
        f"{_describe_access(failing_access, register)}. Nearest to it: {witness_text}."
    )
    findings.add("not-linearizable", op, message, *(access.op for access in witness))


def _describe_access(access: Access, register: Register) -> str:
    values = [
        format_value(register.values[value]) for value in (access.expected_value, access.new_value) if value is not None
    ]
    suffix = ", of unknown outcome" if access.op.outcome == "info" else ""
    return f"{access.op} of {' to '.join(values)}{suffix}"


class _CausalPasts:
    """Searches the causal past of a read (its session, received tokens and writes read) for a newer value."""

    def __init__(self, registers: Sequence[Register], sessions: Sessions, budget: Budget) -> None:
        self._sessions = sessions
        self._budget = budget
        self._write_positions: dict[Operation, tuple[Register, int]] = {}
        """For each operation, a position before which the value that it read or wrote cannot have been written."""
        self._sources: dict[Operation, Operation] = {}
        self._regressions: dict[Operation, Operation] = {}
        """For a read of a value that its session had seen replaced, the operation that saw the newer value."""
        self._searched_ops: dict[tuple[Register, int], set[Operation]] = {}
        for register in registers:
            for access in register.accesses:
                if access.new_value is not None:
                    write_position = access.op.start
                elif access.expected_value in register.writers and access.expected_value not in register.initial_values:
                    write_position = register.writers[access.expected_value][0].start
                else:
                    write_position = -1
                self._write_positions[access.op] = (register, write_position)
            for read, value in register.iter_observers():
                if source := register.find_unique_source(read, value):
                    self._sources[read] = source
            self._find_regressions(register)

    def _find_regressions(self, register: Register) -> None:
        """Real time does not order concurrent writes, but a session that observed one and then another does."""
        span = self._sessions.span
        first_seen: dict[tuple[str | int, Operation], float] = {}
        last_by_process: dict[str | int, tuple[Operation, int | None]] = {}
        for access in sorted((a for a in register.accesses if a.op in span), key=lambda a: span[a.op][1]):
            op = access.op
            write, value = (self._sources.get(op), access.expected_value) if op.f == "read" else (op, access.new_value)
            if write is not None:
                first_seen_time = first_seen.setdefault((op.process, write), span[op][1])
                other, other_value = last_by_process.get(op.process, (op, value))
                if other_value != value and first_seen_time < span[other][0] and span[other][1] < span[op][0]:
                    self._regressions[op] = other
            last_by_process[op.process] = (op, value)

    def check_read(self, register: Register, read: Operation, value: int, findings: Findings) -> None:
        source = register.find_source(read, value)
        if source is None and value not in register.initial_values:
            return
        newer_write = self._find_newer_write(register, read, source.end if source else -1)
        if newer_write is None and read in self._regressions:
            newer_write = (self._regressions[read], None)
        if newer_write is not None:
            observed_op, through = newer_write
            kind, reason = describe_violation(observed_op, through)
            linking_op = through and (self._sessions.get_send(through) or self._sources.get(through))
            findings.add(
                kind,
                read,
                f"The {read} {register.describe_read(value)}, although {reason}.",
                source,
                *newer_write,
                linking_op,
            )

    def _find_newer_write(
        self, register: Register, read: Operation, write_position: int
    ) -> tuple[Operation, Operation | None] | None:
        """An operation in the read's past that shows a write begun after `write_position`, and its intermediary."""
        if not register.has_write_between(write_position, read.end):
            return None
        sessions = self._sessions
        searched_ops = self._searched_ops.setdefault((register, write_position), set())
        visited: set[Operation] = set()
        stack: list[tuple[Operation | None, Operation | None]] = [(sessions.before_start[read], None)]
        while stack:
            op, through = stack.pop()
            # An operation that ended before `write_position` cannot depend on a write that began after it.
            if op is None or op.end < write_position or op in searched_ops or op in visited:
                continue
            self._budget.consume_step()
            visited.add(op)
            op_register, op_write_position = self._write_positions.get(op, (None, -1))
            if op_register is register and op_write_position > write_position:
                return op, through
            if source := self._sources.get(op):
                stack.append((sessions.before_start[source], through or op))
            stack += [(sessions.get_sender_predecessor(op), through or op), (sessions.before_end[op], through)]
        searched_ops |= visited
        return None
