"""One agent's access to memory. Every call is checked against its principal's rights."""

import math
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from ..protocols import codec, history
from ..protocols.access import EVERYONE, check_name, check_subject
from ..protocols.entries import ORIGINS, Entry, Origin, Provenance, get_shelf
from ..protocols.errors import AccessError, ExpiredSourceError, InputError
from ..protocols.reads import Hit, Recall, Retrieval
from ..protocols.sharing import Artifact
from ..protocols.trajectories import Trajectory, Turn
from ..protocols.versions import Version
from . import recording
from .bank.client import ForgetResult
from .bank.records import RecordAddress
from .read_path import READ_RIGHTS, SessionReader
from .revisions import RepeatPolicy, resolve_repeats, resolve_task_ids

NOTES_SHELF = "notes"

_ENTRIES_PER_WRITE = 1024


class Session(SessionReader):
    __slots__ = ()

    async def remember(
        self,
        trajectories: Iterable[Trajectory],
        origin: Origin = "original",
        sources: Sequence[str] = (),
        namespace: str | None = None,
        expires: float | None = None,
        write_id: str = "",
        on_repeat: RepeatPolicy = "update",
    ) -> list[str]:
        """Stores `trajectories` durably, keyed by task, and returns their ids: "" for one that was rejected.

        Searches return only a task's last trajectory. A call with a `write_id` is idempotent. Without one, `on_repeat`
        applies to content that was written before.
        """
        provenance, expires = await self._build_provenance(origin, sources, expires)
        namespace, trajectory_list = self.namespace if namespace is None else namespace, list(trajectories)
        for trajectory in trajectory_list:
            if not (isinstance(trajectory.task, str) and isinstance(trajectory.task_id, str)):
                raise InputError(
                    f"A task and its id must be strings, not {trajectory.task!r:.40} and {trajectory.task_id!r:.40}."
                )
        check_name("namespace", namespace)
        entries = [
            _make_entry(
                namespace,
                get_shelf(trajectory),
                trajectory.task,
                task_id,
                trajectory,
                "",
                provenance,
                expires,
                write_id,
            )
            for trajectory, task_id in zip(
                trajectory_list, await resolve_task_ids(self._memory.bank, namespace, trajectory_list), strict=True
            )
        ]
        entries = await resolve_repeats(self._memory.bank, entries, "skip" if write_id else on_repeat)
        _, refused_ids = await self._store_entries(entries)
        return ["" if entry.id in refused_ids else entry.id for entry in entries]

    async def note(
        self,
        key: str,
        text: str,
        shelf: str = NOTES_SHELF,
        task_id: str = "",
        sources: Sequence[str] = (),
        namespace: str | None = None,
        expires: float | None = None,
        write_id: str = "",
        trajectory: Trajectory | None = None,
        origin: Origin = "reflection",
        on_repeat: RepeatPolicy = "update",
    ) -> str:
        """Stores generated `text`, indexed by `key`. It is forgotten, and expires, with any of its `sources`."""
        provenance, expires = await self._build_provenance(origin, sources, expires)
        namespace = self.namespace if namespace is None else namespace
        entry = _make_entry(namespace, shelf, key, task_id, trajectory, text, provenance, expires, write_id)
        (entry,) = await resolve_repeats(self._memory.bank, [entry], "skip" if write_id else on_repeat)
        await self._store_entries([entry])
        return entry.id

    async def store(self, entries: Sequence[Entry]) -> int:
        """Stores exported entries with their original ids and provenance. Returns the number of new entries."""
        if not self.principal.owner:
            raise AccessError("Only the bank's owner may call store, which preserves provenance. Use remember or note.")
        return (await self._store_entries(entries))[0]

    async def _store_entries(self, entries: Sequence[Entry]) -> tuple[int, set[str]]:
        """Returns how many entries were new, and the ids of those that are forgotten or have expired."""
        memory, added_count, refused_ids = self._memory, 0, set[str]()
        namespaces = tuple({entry.namespace for entry in entries})
        for start in range(0, len(entries), _ENTRIES_PER_WRITE):
            batch = entries[start : start + _ENTRIES_PER_WRITE]
            await memory.view.require_rights(self.principal, namespaces, ("write",))
            history_entries = memory.recorder and recording.make_history_entries(batch, memory.view.is_eviction_enabled)
            with recording.record_operation(
                memory.recorder, "remember", None, history_entries, process=self._name
            ) as outcome:
                sequence_numbers, new_count = await self._write_batch(batch, refused_ids)
                shard_count = len(memory.bank.shards)
                outcome.value = [
                    {"shard": codec.get_shard_index(entry.id, shard_count), "seq": sequence_numbers[entry.id]}
                    for entry in batch
                ]
            added_count += new_count
        return added_count, refused_ids

    async def _write_batch(self, entries: Sequence[Entry], refused_ids: set[str]) -> tuple[dict[str, int], int]:
        """Returns each entry's first sequence number, and the number of new entries. Embeds only new entries."""
        memory = self._memory
        traces, version = await memory.bank.get_entry_statuses([entry.id for entry in entries])
        self._observe_version(version)
        sequence_numbers = {id: trace.seq for id, trace in traces.items() if trace.is_present or trace.is_forgotten}
        refused_ids.update(id for id, trace in traces.items() if trace.is_forgotten)
        if not (new_entries := [entry for entry in entries if entry.id not in sequence_numbers]):
            return sequence_numbers, 0
        vectors = await memory.embeddings.embed_texts([entry.key for entry in new_entries], self.principal.tenant)
        result = await memory.bank.add(new_entries, vectors)
        self._observe_version(result.version)
        await memory.invalidations.broadcast_version(result.version)
        for entry, (_, seq) in zip(new_entries, result.positions, strict=True):
            sequence_numbers[entry.id] = seq
            if not seq:
                refused_ids.add(entry.id)
            if not seq and not entry.is_expired(time.time()):
                # A reflection on a forgotten entry was rejected. Tombstone it, so that its derived entries are too.
                await memory.bank.forget_entry(entry.id, self._request_acknowledgements)
        return sequence_numbers, result.added_count

    async def forget(self, id: str) -> int:
        """Permanently removes an entry, its revisions and their reflections, and returns the number removed.

        Once it returns, no read at any level serves them, or latents composed from them.
        """
        memory = self._memory
        trace = (await memory.bank.get_entry_statuses([id]))[0].get(id)
        if trace is None:
            return 0
        await memory.view.require_rights(self.principal, (trace.namespace or self.namespace,), ("write",))
        forgotten = await memory.bank.forget_revisions(id, self._forget_entry)
        await memory.redis.purge_derived_keys(sorted(forgotten.ids))
        if memory.on_forget:
            await memory.on_forget(forgotten)
        return forgotten.removed_count

    async def _forget_entry(self, id: str) -> ForgetResult:
        with recording.record_operation(self._memory.recorder, "forget", id, process=self._name) as outcome:
            forgotten = await self._memory.bank.forget_entry(id, self._request_acknowledgements)
            self._observe_version(forgotten.version)
            shard, seq = forgotten.position
            outcome.value = {"shard": shard, "seq": seq} if seq else None
        return forgotten

    async def fetch(self, id: str) -> Entry | None:
        """Reads an entry from the bank, even one that a newer entry of its task has replaced."""
        entries, version = await self._memory.bank.fetch_entries([id])
        if id not in entries:
            return None
        return entries[id] if await self._is_visible(entries[id], version) else None

    async def fetch_turn(self, id: str, position: int) -> Turn | None:
        entry = await self.fetch(id)
        if entry is None:
            return None
        turns = entry.trajectory.turns if entry.trajectory else ()
        if not -len(turns) <= position < len(turns):
            raise InputError(f"Entry {id} has {len(turns)} turns, so there is none at position {position}.")
        return turns[position]

    async def scan(self, *shelves: str, namespace: str | None = None, newest: bool = False) -> AsyncIterator[Entry]:
        """Yields every entry on `shelves` (default: all), page by page. `newest` skips replaced entries."""
        namespace = self.namespace if namespace is None else namespace
        await self._memory.view.require_rights(self.principal, (namespace,), READ_RIGHTS)
        async for entries, version in self._memory.bank.iter_pages(namespace, shelves, newest):
            for entry in entries:
                if await self._is_visible(entry, version):
                    yield entry

    async def get(self, key: str, namespace: str | None = None, task: str = "") -> Any:
        """A record's value, or None. Records are never cached, so they are linearizable at every level."""
        address = self._make_address(namespace, task, key)
        await self._memory.view.require_rights(self.principal, address[:1], READ_RIGHTS)
        with self._record_operation("read", address) as outcome:
            outcome.value = codec.unpack_value(await self._memory.bank.get(address))
            await self._memory.view.require_rights(self.principal, address[:1], READ_RIGHTS)
        return outcome.value

    async def put(self, key: str, value: Any, namespace: str | None = None, task: str = "") -> None:
        """Sets a record, or deletes it with None. With `task`, it is working memory that lasts until `end_task`."""
        address, data = self._make_address(namespace, task, key), codec.pack_value(value)
        await self._memory.view.require_rights(self.principal, address[:1], ("write",))
        with self._record_operation("write", address, value):
            await self._memory.bank.put(address, data)

    async def compare_and_set(
        self, key: str, expected: Any, value: Any, namespace: str | None = None, task: str = ""
    ) -> bool:
        """Sets a record only if it equals `expected`. Of two writers with the same `expected`, one gets False."""
        address = self._make_address(namespace, task, key)
        data = codec.pack_value(value)
        expected_data = codec.pack_value(expected)
        await self._memory.view.require_rights(self.principal, address[:1], ("read", "write"))
        with self._record_operation("cas", address, [expected, value]) as outcome:
            outcome.is_applied = await self._memory.bank.put(address, data, expected_data)
        return outcome.is_applied

    async def end_task(self, task: str, namespace: str | None = None) -> int:
        """Deletes a task's working memory, and returns how many records it had."""
        if not task:
            raise InputError("task is empty. Pass end_task the task that was passed to put.")
        namespace = self.namespace if namespace is None else namespace
        await self._memory.view.require_rights(self.principal, (namespace,), ("write",))
        return await self._memory.bank.end_task(namespace, task)

    async def publish(
        self,
        name: str,
        value: Any,
        to: Sequence[str] = (EVERYONE,),
        sources: Sequence[str] = (),
        namespace: str | None = None,
    ) -> None:
        """Shares a `Retrieval`, a `Recall` or a tool's result with the subjects in `to`, replacing any under `name`.

        `sources` lists the ids of the entries that a tool's result was derived from.
        """
        memory, now = self._memory, time.time()
        namespace = self.namespace if namespace is None else namespace
        for subject in to:
            check_subject(subject)
        if isinstance(value, Retrieval | Recall):
            retrieval = value if isinstance(value, Retrieval) else value.retrieval
            hits, version, now = retrieval.hits, value.version, now - retrieval.age
        else:
            entries, version = await memory.bank.fetch_entries(sources)
            if missing_ids := [id for id in sources if id not in entries]:
                raise _make_unknown_source_error(missing_ids[0])
            hits = tuple(Hit(entry, 0.0) for entry in entries.values())
        await memory.view.require_rights(self.principal, (namespace,), ("write",))
        await memory.view.require_rights(self.principal, tuple({hit.entry.namespace for hit in hits}), ("read", "cite"))
        await memory.artifacts.put(
            namespace, name, Artifact(self.principal.agent, tuple(to), value, hits, version, now)
        )

    async def reuse(self, name: str, namespace: str | None = None) -> Any:
        """Returns the value published to this agent under `name`; None if it is absent, evicted or missing a source.

        It requires the same rights as reading its sources. `compose` turns a retrieval into this role's latents.
        """
        view = self._memory.view
        namespace = self.namespace if namespace is None else namespace
        await view.require_rights(self.principal, (namespace,), READ_RIGHTS)
        artifact = await self._memory.artifacts.get(namespace, name)
        if artifact is None or not artifact.is_visible_to(self.principal):
            return None
        hits = artifact.sources
        namespaces = tuple({namespace, *(hit.entry.namespace for hit in hits)})
        removed_ids = await view.authorize_and_find_removed(
            self.principal, namespaces, artifact.required_rights, hits, artifact.version.shards
        )
        if removed_ids or any(hit.entry.is_expired(time.time()) for hit in hits):
            return None
        self._observe_version(Version(artifact.version.shards))
        return artifact.value

    async def _build_provenance(
        self, origin: Origin, sources: Sequence[str], expires: float | None
    ) -> tuple[Provenance, float | None]:
        """Checks the right to cite the sources. A reflection expires no later than they do."""
        if origin not in ORIGINS:
            raise InputError(f"{origin!r} is not an origin. Choose from {', '.join(ORIGINS)}.")
        if expires is not None and not 0 < expires < math.inf:
            raise InputError(f"expires is {expires}. Pass a time in seconds since the epoch, or None for no expiry.")
        sources = tuple(dict.fromkeys(sources))
        if sources:
            traces, _ = await self._memory.bank.get_entry_statuses(sources)
            if missing_ids := [id for id in sources if id not in traces]:
                raise _make_unknown_source_error(missing_ids[0])
            cited_namespaces = tuple({trace.namespace for trace in traces.values() if trace.namespace})
            await self._memory.view.require_rights(self.principal, cited_namespaces, ("cite",))
            if origin == "reflection":
                expiry_times = [expires, *(trace.expires for trace in traces.values())]
                expires = min((expiry_time for expiry_time in expiry_times if expiry_time is not None), default=None)
                for id, trace in traces.items():
                    if not (trace.is_present or trace.is_forgotten) and (trace.expires or math.inf) <= time.time():
                        raise ExpiredSourceError(f"The source {id} has expired, and a note expires with its sources.")
        return Provenance(self.principal.agent, self.principal.role, time.time(), sources, origin), expires

    async def _is_visible(self, entry: Entry, version: Version) -> bool:
        removed_ids = await self.authorize_and_find_removed(
            Retrieval((Hit(entry, 0.0),), version), (entry.namespace,), READ_RIGHTS
        )
        self._observe_version(version)
        return not removed_ids

    async def _request_acknowledgements(self, version: Version) -> None:
        await self._memory.invalidations.broadcast_version(version, withdrawal=True)

    def _make_address(self, namespace: str | None, task: str, key: str) -> RecordAddress:
        namespace = self.namespace if namespace is None else namespace
        check_name("namespace", namespace)
        check_name("record's key", key)
        return namespace, task, key

    def _record_operation(
        self, operation: history.Function, address: RecordAddress, value: Any = None
    ) -> recording.RecordedOperation:
        """Working memory is not recorded, because the history format has no operation for `end_task`."""
        namespace, task, key = address
        recorder = None if task else self._memory.recorder
        return recording.record_operation(
            recorder, operation, recorder and recording.make_register_key(namespace, key), value, process=self._name
        )


def _make_entry(
    namespace: str,
    shelf: str,
    key: str,
    task_id: str,
    trajectory: Trajectory | None,
    text: str,
    provenance: Provenance,
    expires: float | None,
    write_id: str,
) -> Entry:
    if not (isinstance(key, str) and isinstance(task_id, str)):
        raise InputError(f"A task and its id must be strings, not {key!r:.40} and {task_id!r:.40}.")
    id = codec.compute_entry_id(namespace, shelf, key, task_id, trajectory, text, provenance.derived_from, write_id)
    return Entry(id, namespace, shelf, key, task_id, trajectory, text, provenance, expires)


def _make_unknown_source_error(id: str) -> InputError:
    return InputError(f"The source {id!r:.60} is not in the bank. Cite the ids that a search or a write returned.")
