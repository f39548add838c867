"""Finds the entries that a read's sources should have included, independently of its reported version.

A score depends only on the query and the entry. So each read that returns an entry gives its score for that query
in every other read, and an entry whose text is the query itself has the top cosine score.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .bank_model import BankModel, Entry, get_shelves
from .operations import Operation
from .verdict import Budget

SCORE_TOLERANCE = 1e-3
"""Scores closer than this may come in either order: batching changes an embedding's last digits."""


class Candidate(NamedTuple):
    entry: Entry
    score: float
    scored_by: Operation | None


@dataclass(slots=True)
class _Ranking:
    pending: list[Candidate]
    """Latest first."""
    active: list[Candidate]
    """Best last."""


class SourceChecker:
    """Call the methods with reads in order of completion."""

    def __init__(self, bank_model: BankModel, budget: Budget) -> None:
        self._bank_model = bank_model
        self._budget = budget
        exact_reads = [read for read in bank_model.reads if read.argument.get("exact", True)]
        queries = {read.argument["text"] for read in exact_reads}
        # The query key None holds every entry, for reads that returned fewer than k sources.
        candidates_by_scope: dict[tuple[str | None, str, str], dict[str, Candidate]] = defaultdict(dict)
        for read in exact_reads:
            for hit in read.result["sources"]:
                if entry := bank_model.entries.get(hit["id"]):
                    candidates = candidates_by_scope[read.argument["text"], entry.namespace, entry.shelf]
                    if entry.id not in candidates:
                        candidates[entry.id] = Candidate(entry, hit["score"], read)
        for entry in bank_model.entries.values():
            candidates_by_scope[None, entry.namespace, entry.shelf][entry.id] = Candidate(entry, 0.0, None)
            if entry.text in queries:
                candidates_by_scope[entry.text, entry.namespace, entry.shelf].setdefault(
                    entry.id, Candidate(entry, 1.0, None)
                )
        self._rankings = {
            key: _Ranking(sorted(candidates.values(), key=lambda candidate: -candidate.entry.first_invocation), [])
            for key, candidates in candidates_by_scope.items()
        }

    def find_omitted_entry(self, read: Operation, is_required: Callable[[Entry], bool]) -> Candidate | None:
        """An entry that satisfies `is_required`, was searchable throughout the read, and is wrongly missing from it."""
        query, sources = read.argument, read.result["sources"]
        if not query.get("exact", True) or query["k"] <= 0:
            return None
        has_k_sources = len(sources) >= query["k"]
        score_threshold = min(hit["score"] for hit in sources) + SCORE_TOLERANCE if has_k_sources else -math.inf
        query_key = None if not has_k_sources and "shelves" in query else query["text"]
        source_ids = {hit["id"] for hit in sources}
        for namespace, shelf in itertools.product(query["namespaces"], get_shelves(read)):
            ranking = self._rankings.get((query_key, namespace, shelf))
            if ranking is None or any(
                right.may_be_disabled(read) for right in self._bank_model.get_rights(read, namespace)
            ):
                continue
            while ranking.pending and ranking.pending[-1].entry.first_invocation < read.end:
                bisect.insort(ranking.active, ranking.pending.pop(), key=lambda candidate: candidate.score)
            for index in reversed(range(len(ranking.active))):
                entry, score, _ = ranking.active[index]
                if score <= score_threshold:
                    break
                self._budget.consume_step()
                if entry.optional_from < read.end:
                    del ranking.active[index]
                elif (
                    entry.id not in source_ids
                    and is_required(entry)
                    and (not entry.task or entry.task != query.get("exclude"))
                ):
                    return ranking.active[index]
        return None

    def find_superseded_entry(
        self, read: Operation, is_required: Callable[[Entry], bool]
    ) -> tuple[Entry, Entry] | None:
        """A source, and the newer entry of its task that satisfies `is_required` and should have replaced it."""
        for hit in read.result["sources"]:
            entry = self._bank_model.entries.get(hit["id"])
            successor = entry.successor if entry else None
            if entry and successor and is_required(successor) and successor.removable_from > read.end:
                return entry, successor
        return None
