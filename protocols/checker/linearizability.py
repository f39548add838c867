"""Checks whether one register's operations have an order that respects real time and every value read.

A depth-first search over the history linearizes operations only when one of them returns (just-in-time
linearization). A state is the position, the register's value, which operations in flight are linearized, and which
operations of unknown outcome are used. These rules prune the search, and lose no valid order:

- A read is linearized as soon as the register holds its value.
- Of equal operations only the one that returns first is tried, and one of unknown outcome last.
- A write of unknown outcome is used only to give an operation in flight its value.
- A state is skipped if it was visited before with a subset of the same unknown operations used.
- A value that only one write stores is not overwritten while a later operation still expects it.
- A write that no later operation expects is linearized, with its readers, right before any other write.

To refute a long history, a search must exhaust every path to the step that it cannot pass. So a stalled search also
tries short windows before that step, allowing any initial state. If a window has no valid order even then, neither
has the history.
"""

import bisect
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .operations import NEVER
from .prefix_maximum import PrefixMaximum
from .registers import Access
from .verdict import Budget, SearchLimitError

MAX_STATES = 3_000_000
"""States held at once, beyond one for each operation. About 1 GB."""

MAX_OVERLAP = 30_000_000
"""Operations in flight, summed over every return. About 1 GB as well."""
STATES_BEFORE_WINDOWS = 10_000
"""How many states a search visits, beyond two for each operation, before it first tries windows."""
WINDOW_SIZES = (2, 8, 32, 128, 512)

_OTHER = -1


class _State(NamedTuple):
    step: int
    """How many operations have returned."""
    value: int
    linearized_bits: int
    """A bit for each slot whose operation is in flight and linearized."""
    used_bits: int
    """A bit for each operation of unknown outcome that took effect."""


class _Step(NamedTuple):
    """The moment just before an operation returns."""

    returning: Access
    bit: int
    reads: dict[int, int]
    """For each value, the bits of the reads in flight that found it."""
    changes: tuple[tuple[int, Access], ...]
    """The writes and compare-and-sets in flight with their bits, the first to return first."""


@dataclass(frozen=True, slots=True)
class _UnknownGroup:
    """Equal operations of unknown outcome. They are used in order of invocation, from bit `offset` up."""

    expected_value: int | None
    starts: list[int]
    offset: int

    def get_next_bit(self, used_bits: int, position: int) -> int:
        count = ((used_bits >> self.offset) & ((1 << len(self.starts)) - 1)).bit_length()
        return 1 << (self.offset + count) if count < len(self.starts) and self.starts[count] < position else 0


def _build_steps(completed_accesses: Sequence[Access]) -> list[_Step]:
    steps: list[_Step] = []
    uninvoked_accesses = sorted(completed_accesses, key=lambda access: -access.op.start)
    bits: dict[Access, int] = {}
    occupied_bits = overlap = 0
    reads: dict[int, int] = {}
    changes: list[tuple[int, Access]] = []
    for returning in sorted(completed_accesses, key=lambda access: access.op.end):
        while uninvoked_accesses and uninvoked_accesses[-1].op.start < returning.op.end:
            access = uninvoked_accesses.pop()
            bits[access] = bit = ~occupied_bits & (occupied_bits + 1)
            occupied_bits |= bit
            if access.new_value is None and access.expected_value is not None:
                reads[access.expected_value] = reads.get(access.expected_value, 0) | bit
            else:
                bisect.insort(changes, (bit, access), key=lambda change: change[1].op.end)
        bit = bits.pop(returning)
        overlap += len(changes) + len(reads)
        if overlap > MAX_OVERLAP:
            raise SearchLimitError("too many of its operations overlap")
        steps.append(_Step(returning, bit, reads.copy(), tuple(changes)))
        occupied_bits ^= bit
        if returning.new_value is None and returning.expected_value is not None:
            if remaining_bits := reads.pop(returning.expected_value) ^ bit:
                reads[returning.expected_value] = remaining_bits
        else:
            del changes[0]
    return steps


class _Problem:
    def __init__(self, accesses: Sequence[Access], initial: set[int]) -> None:
        self.initial = initial
        completed_accesses = [access for access in accesses if access.op.end != NEVER]
        self.steps = _build_steps(completed_accesses)
        readers_by_value: dict[int, list[Access]] = defaultdict(list)
        for access in completed_accesses:
            if access.expected_value is not None:
                readers_by_value[access.expected_value].append(access)
        self.last_expected_at = {
            access.expected_value: access.op.start for access in completed_accesses if access.expected_value is not None
        }
        writer_counts = Counter([*initial, *(access.new_value for access in accesses)])
        self.next_reader = {
            value: PrefixMaximum(readers, lambda access: -access.op.start, lambda access: -access.op.end)
            for value, readers in readers_by_value.items()
            if writer_counts[value] == 1
        }
        unknown_starts: dict[tuple[int | None, int | None], list[int]] = defaultdict(list)
        for access in accesses:
            if access.op.end == NEVER and access.expected_value != access.new_value:
                unknown_starts[access.expected_value, access.new_value].append(access.op.start)
                if access.expected_value is not None:
                    self.last_expected_at[access.expected_value] = NEVER
        self.expected_by_unknowns = {expected_value for expected_value, _ in unknown_starts}
        self.unknowns: dict[int | None, list[_UnknownGroup]] = defaultdict(list)
        offset = 0
        for (expected_value, new_value), starts in unknown_starts.items():
            self.unknowns[new_value].append(_UnknownGroup(expected_value, starts, offset))
            offset += len(starts)


def find_first_violation(accesses: Sequence[Access], initial: set[int], budget: Budget) -> Access | None:
    """An operation up to whose return the accesses have no valid order, or None if they are linearizable.

    `accesses` come in order of invocation.
    """
    problem = _Problem(accesses, initial)
    if not problem.steps:
        return None
    full_search = _Search(problem, 0, len(problem.steps) - 1, budget)
    max_states = STATES_BEFORE_WINDOWS + 2 * len(problem.steps)
    while (is_linearizable := full_search.run(max_states)) is None:
        for size in WINDOW_SIZES:
            if size < full_search.furthest_step:
                window = _Search(problem, full_search.furthest_step - size, full_search.get_blocking_step(), budget)
                if window.run(max_states // len(WINDOW_SIZES)) is False:
                    return window.find_failing_access()
        max_states *= 2
    return None if is_linearizable else full_search.find_failing_access()


class _Search:
    """Searches for a valid order of the steps from `first` to `last`."""

    def __init__(self, problem: _Problem, first: int, last: int, budget: Budget) -> None:
        self._problem = problem
        self._first_step, self._last_step = first, last
        self._budget = budget
        self._end_position = problem.steps[last].returning.op.end
        self._start_position = problem.steps[first].returning.op.end if first else -1
        """Operations invoked before this position may have been linearized before the first step."""
        self.furthest_step = first
        self._pruned_at = 0
        self._visited: dict[tuple[int, int, int], list[int]] = {}
        self._state_count = 0
        values = sorted(problem.initial)
        if first:
            # Values that no operation in the window expects are equivalent, and _OTHER represents them.
            window_values = {
                access.expected_value for step in problem.steps[first : last + 1] for _, access in step.changes
            }
            window_values.update(
                *(step.reads for step in problem.steps[first : last + 1]), problem.expected_by_unknowns
            )
            values = [_OTHER, *(value for value in window_values if value is not None)]
        self._stack: list[Iterator[_State]] = [iter([_State(first, value, 0, 0) for value in values])]

    def run(self, max_states: float = math.inf) -> bool | None:
        """Whether a valid order exists, or None after `max_states` more states. Calling it again resumes the search."""
        stack, steps = self._stack, self._problem.steps
        while stack:
            if max_states <= 0:
                return None
            self._budget.consume_step()
            state = next(stack[-1], None)
            if state is None:
                stack.pop()
                continue
            step, value, linearized_bits, used_bits = state
            while True:
                _, bit, reads, _ = steps[step]
                linearized_bits |= reads.get(value, 0)
                if not linearized_bits & bit:
                    break
                if step == self._last_step:
                    return True
                linearized_bits ^= bit
                step += 1
            self.furthest_step = max(self.furthest_step, step)
            visited_masks = self._visited.setdefault((step, value, linearized_bits), [])
            if any(mask & used_bits == mask for mask in visited_masks):
                continue
            visited_masks[:] = [*(other for other in visited_masks if other & used_bits != used_bits), used_bits]
            max_states -= 1
            self._state_count += 1
            if self._state_count > MAX_STATES + len(steps):
                raise SearchLimitError(f"the search reached its limit of {MAX_STATES:,} states")
            stack.append(self._generate_successors(step, value, linearized_bits, used_bits))
        return False

    def get_blocking_step(self) -> int:
        """The step that no branch has passed so far. Lookahead prunes some branches before it."""
        pruned_step = bisect.bisect_left(self._problem.steps, self._pruned_at, key=lambda step: step.returning.op.end)
        return max(self.furthest_step, pruned_step)

    def find_failing_access(self) -> Access:
        """After a failed search, the first returning operation that cannot be linearized."""
        low, high = self.furthest_step, self.get_blocking_step()
        with contextlib.suppress(SearchLimitError):  # The verdict is unchanged; only the witness is less precise.
            while low < high:
                middle = (low + high) // 2
                is_linearizable = _Search(self._problem, self._first_step, middle, self._budget).run()
                low, high = (middle + 1, high) if is_linearizable else (low, middle)
        return self._problem.steps[high].returning

    def _generate_successors(self, step: int, value: int, linearized_bits: int, used_bits: int) -> Iterator[_State]:
        problem = self._problem
        returning, returning_bit, reads, changes = problem.steps[step]
        position = returning.op.end
        if returning.op.start < self._start_position:
            yield _State(step, value, linearized_bits | returning_bit, used_bits)
        reader = problem.next_reader[value].get_max_before(-position) if value in problem.next_reader else None
        must_keep_value = reader is not None and reader.op.end <= self._end_position
        if reader and must_keep_value:
            self._pruned_at = max(self._pruned_at, reader.op.end)

        pending_changes = [(bit, access) for bit, access in changes if not linearized_bits & bit]
        expected_values = {access.expected_value for _, access in pending_changes}
        overwritten_bits = linearized_bits
        for bit, write in pending_changes:
            written_value = write.new_value if write.expected_value is None else None
            if (
                written_value is not None
                and written_value not in expected_values
                and problem.last_expected_at.get(written_value, 0) < position
            ):
                overwritten_bits |= bit | reads.get(written_value, 0)

        # The likeliest transitions come first: those that give the returning operation its expected value.
        target_value = returning.expected_value
        for reaches_target in (True, False):
            tried_kinds: set[tuple[int | None, int, bool]] = set()
            for bit, access in pending_changes:
                expected_value, new_value = access.expected_value, access.new_value
                if (
                    (access is returning or new_value == target_value) != reaches_target
                    or expected_value not in (None, value)
                    or new_value is None
                ):
                    continue
                kind = (expected_value, new_value, access.op.start < self._start_position)
                if kind not in tried_kinds and (new_value == value or not must_keep_value):
                    tried_kinds.add(kind)
                    yield _State(
                        step,
                        new_value,
                        (overwritten_bits if expected_value is None else linearized_bits) | bit,
                        used_bits,
                    )
        if must_keep_value or not problem.unknowns:
            return

        required_values = [read_value for read_value, bits in reads.items() if bits & ~linearized_bits]
        required_values = list(
            dict.fromkeys(v for v in (target_value, *required_values, *expected_values) if v is not None)
        )
        pending_kinds = {(access.expected_value, access.new_value) for _, access in pending_changes}
        # The loop appends the expected values of compare-and-sets of unknown outcome.
        for new_value in required_values:
            for unknowns in problem.unknowns.get(new_value, ()):
                bit = unknowns.get_next_bit(used_bits, position)
                if not bit or new_value == value:
                    continue
                if unknowns.expected_value is not None and unknowns.expected_value != value:
                    if unknowns.expected_value not in required_values:
                        required_values.append(unknowns.expected_value)
                elif (unknowns.expected_value, new_value) not in pending_kinds:
                    yield _State(
                        step,
                        new_value,
                        overwritten_bits if unknowns.expected_value is None else linearized_bits,
                        used_bits | bit,
                    )
