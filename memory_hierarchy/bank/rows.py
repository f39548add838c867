"""Messages between the bank client and its shards. Entries are sent packed, and only readers unpack them."""

from typing import NamedTuple

from ...protocols.codec import compute_task_prefix, is_entry_id, pack_entry
from ...protocols.entries import Entry
from ...protocols.errors import InputError
from ...protocols.task_identity import get_trajectory_wording_key


class EntryRow(NamedTuple):
    id: str
    namespace: str
    shelf: str
    task_id: str
    is_trajectory: bool
    expires: float | None
    derived_from: tuple[str, ...]
    body: bytes
    wording_key: str
    """The wording key of its task, if it has one."""
    is_demonstration: bool

    @classmethod
    def from_entry(cls, entry: Entry) -> EntryRow:
        if not is_entry_id(entry.id) or not entry.id.startswith(compute_task_prefix(entry.namespace, entry.task_id)):
            raise InputError(f"{entry.id!r:.60} is not an id for its namespace and task. Make it with codec.entry_id.")
        fields = entry.id, entry.namespace, entry.shelf, entry.task_id, entry.trajectory is not None, entry.expires
        wording = get_trajectory_wording_key(entry.trajectory)
        is_demonstration = entry.provenance.origin == "demonstration"
        return cls(*fields, entry.provenance.derived_from, pack_entry(entry), wording, is_demonstration)


class ShardQuery(NamedTuple):
    k: int
    exclude_task: str
    namespaces: tuple[str, ...]
    shelves: tuple[str, ...]


SearchMatch = tuple[float, str, bytes]
"""The negated score, the id and the packed entry, so that matches sort best first."""


class EntryStatus(NamedTuple):
    """The status of an entry id that is or was stored."""

    namespace: str
    seq: int
    """The sequence number of its write."""
    expires: float | None
    is_present: bool
    is_forgotten: bool
    is_searchable: bool = False


class ShelfCounts(NamedTuple):
    namespace: str
    name: str
    entry_count: int
    trajectory_count: int
    evicted_count: int
    searchable_count: int
