"""The cache of latents. The key covers every composer input, so values never go stale and need no invalidation."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import msgspec

from ...protocols import codec
from ...protocols.latents import ComposerRequest, ComposerVersion, Latents
from ...protocols.reads import Query, Retrieval, Tier, get_similarity
from ...protocols.trajectories import Role
from .faults import FaultInjector
from .local import BackgroundTasks, LocalCache
from .redis_tier import KEY_PREFIX, RedisTier
from .settings import CacheSettings
from .single_flight import SingleFlight
from .view import BankView

ComposeFunction = Callable[[ComposerRequest, ComposerVersion], Awaitable[Latents]]

_ACQUIRE_LEASE = """
if redis.call('EXISTS', KEYS[1]) == 1 then return 'stored' end
return redis.call('SET', KEYS[2], 1, 'NX', 'PX', ARGV[1]) and 'acquired' or 'busy'"""
_LATENTS_DECODER = msgspec.msgpack.Decoder(Latents)
_MIN_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.05
_FILL_TIMEOUT_SECONDS = 60.0
"""How long to wait for another process's fill while that process keeps renewing its lease."""
_TOKEN_BYTES = 40
"""The size of one token id in a Python tuple."""


class LatentCache:
    def __init__(
        self,
        compose: ComposeFunction,
        view: BankView,
        local: LocalCache,
        redis: RedisTier,
        faults: FaultInjector,
        background: BackgroundTasks,
        settings: CacheSettings,
    ) -> None:
        self.composer_calls = 0
        self._compose = compose
        self._view = view
        self._local_cache = local
        self._redis = redis
        self._faults = faults
        self._background = background
        self._lease_ms = round(settings.fill_lease_seconds * 1000)
        self._fills = SingleFlight[tuple[Latents, Tier]](limit=0)
        self._lease_keys: set[str] = set()
        self._renewal_task: asyncio.Task[None] | None = None

    async def get(
        self,
        retrieval: Retrieval,
        query: Query,
        namespaces: tuple[str, ...],
        role: Role,
        composer: ComposerVersion,
        tenant: str,
    ) -> tuple[Latents, Tier]:
        sources = tuple([(hit.entry.id, get_similarity(hit)) for hit in retrieval.hits])
        key = composer.digest, role.name, role.profile, query.text, query.max_sources, namespaces, sources, tenant
        latents = self._local_cache.get(key)
        if latents is not None:
            return latents, "local"
        # The hash tag puts the value and its lease on one cluster node, so that their commands stay in order.
        redis_key = f"{KEY_PREFIX}:latents:{{{codec.compute_digest(self._view.bank_id, key)}}}"
        if not self._fills.is_pending(redis_key):
            if (latents := self._decode_and_cache(key, await self._redis.get(redis_key))) is not None:
                return latents, "redis"
            if (latents := self._local_cache.get(key)) is not None:
                return latents, "local"
        fill_cache = functools.partial(self._fill_cache, key, redis_key, retrieval, query, role, composer)
        return await self._fills.get(redis_key, lambda: self._background.start_task(fill_cache()))

    async def _fill_cache(
        self, key: tuple, redis_key: str, retrieval: Retrieval, query: Query, role: Role, composer: ComposerVersion
    ) -> tuple[Latents, Tier]:
        lease_key = f"{redis_key}:lease"
        if (latents := await self._wait_for_lease_or_result(key, redis_key, lease_key)) is not None:
            return latents, "redis"
        store_commands = []
        try:
            request = replace(retrieval.build_composer_request(query.text, role, query.max_sources), cache_salt=key[-1])
            latents = await self._compose_with_lease(lease_key, request, composer)
            await self._faults.pause_fill()
            if not self._view.find_removed_ids(retrieval.hits, retrieval.version.shards):
                self._cache_locally(key, latents)
                data = codec.pack_cached_value(latents)
                store_commands = [
                    ("SET", redis_key, data, "PX", self._redis.ttl_ms),
                    *self._redis.make_index_commands(redis_key, retrieval.ids),
                ]
        finally:
            await self._redis.execute_commands(*store_commands, ("UNLINK", lease_key))
        return latents, "composer"

    async def _wait_for_lease_or_result(self, key: tuple, redis_key: str, lease_key: str) -> Latents | None:
        """Returns the latents that another process composed, or None if this process must compose them."""
        poll_interval, deadline = _MIN_POLL_SECONDS, time.monotonic() + _FILL_TIMEOUT_SECONDS
        while True:
            (status,) = await self._redis.execute_commands(
                ("EVAL", _ACQUIRE_LEASE, 2, redis_key, lease_key, self._lease_ms)
            )
            if status == b"stored":
                return self._decode_and_cache(key, await self._redis.get(redis_key))
            # If Redis is down or rejects writes, `status` is None.
            if status != b"busy" or time.monotonic() > deadline:
                return None
            await asyncio.sleep(poll_interval)
            poll_interval = min(1.5 * poll_interval, _MAX_POLL_SECONDS)

    async def _compose_with_lease(self, lease_key: str, request: ComposerRequest, composer: ComposerVersion) -> Latents:
        self.composer_calls += 1
        self._lease_keys.add(lease_key)
        if self._redis.is_available and (self._renewal_task is None or self._renewal_task.done()):
            self._renewal_task = self._background.start_task(self._renew_leases())
        try:
            return await self._compose(request, composer)
        finally:
            self._lease_keys.discard(lease_key)

    async def _renew_leases(self) -> None:
        """Renews the leases of pending fills, so that they do not expire while queued at the composer."""
        while self._lease_keys:
            await asyncio.sleep(self._lease_ms / 3000)
            await self._redis.execute_commands(
                *[("PEXPIRE", lease_key, self._lease_ms) for lease_key in self._lease_keys]
            )

    def _decode_and_cache(self, key: tuple, data: bytes | None) -> Latents | None:
        if data is None:
            return None
        try:
            latents = _LATENTS_DECODER.decode(data)
        except codec.DECODE_ERRORS:
            return None
        self._cache_locally(key, latents)
        return latents

    def _cache_locally(self, key: tuple, latents: Latents) -> None:
        size = len(latents.data) + _TOKEN_BYTES * len(latents.composer_input.token_ids) + len(key[3])
        self._local_cache.put(key, latents, size)
