"""The cache of published artifacts. Like any cached value, an artifact may be evicted."""

import time
import uuid

from ...protocols import codec
from ...protocols.sharing import Artifact, pack_artifact, unpack_artifact
from ..bank.client import Bank
from .local import LocalCache
from .redis_tier import KEY_PREFIX, RedisTier
from .view import BankView


class ArtifactCache:
    """The bank maps each name to its newest artifact id, and the caches are keyed by id, so no artifact is stale.

    Without Redis, artifacts are shared only within a process.
    """

    def __init__(self, bank: Bank, view: BankView, local: LocalCache, redis: RedisTier) -> None:
        self._bank = bank
        self._view = view
        self._local = local
        self._redis = redis

    async def put(self, namespace: str, name: str, artifact: Artifact) -> None:
        artifact_id = uuid.uuid4().hex
        key, data = self._make_key(artifact_id), pack_artifact(artifact)
        self._local.put((key,), (data, time.monotonic() + self._redis.ttl_ms / 1000), len(data))
        index_commands = self._redis.make_index_commands(key, [hit.entry.id for hit in artifact.sources])
        await self._redis.execute_commands(("SET", key, data, "PX", self._redis.ttl_ms), *index_commands)
        await self._bank.set_artifact_id(codec.compute_digest(namespace, name), artifact_id)

    async def get(self, namespace: str, name: str) -> Artifact | None:
        if (artifact_id := await self._bank.get_artifact_id(codec.compute_digest(namespace, name))) is None:
            return None
        key = self._make_key(artifact_id)
        data = await self._redis.get(key)
        if data is None and (local_item := self._local.get((key,))) is not None and time.monotonic() < local_item[1]:
            data = local_item[0]
        try:
            return None if data is None else unpack_artifact(data, time.time())
        except (codec.DamagedEntryError, *codec.DECODE_ERRORS):
            return None

    def _make_key(self, artifact_id: str) -> str:
        return f"{KEY_PREFIX}:artifact:{codec.compute_digest(self._view.incarnation, artifact_id)}"
