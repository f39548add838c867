"""Converts memory operations to the history format."""

import json
from collections.abc import Sequence
from types import TracebackType
from typing import Any

from ..protocols import history
from ..protocols.access import OWNER, Principal
from ..protocols.codec import compute_digest
from ..protocols.entries import Entry
from ..protocols.errors import InputError
from ..protocols.levels import Level, Rule
from ..protocols.reads import Query, Recall, Retrieval
from .io.history_files import Recorder


class RecordedOperation:
    """Context manager that records one operation as `ok` with `value`, as `fail`, or as `info` (indeterminate)."""

    def __init__(self, recorder: Recorder | None, process: str, operation: history.Function, *invocation: Any) -> None:
        self.value: Any = None
        self.is_applied = True
        self._recorder = recorder
        self._call = None if recorder is None else recorder.invoke(process, operation, *invocation)

    def __enter__(self) -> RecordedOperation:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._recorder is None or self._call is None:
            return
        if error is None and self.is_applied:
            self._recorder.ok(self._call, self.value)
        elif error is None or isinstance(error, InputError) or self._call.f in ("retrieve", "recall", "read"):
            self._recorder.fail(self._call, error and type(error).__name__)
        else:
            self._recorder.info(self._call, type(error).__name__)


def record_operation(
    recorder: Recorder | None,
    operation: history.Function,
    key: Any = None,
    value: Any = None,
    level: history.RequestedLevel | None = None,
    process: str = "bank",
) -> RecordedOperation:
    return RecordedOperation(recorder, process, operation, key, value, level)


def make_history_promise(level: Level, rule: Rule) -> history.RequestedLevel:
    return {"name": level, "seconds": rule.seconds, "versions": rule.versions}


def make_history_query(
    query: Query, principal: Principal, pinned_composer_number: int | None, exact: bool
) -> history.Query:
    """Converts `query` to its history form. Histories contain digests, never the text of queries or entries."""
    return {
        "text": compute_digest(query.text),
        "k": query.k,
        "namespaces": list(query.namespaces),
        "shelves": list(query.shelves),
        "exclude": query.exclude_task or None,
        "pinned": pinned_composer_number,
        "principals": [OWNER.agent] if principal.owner else list(principal.subjects),
        "exact": exact,
    }


def make_history_answer(result: Retrieval | Recall) -> history.Answer:
    retrieval = result if isinstance(result, Retrieval) else result.retrieval
    return {
        "shards": list(retrieval.version.shards),
        "composer": result.composer.number if isinstance(result, Recall) else None,
        "sources": [
            {"id": hit.entry.id, "score": hit.score, "namespace": hit.entry.namespace} for hit in retrieval.hits
        ],
        "tier": retrieval.tier,
        "age": round(retrieval.age, 6),
    }


def make_history_entries(entries: Sequence[Entry], evicts: bool) -> list[history.NewEntry]:
    return [
        {
            "id": entry.id,
            "namespace": entry.namespace,
            "shelf": entry.shelf,
            "text": compute_digest(entry.key),
            "task": entry.task_id or None,
            "derived_from": list(entry.provenance.derived_from),
            "expires": evicts or entry.expires is not None,
        }
        for entry in entries
    ]


def make_register_key(namespace: str, key: str) -> str:
    """Returns the record's key in a history."""
    return json.dumps([namespace, key])
