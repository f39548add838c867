"""The bank client: routes each write to its shard, and searches all shards concurrently."""

import asyncio
import functools
import itertools
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...protocols import access, codec
from ...protocols.access import DEFAULT_NAMESPACE, RIGHTS, Right
from ...protocols.changes import ShardUpdate, Vectors
from ...protocols.entries import FAILURES, SUCCESSES, Entry
from ...protocols.errors import InputError
from ...protocols.latents import ComposerVersion
from ...protocols.reads import Hit, Query
from ...protocols.task_identity import compute_wording_key
from ...protocols.versions import Version
from ..io.history_files import Recorder
from ..recording import make_register_key, record_operation
from .records import RecordAddress
from .rows import EntryRow, EntryStatus, ShardQuery, ShelfCounts

if TYPE_CHECKING:
    from .shard import Shard

_ROWS_PER_CALL = 4096
_ROWS_PER_PAGE = 1024


@dataclass(frozen=True, slots=True)
class AddResult:
    positions: tuple[tuple[int, int], ...]
    """Per entry, its shard index and the sequence number of its first write, or 0 if it was never stored."""
    added_count: int
    version: Version


@dataclass(frozen=True, slots=True)
class ForgetResult:
    ids: frozenset[str]
    """The ids of the entry, its revisions and every reflection derived from them."""
    removed_count: int
    """The number of `ids` that were still stored."""
    position: tuple[int, int]
    version: Version
    wording_key: str = ""
    """The wording key of the entry's task, if it had one."""


@dataclass(frozen=True, slots=True)
class BankStats:
    entry_count: int
    trajectory_count: int
    searchable_count: int
    """The number of entries not replaced by a newer entry of the same task."""
    shelves: dict[str, int]
    namespaces: dict[str, int]
    version: Version
    evicted_count: int = 0
    """Entries that `bank.capacity` has removed so far."""

    @classmethod
    def from_shelves(cls, shelves: Sequence[ShelfCounts], version: Version) -> BankStats:
        counts_by_shelf, counts_by_namespace = Counter[str](), Counter[str]()
        for shelf in shelves:
            counts_by_shelf[shelf.name] += shelf.entry_count
            counts_by_namespace[shelf.namespace] += shelf.entry_count
        return cls(
            entry_count=counts_by_shelf.total(),
            trajectory_count=sum(shelf.trajectory_count for shelf in shelves),
            searchable_count=sum(shelf.searchable_count for shelf in shelves),
            shelves=dict(counts_by_shelf),
            namespaces=dict(counts_by_namespace),
            version=version,
            evicted_count=sum(shelf.evicted_count for shelf in shelves),
        )


class Bank:
    """The owner's interface: it checks no rights. Agents go through a `Session`.

    A call fails if any shard that it needs does not respond; there are no partial results.
    """

    def __init__(self, shards: Sequence[Shard], recorder: Recorder | None = None) -> None:
        self.shards = tuple(shards)
        self.recorder = recorder
        """Records grants, revocations and composer versions. It is omitted when the bank is pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Bank, (self.shards,)

    async def add(self, entries: Sequence[Entry], vectors: Vectors) -> AddResult:
        """Stores the entries that are neither stored already nor forgotten. `vectors` embeds their keys."""
        vectors = np.asarray(vectors, np.float32)
        if len(vectors) != len(entries):
            raise InputError(f"Got {len(entries)} entries and {len(vectors)} vectors. Pass one vector per entry.")
        for namespace, shelf in {(entry.namespace, entry.shelf) for entry in entries}:
            access.check_name("namespace", namespace)
            access.check_name("shelf", shelf)
        rows = [EntryRow.from_entry(entry) for entry in entries]
        positions = [(0, 0)] * len(rows)
        heads = [0] * len(self.shards)
        routes = self._group_by_shard([row.id for row in rows])

        async def add_to_shard(shard_index: int, indices: list[int]) -> int:
            total_added = 0
            for start in range(0, len(indices), _ROWS_PER_CALL):
                batch_indices = indices[start : start + _ROWS_PER_CALL]
                seqs, added_count, heads[shard_index] = await self.shards[shard_index].add(
                    [rows[index] for index in batch_indices], vectors[batch_indices]
                )
                total_added += added_count
                for index, seq in zip(batch_indices, seqs, strict=True):
                    positions[index] = shard_index, seq
            return total_added

        added_count = sum(
            await asyncio.gather(*(add_to_shard(shard_index, indices) for shard_index, indices in routes.items()))
        )
        return AddResult(tuple(positions), added_count, Version(tuple(heads)))

    async def search(self, queries: Sequence[Query], vectors: Vectors) -> tuple[list[tuple[Hit, ...]], Version]:
        searches = [
            ShardQuery(query.k, query.exclude_task, query.namespaces or (DEFAULT_NAMESPACE,), query.shelves)
            for query in queries
        ]
        vectors = np.asarray(vectors, np.float32)
        responses = await asyncio.gather(*(shard.search(searches, vectors) for shard in self.shards))
        hits_per_query = []
        for row, search in enumerate(searches):
            top_matches = sorted([match for matches, _ in responses for match in matches[row]])[: search.k]
            hits_per_query.append(tuple([Hit(codec.unpack_entry(body), 0.0 - score) for score, _, body in top_matches]))
        return hits_per_query, Version(tuple([head for _, head in responses]))

    async def get_entry_statuses(self, ids: Sequence[str]) -> tuple[dict[str, EntryStatus], Version]:
        """The status of each of `ids` that is or was stored."""
        responses, version = await self._call_owner_shards(
            ids, lambda shard, shard_ids: shard.get_entry_statuses(shard_ids)
        )
        return {id: trace for traces in responses for id, trace in traces.items()}, version

    async def fetch_entries(self, ids: Sequence[str]) -> tuple[dict[str, Entry], Version]:
        responses, version = await self._call_owner_shards(ids, lambda shard, shard_ids: shard.fetch_entries(shard_ids))
        entries = (codec.unpack_entry(body) for bodies in responses for body in bodies)
        return {entry.id: entry for entry in entries}, version

    async def find_task_aliases(self, namespace: str, wordings: Sequence[str]) -> dict[str, set[str]]:
        """Maps each of `wordings` to the task ids written under it. Omits wording keys that have none."""
        aliases: dict[str, set[str]] = {}
        requests = (shard.find_task_aliases(namespace, wordings) for shard in self.shards if wordings)
        for wording, task_id in itertools.chain.from_iterable(await asyncio.gather(*requests)):
            aliases.setdefault(wording, set()).add(task_id)
        return aliases

    async def list_revisions(self, entries: Sequence[Entry], searchable_only: bool = False) -> list[tuple[Entry, bool]]:
        """The stored entries with the namespace, shelf and task of any of `entries`, each with `is_searchable`."""
        entries = [entry for entry in entries if entry.task_id]
        tasks = [(entry.namespace, entry.shelf, entry.task_id) for entry in entries]
        requests = (
            self.shards[shard].list_revisions([tasks[index] for index in indices], searchable_only)
            for shard, indices in self._group_by_shard([entry.id for entry in entries]).items()
        )
        rows = itertools.chain.from_iterable(await asyncio.gather(*requests))
        return [(codec.unpack_entry(body), is_searchable) for body, is_searchable in rows]

    async def iter_pages(
        self, namespace: str, shelves: Sequence[str] = (), searchable_only: bool = False
    ) -> AsyncIterator[tuple[list[Entry], Version]]:
        """The entries on `shelves`, or on all shelves if it is empty. A task's entries are in write order."""
        for shelf in shelves or sorted((await self.get_stats(namespace)).shelves):
            for shard_index, shard in enumerate(self.shards):
                after_seq = 0
                while True:
                    rows, head = await shard.read_page(namespace, shelf, after_seq, _ROWS_PER_PAGE, searchable_only)
                    if not rows:
                        break
                    heads = tuple(
                        [head if other_index == shard_index else 0 for other_index in range(len(self.shards))]
                    )
                    yield [codec.unpack_entry(body) for _, body in rows], Version(heads)
                    after_seq = rows[-1][0]

    async def forget(self, id: str, notify: Callable[[Version], Awaitable[None]] | None = None) -> ForgetResult:
        """Permanently removes an entry, its revisions and their reflections. Returns once no cache can serve them.

        `notify` requests immediate acknowledgements; without it, the call waits for idle caches' leases to expire.
        """
        return await self.forget_revisions(id, lambda revision_id: self.forget_entry(revision_id, notify))

    async def forget_revisions(self, id: str, forget_entry: Callable[[str], Awaitable[ForgetResult]]) -> ForgetResult:
        """Applies `forget_entry` to an entry and to the revisions that must be removed with it.

        Those are the revisions with the same answer and, if one of them is searchable, all other revisions. A task's
        failures are removed with its last success, since they quote its question.
        """
        try:
            entry = (await self.fetch_entries([id]))[0].get(id)
            shelves = (SUCCESSES, FAILURES) if entry and entry.shelf == SUCCESSES else (entry.shelf,) if entry else ()
            revisions = await self.list_revisions([replace(entry, shelf=shelf) for shelf in shelves] if entry else [])
        except codec.DamagedEntryError:  # Forgetting is how a damaged entry is removed.
            entry, revisions = None, []
        copies = [revision for revision in revisions if entry and _get_answer(revision[0]) == _get_answer(entry)]
        selected_revisions = revisions if any(is_searchable for _, is_searchable in copies) else copies
        is_searchable = {id: True} | {revision.id: flag for revision, flag in selected_revisions}
        results: dict[str, ForgetResult] = {}
        # Remove replaced entries first, so that none of them becomes searchable in between.
        for flag in (False, True):
            ids = [revision_id for revision_id in is_searchable if is_searchable[revision_id] == flag]
            results.update(zip(ids, await asyncio.gather(*map(forget_entry, ids)), strict=True))
        return ForgetResult(
            frozenset[str]().union(*(result.ids for result in results.values())),
            sum(result.removed_count for result in results.values()),
            results[id].position,
            functools.reduce(Version.join, (result.version for result in results.values())),
            compute_wording_key(entry.key) if entry and entry.trajectory else "",
        )

    async def forget_entry(self, id: str, notify: Callable[[Version], Awaitable[None]] | None = None) -> ForgetResult:
        """Forgets one entry and the reflections derived from it. An entry that it replaced becomes searchable."""
        if not codec.is_entry_id(id):
            raise InputError(f"{id!r:.60} is not an entry's id. An id is 32 hex digits, as a search shows them.")
        owner_index = codec.get_shard_index(id, len(self.shards))
        visited_ids, frontier_ids, removed_count, position, version = {id}, [id], 0, None, Version()
        while frontier_ids:
            responses = await asyncio.gather(*(shard.forget(frontier_ids) for shard in self.shards))
            frontier_ids = sorted(set().union(*(ids for ids, *_ in responses)) - visited_ids)
            visited_ids.update(frontier_ids)
            removed_count += sum(count for _, count, _, _ in responses)
            position = position or (owner_index, responses[owner_index][2])
            version = Version(tuple([head for *_, head in responses]))
        if notify is not None:
            await notify(version)
        await asyncio.gather(*(shard.wait_for_acks() for shard in self.shards))
        return ForgetResult(frozenset(visited_ids), removed_count, position or (owner_index, 0), version)

    async def sync_changes(self, holder: str, applied: Sequence[int]) -> list[ShardUpdate]:
        return await asyncio.gather(
            *(shard.sync_changes(holder, seq) for shard, seq in zip(self.shards, applied, strict=True))
        )

    async def get(self, address: RecordAddress) -> bytes:
        return await self._get_record_shard(address).get(address)

    async def put(self, address: RecordAddress, value: bytes, expected: bytes | None = None) -> bool:
        return await self._get_record_shard(address).put(uuid.uuid4().hex, address, value, expected)

    async def end_task(self, namespace: str, task: str) -> int:
        return await self._get_record_shard((namespace, task, "")).end_task(uuid.uuid4().hex, namespace, task)

    async def set_artifact_id(self, name: str, artifact_id: str) -> None:
        """`name` is a digest."""
        await self.shards[codec.get_shard_index(name, len(self.shards))].set_artifact_id(name, artifact_id)

    async def get_artifact_id(self, name: str) -> str | None:
        return await self.shards[codec.get_shard_index(name, len(self.shards))].get_artifact_id(name)

    async def grant(self, subject: str, namespace: str = DEFAULT_NAMESPACE, rights: Iterable[Right] = RIGHTS) -> None:
        """Gives rights to `everyone`, `agent:NAME`, `role:NAME` or `team:NAME`."""
        grants = access.build_grants(subject, namespace, rights)
        with record_operation(
            self.recorder, "grant", namespace, {"principal": subject, "rights": [g[2] for g in grants]}
        ):
            await self.shards[0].grant(grants)

    async def revoke(self, subject: str, namespace: str = DEFAULT_NAMESPACE, rights: Iterable[Right] = RIGHTS) -> None:
        """Revokes the `rights` of `subject`, and returns once no cache can serve under them."""
        grants = access.build_grants(subject, namespace, rights)
        with record_operation(
            self.recorder, "revoke", namespace, {"principal": subject, "rights": [g[2] for g in grants]}
        ):
            await self.shards[0].revoke(grants)
            await self.shards[0].wait_for_acks()

    async def list_grants(self) -> tuple[access.Grant, ...]:
        return await self.shards[0].list_grants()

    async def claim_learner(self) -> int:
        """Returns a new learner epoch. The bank then rejects publications from every earlier epoch."""
        return await self.shards[0].claim_learner()

    async def publish_composer(self, version: ComposerVersion, epoch: int = 0) -> None:
        """Makes `version` the current composer. `epoch=0` is valid until a learner has claimed an epoch."""
        with record_operation(self.recorder, "publish", value=version.number) as outcome:
            await self.shards[0].publish_composer(version, epoch)
            outcome.value = version.number

    async def get_composer_version(self) -> ComposerVersion | None:
        return await self.shards[0].get_composer_version()

    async def get_stats(self, namespace: str | None = None) -> BankStats:
        """Counts for one namespace, or for all."""
        responses = await asyncio.gather(*(shard.count_shelves(namespace) for shard in self.shards))
        composer = await self.get_composer_version()
        version = Version(tuple([head for _, head in responses]), composer.number if composer else -1)
        return BankStats.from_shelves([shelf for shard_shelves, _ in responses for shelf in shard_shelves], version)

    async def begin_history(self, recorder: Recorder) -> None:
        """Records the history's initial state, and this client's operations from now on."""
        self.recorder = recorder
        version = (await self.get_stats("")).version
        grants = [
            {"principal": subject, "namespace": grant_namespace, "rights": [right]}
            for subject, grant_namespace, right in await self.list_grants()
        ]
        records_per_shard = await asyncio.gather(*(shard.list_persistent_records() for shard in self.shards))
        records = {
            make_register_key(namespace, key): codec.unpack_value(data)
            for shard_records in records_per_shard
            for namespace, key, data in shard_records
        }
        initial_state = {
            "shards": list(version.shards),
            "composer": version.composer,
            "grants": grants,
            "records": records,
        }
        recorder.note("bank", "start", value=initial_state)

    async def close(self) -> None:
        """Saves the shards' indexes and closes the shards. Only the process that started them calls this."""
        await asyncio.gather(*(shard.close() for shard in self.shards))

    def _group_by_shard(self, ids: Sequence[str]) -> dict[int, list[int]]:
        """Maps each shard index to the indices in `ids` that it owns. Skips malformed ids."""
        indices = defaultdict(list)
        for index, id in enumerate(ids):
            if codec.is_entry_id(id):
                indices[codec.get_shard_index(id, len(self.shards))].append(index)
        return indices

    async def _call_owner_shards(
        self, ids: Sequence[str], call_shard: Callable[[Shard, list[str]], Awaitable[tuple[Any, int]]]
    ) -> tuple[list[Any], Version]:
        routes = self._group_by_shard(ids)
        responses = await asyncio.gather(
            *(call_shard(self.shards[shard], [ids[index] for index in indices]) for shard, indices in routes.items())
        )
        heads = {shard: head for shard, (_, head) in zip(routes, responses, strict=True)}
        return [response for response, _ in responses], Version(
            tuple([heads.get(n, 0) for n in range(len(self.shards))])
        )

    def _get_record_shard(self, address: RecordAddress) -> Shard:
        return self.shards[get_record_shard_index(address, len(self.shards))]


def _get_answer(entry: Entry) -> tuple[str, ...]:
    return (entry.shelf, entry.trajectory.answer) if entry.trajectory else (entry.shelf, entry.key, entry.text)


def get_record_shard_index(address: RecordAddress, shard_count: int) -> int:
    """A task's records share a shard, so that `end_task` deletes them atomically."""
    namespace, task, key = address
    return codec.get_shard_index(codec.compute_digest(namespace, task, "" if task else key), shard_count)
