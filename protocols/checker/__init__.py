"""Checks whether a history satisfies its consistency level. It imports neither the cache nor its freshness rules."""

from .history_check import check
from .operations import Operation, pair_events
from .read_staleness import Staleness, staleness
from .verdict import Anomaly, Verdict

__all__ = ["Anomaly", "Operation", "Staleness", "Verdict", "check", "pair_events", "staleness"]
