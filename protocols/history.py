"""The format of a history: JSON Lines, one event a line, in real-time order.

An operation is an `invoke` event and then at most one of `ok`, `fail` (it did not happen) or `info` (it may happen, at
any later time). An operation that never completes counts as `info`. If one operation completes on an earlier line than
another is invoked, it really ended before the other began.

| `f` | `key` | `value` of `invoke` | `value` of `ok` |
|---|---|---|---|
| `start` | | | `Start` |
| `retrieve`, `recall` | | `Query` | `Answer` |
| `remember` | | list of `NewEntry` | list of `Position`, in the same order |
| `forget` | the entry's id | | `Position`, or null if there was no such entry |
| `grant`, `revoke` | the namespace | `Right` | |
| `publish` | | the composer version's number, or null if not known yet | that number |
| `send`, `receive` | a name for the token, the same on both sides | | |
| `read` | the record's key | | its value; a record starts as null |
| `write` | the record's key | the new value | |
| `cas` | the record's key | `[expected, new]` | |
| `clear` | a prefix: every record whose key begins with it becomes null | | |

A `cas` that finds another value is a `fail`. `start`, `send` and `receive` are instantaneous: a single `ok` event.
"""

from typing import Any, Literal, NotRequired, TypedDict

FORMAT = 1

EventType = Literal["invoke", "ok", "fail", "info"]
Function = Literal[
    "start", "retrieve", "recall", "remember", "forget", "grant", "revoke", "publish", "send", "receive",
    "read", "write", "cas", "clear",
]  # fmt: skip
LevelName = Literal["strong", "bounded", "causal", "eventual"]


class RequestedLevel(TypedDict):
    """The consistency level that a read requested."""

    name: LevelName
    versions: NotRequired[int | None]
    seconds: NotRequired[float | None]
    """At bounded, how long the read may lag. At causal and eventual, the time in which reads converge."""


class Event(TypedDict):
    process: str | int
    """The session. One that starts again without its token needs a new name."""
    type: EventType
    f: Function
    key: NotRequired[Any]
    value: NotRequired[Any]
    op: NotRequired[str | int]
    """Pairs the events of one operation. Without it, a process has one operation in flight at a time."""
    level: NotRequired[RequestedLevel]
    """On the `invoke` of a read."""
    time: NotRequired[float]
    """Seconds on the reference clock: no later than the true time for an `invoke`, and no earlier for the others."""
    local: NotRequired[float]
    """Seconds on the process's own clock, where that is not the reference. It orders the session's own events."""
    format: NotRequired[int]
    """On the first line; 1 if absent."""
    line: NotRequired[int]
    """Never stored: the reader of a file sets it where blank lines have shifted the count."""


class Right(TypedDict):
    principal: str
    rights: list[str]
    """The checker tracks only `read`."""


class Grant(Right):
    namespace: str


class Start(TypedDict):
    """The bank when recording began. Without this event it was empty."""

    shards: list[int]
    composer: int
    grants: NotRequired[list[Grant]]
    records: NotRequired[dict[str, Any]]
    """Every record that was not null. Without this, each record may have had any one value."""


class Query(TypedDict):
    text: str
    """The text or a digest of it, made in the same way as `NewEntry.text`."""
    k: int
    namespaces: list[str]
    shelves: NotRequired[list[str]]
    """The parts of those namespaces that are searched; "" for entries that name none.

    Only a query that lists them is assumed to cover every entry there, so that too few results are an anomaly.
    """
    exclude: NotRequired[str | None]
    """The task whose entries are left out."""
    pinned: NotRequired[int | None]
    """The composer version that the read is pinned to."""
    principals: NotRequired[list[str]]
    """Every name under which the reader may hold a right. By default, `process` alone."""
    exact: NotRequired[bool]
    """False if the search is approximate, filtered or shuffled, so that a nearer entry may be missing."""


class Hit(TypedDict):
    id: str
    score: float
    namespace: NotRequired[str]
    shard: NotRequired[int]
    seq: NotRequired[int]


class Answer(TypedDict):
    shards: list[int]
    """The sequence number of each shard that the sources reflect."""
    composer: NotRequired[int | None]
    """The composer version that made the latents. A `retrieve` is checked against the shards only."""
    sources: list[Hit]
    """Best first."""
    tier: NotRequired[str]
    age: NotRequired[float]
    """In seconds, as reported by the cache. No check uses it."""


class NewEntry(TypedDict):
    id: str
    namespace: str
    text: str
    """What a search compares its query with."""
    shelf: NotRequired[str]
    task: NotRequired[str | None]
    """A search shows only the newest entry of a task on a shelf of a namespace. Null or empty for no task."""
    derived_from: NotRequired[list[str]]
    """For a reflection, the entries whose `forget` removes it too."""
    expires: NotRequired[bool]
    """True if it may be removed without a `forget`."""


class Position(TypedDict):
    """A write's position in the bank's log. A duplicate write keeps its `seq`, and 0 means that nothing changed."""

    shard: int
    seq: int
