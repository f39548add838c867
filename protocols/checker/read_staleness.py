"""Measures the staleness of each read from the history alone."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..history import Event
from .bank_model import COMPOSER_LOG, BankModel, Entry, get_read_key, get_reported_positions
from .contents import SourceChecker
from .operations import Operation, pair_events, pause_gc
from .promises import Lag, get_seconds_between
from .registers import build_registers
from .verdict import Budget


@dataclass(frozen=True, slots=True)
class Staleness:
    """One completed read. Times are 0 in a history that has none."""

    line: int
    process: str | int
    f: str
    level: str | None
    time: float
    """When it began."""
    stale: bool
    """Whether its version misses a write or a composer version that was acknowledged before it began."""
    differed: bool
    """Whether the history shows that a fresh read would have had other sources, another composer or another value."""
    certain: bool
    """False for a stale read of which the history shows neither that it differed nor that it did not."""
    versions: int
    """How far behind it was, summed over the shards and the composer."""
    seconds: float
    """How long before it began the first write that it misses was acknowledged. 0 if it is fresh."""
    since_write: float | None
    """Seconds from the last acknowledged write to its beginning, or None if there was none."""
    latency: float
    tier: str | None
    claimed_age: float | None


def staleness(events: Iterable[Event]) -> list[Staleness]:
    """A row for each completed read, in order of invocation."""
    with pause_gc():
        operations = pair_events(events)
        return sorted([*_measure_bank_reads(operations), *_measure_record_reads(operations)], key=lambda row: row.line)


def _build_row(
    read: Operation, lag: Lag | None, last_write: Operation | None, differed: bool, certain: bool
) -> Staleness:
    answer = {} if read.f == "read" else read.result
    start_time, end_time = (
        (read.start_time, read.end_time)
        if read.local_start_time is None
        else (read.local_start_time, read.local_end_time)
    )
    return Staleness(
        line=read.line,
        process=read.process,
        f=read.f,
        level=read.level["name"] if read.level else None,
        time=read.start_time or 0.0,
        stale=lag is not None or differed,
        differed=differed,
        certain=certain,
        versions=lag.versions if lag else 0,
        seconds=(lag and get_seconds_between(lag.missed_write, read)) or 0.0,
        since_write=get_seconds_between(last_write, read) if last_write and last_write.f != "start" else None,
        latency=0.0 if start_time is None or end_time is None else end_time - start_time,
        tier=answer.get("tier"),
        claimed_age=answer.get("age"),
    )


def _measure_record_reads(operations: Sequence[Operation]) -> Iterator[Staleness]:
    for register in build_registers(operations):
        lags = {lag.read: lag for lag in register.compute_lags()}
        for read, _ in register.iter_observers():
            if read.f == "read":
                yield _build_row(
                    read, lags.get(read), register.last_write.get_max_before(read.start), read in lags, True
                )


def _is_acknowledged_before(position: int, entry: Entry) -> bool:
    return entry.op.end < position


def _measure_bank_reads(operations: Sequence[Operation]) -> Iterator[Staleness]:
    bank_model = BankModel(operations)
    contents = SourceChecker(bank_model, Budget(math.inf))
    newest_versions: dict[Hashable, list[int]] = defaultdict(list)
    """For each pair of query and sources, the newest version that returned it."""
    for read in bank_model.reads:
        read_key = get_read_key(read)
        newest_versions[read_key] = max(
            newest_versions[read_key], read.result["shards"], key=lambda shards: (sum(shards), len(shards))
        )
    for read in sorted(bank_model.reads, key=lambda read: read.end):
        lag = bank_model.compute_lag(read)
        is_required = functools.partial(_is_acknowledged_before, read.start)
        differed = bool(
            contents.find_superseded_entry(read, is_required) or contents.find_omitted_entry(read, is_required)
        )
        certain = True
        if lag and not differed:
            latest_writes = {
                log: write_log.acknowledged.get_max_before(read.start) for log, write_log in bank_model.logs.items()
            }
            missed_seqs = {
                log: write.seq
                for log, seq in get_reported_positions(read)
                if (write := latest_writes.get(log)) and write.seq > seq
            }
            differed = COMPOSER_LOG in missed_seqs
            certain = differed or all(
                newest_versions[get_read_key(read)][log] >= seq for log, seq in missed_seqs.items()
            )
        yield _build_row(read, lag, bank_model.last_write.get_max_before(read.start), differed, certain)
