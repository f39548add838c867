"""A model of the bank built from a history's writes: each shard's log, each entry's lifetime, and the grants."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..history import Hit
from .operations import BANK_READS, NEVER, Operation, make_line_error
from .prefix_maximum import PrefixMaximum, build_last_end_index, build_last_start_index
from .promises import Lag

COMPOSER_LOG = -1
"""Composer versions form one more log, beside those of the shards."""


class LoggedWrite(NamedTuple):
    seq: int
    op: Operation
    first_attempt: int
    """The position of the write's first invocation. A retry is acknowledged with the first attempt's `seq`."""


class WriteLog:
    def __init__(self, writes: list[LoggedWrite]) -> None:
        self.acknowledged = PrefixMaximum(writes, lambda write: write.op.end, lambda write: write.seq)
        self._first_acknowledged = PrefixMaximum(writes, lambda write: -write.seq, lambda write: -write.op.end)
        self._last_invoked = PrefixMaximum(writes, lambda write: write.seq, lambda write: write.first_attempt)

    def find_first_after(self, seq: int) -> LoggedWrite | None:
        return self._first_acknowledged.get_max_before(-seq)

    def find_last_up_to(self, seq: int) -> LoggedWrite | None:
        return self._last_invoked.get_max_before(seq + 1)


@dataclass(slots=True, eq=False)
class Entry:
    id: str
    namespace: str
    shelf: str
    text: str
    task: str
    expires: bool
    derived_from: Sequence[str]
    op: Operation
    shard: int | None
    seq: int
    first_invocation: int
    """The position of its first invocation."""
    removable_from: int = NEVER
    """The position from which it may have been forgotten or have expired."""
    optional_from: int = NEVER
    """The position from which a search may omit it: forgotten, superseded or expired."""
    successor: Entry | None = None


def get_log_name(log: int) -> str:
    return "the composer" if log == COMPOSER_LOG else f"shard {log}"


def get_reported_positions(read: Operation) -> list[tuple[int, int]]:
    """The (log, seq) pairs that a read reports and is checked against."""
    pairs = list(enumerate(read.result["shards"]))
    composer = read.result.get("composer")
    if read.f == "recall" and composer is not None and read.argument.get("pinned") is None:
        pairs.append((COMPOSER_LOG, composer))
    return pairs


def get_shelves(read: Operation) -> Sequence[str]:
    return read.argument.get("shelves", [""])


def get_read_key(read: Operation) -> Hashable:
    """Equal for reads that have the same query and the same sources."""
    query, sources = read.argument, frozenset([hit["id"] for hit in read.result["sources"]])
    scope = (tuple(query["namespaces"]), tuple(get_shelves(read)), query.get("exclude"), query.get("exact", True))
    return query["text"], query["k"], scope, sources


def get_write_positions(op: Operation) -> list[tuple[int, int]]:
    """The (log, seq) pairs with which a write was acknowledged."""
    if op.outcome != "ok" or op.result is None:
        return []
    if op.f == "remember":
        return [(position["shard"], position["seq"]) for position in op.result]
    if op.f == "forget":
        return [(op.result["shard"], op.result["seq"])]
    if op.f == "start":
        return [*enumerate(op.result["shards"]), (COMPOSER_LOG, op.result["composer"])]
    return [(COMPOSER_LOG, op.result)] if op.f == "publish" else []


class ToggleHistory:
    """The presence of an entry or a right, which one kind of operation enables and another disables."""

    def __init__(self, enabling_ops: Iterable[Operation], disabling_ops: Iterable[Operation]) -> None:
        enabling_ops, disabling_ops = list(enabling_ops), list(disabling_ops)
        self._possible_enables = build_last_end_index(enabling_ops)
        self._certain_enables = build_last_start_index(enabling_ops)
        self._possible_disables = build_last_end_index(disabling_ops)
        self._certain_disables = build_last_start_index(disabling_ops)

    def may_have_been_enabled(self, read: Operation) -> bool:
        return self._possible_enables.get_max_before(read.end) is not None

    def find_disabling_op(self, read: Operation) -> Operation | None:
        """An operation that left it disabled throughout the read."""
        disabling_op = self._certain_disables.get_max_before(read.start)
        enabling_op = self._possible_enables.get_max_before(read.end)
        return disabling_op if disabling_op and (enabling_op is None or enabling_op.end < disabling_op.start) else None

    def may_be_disabled(self, read: Operation) -> bool:
        disabling_op = self._possible_disables.get_max_before(read.end)
        enabling_op = self._certain_enables.get_max_before(read.start)
        return disabling_op is not None and (enabling_op is None or enabling_op.start < disabling_op.end)


class BankModel:
    def __init__(self, operations: Sequence[Operation]) -> None:
        ops_by_function: dict[str, list[Operation]] = defaultdict(list)
        for op in operations:
            if op.outcome != "fail":
                ops_by_function[op.f].append(op)
        self.reads = [op for op in operations if op.f in BANK_READS and op.outcome == "ok"]
        self.start = next((op for op in reversed(ops_by_function["start"]) if op.outcome == "ok"), None)
        self._initial_seqs = dict(get_write_positions(self.start)) if self.start else {}
        self.attempts: dict[str, list[Entry]] = defaultdict(list)
        """Every remember of each id."""
        self.entries: dict[str, Entry] = {}
        """The ids whose remembers all describe the same entry."""
        self.forgets: dict[str, list[Operation]] = defaultdict(list)
        for op in ops_by_function["forget"]:
            self.forgets[op.key].append(op)
        self._collect_entries(ops_by_function["remember"])
        self._apply_forgets()
        self._link_successors()
        self.presence = {
            id: ToggleHistory([entry.op for entry in self.attempts.get(id, ())], forgets)
            for id, forgets in self.forgets.items()
        }
        self.rights = _collect_rights(ops_by_function["start"], ops_by_function["grant"], ops_by_function["revoke"])
        self.logs = self._build_logs(ops_by_function)
        writes = [
            *ops_by_function["remember"],
            *ops_by_function["forget"],
            *ops_by_function["publish"],
            *ops_by_function["start"],
        ]
        self.last_write = PrefixMaximum(writes, lambda op: op.end, lambda op: op.end)

    def _collect_entries(self, remembers: list[Operation]) -> None:
        for op in remembers:
            for new_entry, (shard, seq) in zip(
                op.argument, get_write_positions(op) or [(None, 0)] * len(op.argument), strict=True
            ):
                if shard is not None and seq == 0:
                    continue
                attempts = self.attempts[new_entry["id"]]
                first_invocation = attempts[0].first_invocation if attempts else op.start
                identity_fields = (
                    new_entry["id"],
                    new_entry["namespace"],
                    new_entry.get("shelf", ""),
                    new_entry["text"],
                    new_entry.get("task") or "",
                )
                attempts.append(
                    Entry(
                        *identity_fields,
                        new_entry.get("expires", False),
                        new_entry.get("derived_from", ()),
                        op,
                        shard,
                        seq,
                        first_invocation,
                    )
                )
        for id, attempts in self.attempts.items():
            first = min(attempts, key=lambda entry: entry.op.end)
            if all(_is_same_entry(entry, first) for entry in attempts):
                self.entries[id] = first

    def _apply_forgets(self) -> None:
        """Sets the position from which each entry may be removed, by a forget of it or of an entry it derives from."""
        derived_ids: dict[str, set[str]] = defaultdict(set)
        for id, attempts in self.attempts.items():
            for entry in attempts:
                for parent in entry.derived_from:
                    is_recorded = parent in self.attempts and not any(
                        map(self._predates_recording, self.attempts[parent])
                    )
                    # The sources of an entry from before the recording are unknown, so any forget may cascade to it.
                    derived_ids[parent if is_recorded else next(iter(self.forgets), "")].add(id)
        removal_positions: dict[str, int] = {}
        for root, forgets in self.forgets.items():  # In order of first invocation.
            stack = [root]
            while stack:
                id = stack.pop()
                if id not in removal_positions:
                    removal_positions[id] = forgets[0].start
                    stack += derived_ids.get(id, ())
        for id, attempts in self.attempts.items():
            expires = any(entry.expires or self._predates_recording(entry) for entry in attempts)
            for entry in attempts:
                entry.removable_from = entry.optional_from = -1 if expires else removal_positions.get(id, NEVER)

    def _predates_recording(self, entry: Entry) -> bool:
        """Whether the write duplicates one from before the recording, whose state the history does not show."""
        return entry.shard is not None and entry.seq <= self._initial_seqs.get(entry.shard, 0)

    def _link_successors(self) -> None:
        tasks: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
        for id, attempts in self.attempts.items():
            for entry in [self.entries[id]] if id in self.entries else attempts:
                if entry.task:
                    tasks[entry.namespace, entry.shelf, entry.task].append(entry)
        for group in tasks.values():
            shards: dict[int | None, list[Entry]] = defaultdict(list)
            for entry in group:
                shards[entry.shard].append(entry)
            for shard, entries in shards.items():
                # seq orders one shard's entries. An entry on another shard, or an unacknowledged one, may be newer.
                concurrent_entries = PrefixMaximum(
                    (entry for entry in group if entry.shard != shard),
                    lambda e: -e.op.end,
                    lambda e: -e.first_invocation,
                )
                successor, optional_from = None, NEVER
                for entry in sorted(entries, key=lambda entry: -entry.seq):
                    concurrent_entry = concurrent_entries.get_max_before(-entry.first_invocation)
                    entry.optional_from = min(
                        entry.optional_from,
                        optional_from,
                        concurrent_entry.first_invocation if concurrent_entry else NEVER,
                    )
                    optional_from = min(optional_from, entry.first_invocation)
                    if shard is not None:
                        entry.successor, successor = successor, entry

    def _build_logs(self, ops_by_function: dict[str, list[Operation]]) -> dict[int, WriteLog]:
        shard_count = len(self.reads[0].result["shards"]) if self.reads else None
        for read in self.reads:
            if len(read.result["shards"]) != shard_count:
                raise make_line_error(read.end_line, f"`shards` must have {shard_count} numbers, as on earlier lines.")
        writes_by_log: dict[int, list[LoggedWrite]] = defaultdict(list)
        unknown_publish = next((op.start for op in ops_by_function["publish"] if op.outcome == "info"), NEVER)
        first_publish: dict[int, int] = {}
        for op in (
            *ops_by_function["start"],
            *ops_by_function["remember"],
            *ops_by_function["forget"],
            *ops_by_function["publish"],
        ):
            for index, (log, seq) in enumerate(get_write_positions(op)):
                if op.f not in ("start", "publish") and not 0 <= log < (shard_count or NEVER):
                    raise make_line_error(
                        op.end_line, f"there is no shard {log} in the versions that the reads report."
                    )
                if op.f == "forget" or seq <= self._initial_seqs.get(log, 0):
                    first_attempt = -1  # A forget may report a removal that expiry or another forget had caused.
                elif op.f == "remember":
                    first_attempt = self.attempts[op.argument[index]["id"]][0].first_invocation
                else:
                    first_attempt = first_publish.setdefault(seq, min(op.start, unknown_publish))
                writes_by_log[log].append(LoggedWrite(seq, op, first_attempt))
        return {log: WriteLog(log_writes) for log, log_writes in writes_by_log.items()}

    def compute_lag(self, read: Operation) -> Lag | None:
        versions, first_missed = 0, None
        for log, seq in get_reported_positions(read):
            latest_write = self.logs[log].acknowledged.get_max_before(read.start) if log in self.logs else None
            if latest_write and latest_write.seq > seq:
                versions += latest_write.seq - seq
                missed_write = self.logs[log].find_first_after(seq) or latest_write
                if first_missed is None or missed_write.op.end < first_missed[0].op.end:
                    first_missed = (missed_write, log, seq)
        if first_missed is None:
            return None
        missed_write, log, seq = first_missed
        description = f"saw {get_log_name(log)} at {seq}, not {missed_write.seq}"
        return Lag(
            read, description, missed_write.op, versions, self.last_write.get_max_before(read.start) or missed_write.op
        )

    def may_predate_recording(self, hit: Hit) -> bool:
        """Whether a source can have been in the bank before recording began."""
        if "shard" in hit and "seq" in hit:
            return hit["seq"] <= self._initial_seqs.get(hit["shard"], 0)
        return any(seq for log, seq in self._initial_seqs.items() if log != COMPOSER_LOG)

    def get_rights(self, read: Operation, namespace: str) -> list[ToggleHistory]:
        principals = read.argument.get("principals", [read.process])
        return [self.rights[principal, namespace] for principal in principals if (principal, namespace) in self.rights]


def _is_same_entry(entry: Entry, first: Entry) -> bool:
    return (entry.namespace, entry.shelf, entry.text, entry.task) == (
        first.namespace,
        first.shelf,
        first.text,
        first.task,
    ) and (entry.shard is None or (entry.shard, entry.seq) == (first.shard, first.seq))


def _collect_rights(
    starts: list[Operation], grants: list[Operation], revokes: list[Operation]
) -> dict[tuple[str, str], ToggleHistory]:
    changes: dict[tuple[str, str], tuple[list[Operation], list[Operation]]] = defaultdict(lambda: ([], []))
    for op in starts:
        for grant in (op.result or {}).get("grants", ()):
            if "read" in grant["rights"]:
                changes[grant["principal"], grant["namespace"]][0].append(op)
    for op in (*grants, *revokes):
        if "read" in op.argument["rights"]:
            changes[op.argument["principal"], op.key][op.f == "revoke"].append(op)
    return {holder: ToggleHistory(*toggle_ops) for holder, toggle_ops in changes.items()}
