"""The read path. A level only sets the minimum version; rights and removals are checked last, at every level."""

import dataclasses
import itertools
import time

from ..protocols.access import Principal, Right
from ..protocols.errors import InputError, ServiceError
from ..protocols.history import Function
from ..protocols.latents import ComposerVersion
from ..protocols.levels import LEVELS, Level
from ..protocols.reads import Query, Recall, Retrieval
from ..protocols.trajectories import Role
from ..protocols.versions import CausalToken, Version
from . import recording
from .cache.layers import CacheLayers

READ_RIGHTS: tuple[Right, ...] = ("read",)
READ_AND_ACT_RIGHTS: tuple[Right, ...] = ("read", "act")

_MAX_ATTEMPTS = 32
_serial_numbers = itertools.count()


class SessionReader:
    """The read methods of `Session`: search and composition."""

    __slots__ = ("_memory", "_name", "_observed_version", "level", "namespace", "principal")

    def __init__(self, memory: CacheLayers, principal: Principal, namespace: str, level: Level | None = None) -> None:
        self.principal = principal
        self.namespace = namespace
        self._memory = memory
        self._name = f"{principal.agent}@{memory.name}.{next(_serial_numbers)}"
        self._observed_version = Version()
        self.level: Level = memory.level if level is None else self._resolve_level(level)
        """The default level of this session's reads."""

    @property
    def memory(self) -> CacheLayers:
        """The process's caches, which all its sessions share."""
        return self._memory

    @property
    def token(self) -> CausalToken:
        """The session's causal token. Send it with a message, and pass it to the receiver's `observe`."""
        if (recorder := self._memory.recorder) is None:
            return CausalToken(self._observed_version)
        name = f"{self._memory.name}.{next(_serial_numbers)}"
        recorder.note(self._name, "send", name)
        return CausalToken(self._observed_version, name)

    def observe(self, token: CausalToken) -> None:
        """Makes later causal reads reflect everything that the sender of `token` had written, read or observed."""
        self._observe_version(token.version)
        if token.name and self._memory.recorder is not None:
            self._memory.recorder.note(self._name, "receive", token.name)

    async def retrieve(self, query: Query, level: Level | None = None) -> Retrieval:
        """The entries nearest to the query: at most one per task and shelf, the newest."""
        level = self._resolve_level(level)
        if self._memory.recorder is None:
            return await self._retrieve_entries(query, level)
        with self._record_read("retrieve", query, level, None) as outcome:
            retrieval = await self._retrieve_entries(query, level)
            outcome.value = recording.make_history_answer(retrieval)
        return retrieval

    async def recall(
        self, query: Query, role: Role, level: Level | None = None, composer: ComposerVersion | None = None
    ) -> Recall:
        """Retrieves, and composes the role's latents with `composer`, by default the published version."""
        level = self._resolve_level(level)
        if self._memory.recorder is None:
            return await self._recall_latents(query, role, level, composer)
        with self._record_read("recall", query, level, composer) as outcome:
            recall = await self._recall_latents(query, role, level, composer)
            outcome.value = recording.make_history_answer(recall)
        return recall

    async def compose(
        self,
        retrieval: Retrieval,
        query: Query,
        role: Role,
        composer: ComposerVersion | None = None,
        level: Level | None = None,
    ) -> Recall:
        """Composes the role's latents from any session's earlier `retrieval`, omitting hits that were since removed."""
        if composer is None:
            await self._memory.view.get_min_version(self._resolve_level(level), self._observed_version)
        namespaces = query.namespaces or (self.namespace,)
        confirmed_retrieval = await self.confirm(retrieval, namespaces)
        while True:
            recall = await self._compose_latents(confirmed_retrieval, query, namespaces, role, composer)
            confirmed_retrieval = await self.confirm(confirmed_retrieval, namespaces)
            if confirmed_retrieval is recall.retrieval:
                return self._account_recall(recall, composer)

    async def confirm(self, retrieval: Retrieval, namespaces: tuple[str, ...] = ()) -> Retrieval:
        """Requires the read and act rights, and drops removed or expired hits. Call it before prompting a model."""
        hits = retrieval.hits
        namespaces = tuple({*(namespaces or (self.namespace,)), *(hit.entry.namespace for hit in hits)})
        removed_ids = await self.authorize_and_find_removed(retrieval, namespaces, READ_AND_ACT_RIGHTS)
        valid_hits = tuple(
            [hit for hit in hits if hit.entry.id not in removed_ids and not hit.entry.is_expired(time.time())]
        )
        return retrieval if len(valid_hits) == len(hits) else dataclasses.replace(retrieval, hits=valid_hits)

    async def _retrieve_entries(self, query: Query, level: Level) -> Retrieval:
        memory, namespaces = self._memory, query.namespaces or (self.namespace,)
        min_shard_versions = await memory.view.get_min_version(level, self._observed_version)
        await memory.view.require_rights(self.principal, namespaces, READ_RIGHTS)
        for _ in range(_MAX_ATTEMPTS):
            retrieval = await memory.searches.get(query, namespaces, min_shard_versions, self.principal.tenant)
            if not await self.authorize_and_find_removed(retrieval, namespaces, READ_RIGHTS):
                memory.served_searches[retrieval.tier] += 1
                self._observe_version(retrieval.version)
                return retrieval
            min_shard_versions = memory.view.latest_snapshot.version.shards
        raise _make_churn_error()

    async def _recall_latents(
        self, query: Query, role: Role, level: Level, pinned_composer: ComposerVersion | None
    ) -> Recall:
        memory, namespaces = self._memory, query.namespaces or (self.namespace,)
        min_shard_versions = await memory.view.get_min_version(level, self._observed_version)
        await memory.view.require_rights(self.principal, namespaces, READ_AND_ACT_RIGHTS)
        for _ in range(_MAX_ATTEMPTS):
            retrieval = await memory.searches.get(query, namespaces, min_shard_versions, self.principal.tenant)
            recall = await self._compose_latents(retrieval, query, namespaces, role, pinned_composer)
            if not await self.authorize_and_find_removed(retrieval, namespaces, READ_AND_ACT_RIGHTS):
                memory.served_searches[retrieval.tier] += 1
                return self._account_recall(recall, pinned_composer)
            min_shard_versions = memory.view.latest_snapshot.version.shards
        raise _make_churn_error()

    async def _compose_latents(
        self,
        retrieval: Retrieval,
        query: Query,
        namespaces: tuple[str, ...],
        role: Role,
        pinned_composer: ComposerVersion | None,
    ) -> Recall:
        view = self._memory.view
        if pinned_composer is None and view.composer is None:
            await view.request_sync()
        composer = pinned_composer or view.composer
        if composer is None:
            raise InputError("The bank has no composer yet. Publish one, or pass a version as composer.")
        latents, tier = await self._memory.latents.get(
            retrieval, query, namespaces, role, composer, self.principal.tenant
        )
        return Recall(retrieval, latents, composer, tier)

    async def authorize_and_find_removed(
        self, retrieval: Retrieval, namespaces: tuple[str, ...], rights: tuple[Right, ...]
    ) -> list[str]:
        """The last step of a read: requires `rights`, and returns the ids of the hits that were since removed."""
        view = self._memory.view
        return await view.authorize_and_find_removed(
            self.principal, namespaces, rights, retrieval.hits, retrieval.version.shards
        )

    def _account_recall(self, recall: Recall, pinned_composer: ComposerVersion | None) -> Recall:
        self._memory.served_latents[recall.tier] += 1
        self._observe_version(recall.retrieval.version)
        if pinned_composer is None and recall.composer.number > self._observed_version.composer:
            self._observe_version(recall.version)
        return recall

    def _observe_version(self, version: Version) -> None:
        self._observed_version = self._observed_version.join(version)

    def _resolve_level(self, level: Level | None) -> Level:
        if level is not None and level not in LEVELS:
            raise InputError(f"{level!r} is not a consistency level. Choose from {', '.join(LEVELS)}.")
        return level or self.level

    def _record_read(
        self, operation: Function, query: Query, level: Level, pinned_composer: ComposerVersion | None
    ) -> recording.RecordedOperation:
        view = self._memory.view
        query = dataclasses.replace(query, namespaces=query.namespaces or (self.namespace,))
        history_query = recording.make_history_query(
            query, self.principal, pinned_composer and pinned_composer.number, view.is_exact
        )
        promise = recording.make_history_promise(level, view.rules[level])
        return recording.record_operation(self._memory.recorder, operation, None, history_query, promise, self._name)


def _make_churn_error() -> ServiceError:
    return ServiceError(
        f"A search's hits were removed from the bank before they could be returned, in {_MAX_ATTEMPTS} consecutive "
        "attempts. Raise bank.capacity, or store entries with a later expires."
    )
