"""Runs every check over a history."""

from collections.abc import Iterable

from ..errors import InputError
from ..history import Event
from .bank import check_bank
from .operations import pair_events, pause_gc
from .promises import CheckPolicy
from .records import check_records
from .verdict import Budget, Findings, Verdict

BUDGET_SECONDS = 30.0


def check(
    events: Iterable[Event],
    level: str | None = None,
    *,
    versions: int | None = None,
    seconds: float | None = None,
    budget: float = BUDGET_SECONDS,
    limit: int | None = 100,
) -> Verdict:
    """Checks every read against `level`, or if it is None against its recorded level, which is strong by default.

    `versions` and `seconds` replace the recorded bounds of bounded reads, and `seconds` is also the time in which
    eventual reads must converge. `budget` is in CPU seconds. At most `limit` anomalies of each kind are explained.
    """
    policy, findings = CheckPolicy(level, versions, seconds), Findings(limit)
    if not budget >= 0:
        raise InputError(f"The budget must be 0 or more seconds, not {budget}.")
    with pause_gc():
        operations = pair_events(events)
        cpu_budget = Budget(budget)
        check_bank(operations, policy, cpu_budget, findings)
        check_records(operations, policy, cpu_budget, findings)
    return Verdict(
        ok=False if findings.counts else None if findings.undecided else True,
        level=level or "recorded",
        operations=len(operations),
        anomalies=tuple(sorted(findings.anomalies, key=lambda anomaly: anomaly.line)),
        counts=dict(findings.counts),
        undecided=tuple(findings.undecided),
    )
