"""Checks the searches of the bank."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..history import Hit
from .bank_model import (
    BankModel,
    Entry,
    get_log_name,
    get_read_key,
    get_reported_positions,
    get_shelves,
    get_write_positions,
)
from .contents import SourceChecker
from .operations import BANK_READS, Operation, format_value
from .promises import CheckPolicy
from .sessions import Sessions, describe_violation
from .verdict import Budget, Findings, SearchLimitError


def check_bank(operations: Sequence[Operation], policy: CheckPolicy, budget: Budget, findings: Findings) -> None:
    bank_model = BankModel(operations)
    for read in bank_model.reads:
        _check_version(read, bank_model, findings)
        _check_sources(read, bank_model, findings)
        if lag := bank_model.compute_lag(read):
            policy.check_lag(lag, findings)
    if causal_reads := [read for read in bank_model.reads if policy.get_level(read) == "causal"]:
        _check_sessions(causal_reads, Sessions(operations), bank_model, findings)
    try:
        _check_contents(bank_model, budget, findings)
    except SearchLimitError as error:
        findings.undecided.append(f"Not every read's sources were compared with its version: {error}.")


def _check_version(read: Operation, bank_model: BankModel, findings: Findings) -> None:
    pinned, composer = read.argument.get("pinned"), read.result.get("composer")
    if read.f == "recall" and None not in (pinned, composer) and pinned != composer:
        findings.add("wrong-composer", read, f"The {read} was pinned to composer {pinned}, but got {composer}.")
    for log, seq in get_reported_positions(read):
        write = bank_model.logs[log].find_last_up_to(seq) if log in bank_model.logs else None
        if write and write.first_attempt > read.end:
            message = f"The {read} claims {get_log_name(log)} at {seq}, but {write.seq} came from the later {write.op}."
            findings.add("future-version", read, message, write.op)


def _check_sources(read: Operation, bank_model: BankModel, findings: Findings) -> None:
    query, sources = read.argument, read.result["sources"]
    if len(sources) > query["k"] or len({hit["id"] for hit in sources}) < len(sources):
        findings.add("out-of-scope", read, f"The {read} returned more than its {query['k']} sources, or one twice.")
    for hit in sources:
        attempts, entry = bank_model.attempts.get(hit["id"]), bank_model.entries.get(hit["id"])
        if not (attempts and attempts[0].first_invocation < read.end) and not bank_model.may_predate_recording(hit):
            message = f"{_describe_hit(read, hit)}, which nobody had written."
            findings.add("never-written", read, message, attempts[0].op if attempts else None)
        elif forget := _find_forget(read, hit, bank_model) or _find_parent_forget(read, hit, bank_model):
            findings.add("forgotten-entry", read, f"{_describe_hit(read, hit)} after the {forget}.", forget)
        namespace = entry.namespace if entry else hit.get("namespace")
        write_op = entry.op if entry else None
        if namespace is None:
            continue
        if namespace not in query["namespaces"]:
            message = f"{_describe_hit(read, hit)} from {format_value(namespace)}, a namespace that it did not search."
            findings.add("out-of-scope", read, message, write_op)
        elif entry and entry.shelf not in get_shelves(read):
            message = f"{_describe_hit(read, hit)} from {format_value(entry.shelf)}, a shelf that it did not search."
            findings.add("out-of-scope", read, message, write_op)
        elif entry and entry.task and entry.task == query.get("exclude"):
            message = f"{_describe_hit(read, hit)} of the task {format_value(entry.task)}, which it excluded."
            findings.add("out-of-scope", read, message, write_op)
        if revoke := _find_revoke(read, namespace, bank_model):
            message = (
                f"{_describe_hit(read, hit)} from {format_value(namespace)}, "
                f"after losing the right to it in the {revoke}."
            )
            findings.add("revoked-entry", read, message, revoke)


def _describe_hit(read: Operation, hit: Hit) -> str:
    return f"The {read} returned the entry {format_value(hit['id'])}"


def _find_forget(read: Operation, hit: Hit, bank_model: BankModel) -> Operation | None:
    if hit["id"] not in bank_model.presence:
        return None
    # A duplicate write does not restore a forgotten entry if the bank returns its earlier sequence number.
    entry = bank_model.entries.get(hit["id"])
    shard, seq = (entry.shard, entry.seq) if entry and entry.op.end < read.start else (None, 0)
    if "shard" in hit and "seq" in hit:
        shard, seq = hit["shard"], hit["seq"]
    elif any(attempt.shard is None for attempt in bank_model.attempts.get(hit["id"], ())):
        shard = None
    for forget in bank_model.forgets[hit["id"]]:
        if forget.end < read.start and any(
            log == shard and forget_seq > seq for log, forget_seq in get_write_positions(forget)
        ):
            return forget
    return bank_model.presence[hit["id"]].find_disabling_op(read)


def _find_parent_forget(read: Operation, hit: Hit, bank_model: BankModel) -> Operation | None:
    attempts = bank_model.attempts.get(hit["id"], ())
    for parent in attempts[0].derived_from if attempts else ():
        for forget in bank_model.forgets.get(parent, ()):
            if (
                get_write_positions(forget)
                and forget.end < read.start
                and all(entry.op.end < forget.start for entry in attempts)
            ):
                return forget
    return None


def _find_revoke(read: Operation, namespace: str, bank_model: BankModel) -> Operation | None:
    """The revoke that removed the reader's last right to the namespace."""
    revokes: list[Operation] = []
    for right in bank_model.get_rights(read, namespace):
        if revoke := right.find_disabling_op(read):
            revokes.append(revoke)
        elif right.may_have_been_enabled(read):
            return None
    return max(revokes, key=lambda revoke: revoke.end, default=None)


def _is_in_version(shards: Sequence[int], entry: Entry) -> bool:
    return entry.shard is not None and entry.seq <= shards[entry.shard]


def _check_contents(bank_model: BankModel, budget: Budget, findings: Findings) -> None:
    """Checks each read's sources against its reported version, so that a false version cannot hide an anomaly."""
    contents = SourceChecker(bank_model, budget)
    verified_keys: set[Hashable] = set()
    for read in sorted(bank_model.reads, key=lambda read: read.end):
        query, shards = read.argument, read.result["shards"]
        # A cache serves one result many times, and candidates are only removed, so checking the first read suffices.
        read_key = (get_read_key(read), *shards)
        if read_key in verified_keys:
            continue
        is_required = functools.partial(_is_in_version, shards)
        if pair := contents.find_superseded_entry(read, is_required):
            old_entry, new_entry = pair
            message = (
                f"The {read} returned the entry {format_value(old_entry.id)}, but the version that it claims includes "
                f"{format_value(new_entry.id)}, a newer entry of the same task from the {new_entry.op}."
            )
            findings.add("superseded-entry", read, message, old_entry.op, new_entry.op)
        elif candidate := contents.find_omitted_entry(read, is_required):
            entry, score, shown_by = candidate
            if len(read.result["sources"]) < query["k"]:
                reason = f"It returned fewer than the {query['k']} sources that it asked for."
            elif shown_by:
                reason = f"The {shown_by} scored it {score:.4g} for the same query, above the last source here."
            else:
                reason = "Its text is the query itself."
            message = (
                f"The {read} left out the entry {format_value(entry.id)} from the {entry.op}, "
                "which the version that it "
                f"claims includes. {reason}"
            )
            findings.add("omitted-entry", read, message, entry.op, shown_by)
        else:
            verified_keys.add(read_key)


class _Observation(NamedTuple):
    seq: int
    op: Operation
    through: Operation | None


def _check_sessions(reads: list[Operation], sessions: Sessions, bank_model: BankModel, findings: Findings) -> None:
    # The latest seq of each log that a session has observed after each operation. Unchanged dicts are shared.
    observations_by_op: dict[Operation | None, dict[int, _Observation]] = {None: {}}
    for op in sessions.iter_causal_order():
        observations = observations_by_op.get(sessions.before_end[op], {})
        if op.f == "receive":
            sender_observations = observations_by_op.get(sessions.get_sender_predecessor(op), {})
            new_observations = [
                (log, observation.seq, observation.op, op) for log, observation in sender_observations.items()
            ]
        else:
            new_observations = [(log, seq, op, None) for log, seq in _get_observed_positions(op, bank_model)]
        updates: dict[int, _Observation] = {}
        for log, seq, origin, through in new_observations:
            previous = updates.get(log) or observations.get(log)
            if previous is None or seq > previous.seq:
                updates[log] = _Observation(seq, origin, through)
        observations_by_op[op] = observations | updates if updates else observations

    for read in reads:
        observations = observations_by_op[sessions.before_start[read]]
        for log, seq in _get_observed_positions(read, bank_model):
            if log in observations and observations[log].seq > seq:
                required_seq, origin, through = observations[log]
                kind, reason = describe_violation(origin, through)
                message = f"The {read} saw {get_log_name(log)} at {seq}, not {required_seq}, although {reason}."
                findings.add(kind, read, message, origin, through, through and sessions.get_send(through))
                break


def _get_observed_positions(op: Operation, bank_model: BankModel) -> list[tuple[int, int]]:
    if op.f not in BANK_READS:
        return [] if op.f == "start" else get_write_positions(op)
    observed_seqs = dict(get_reported_positions(op))
    # A source proves that its write was observed, regardless of the reported version.
    for hit in op.result["sources"]:
        entry = bank_model.entries.get(hit["id"])
        if entry and entry.shard is not None:
            observed_seqs[entry.shard] = max(observed_seqs[entry.shard], entry.seq)
    return list(observed_seqs.items())
