"""The cache of search results. A result is valid at one bank version, so it is subject to the coherence protocol."""

import functools
import math
import time
from dataclasses import dataclass

import msgspec
import numpy as np

from ...protocols import codec
from ...protocols.changes import Vectors
from ...protocols.reads import Hit, Query, Retrieval, Tier
from ...protocols.versions import Version, covers_shards
from ..bank.client import Bank
from ..batching import Batcher
from .embeddings import EmbeddingCache
from .faults import FaultInjector
from .local import BackgroundTasks, LocalCache
from .redis_tier import KEY_PREFIX, RedisTier
from .single_flight import SingleFlight
from .view import BankView

# A value starts with its version's rank in 20 digits, so that text order is version order.
_STORE_UNLESS_NEWER = """
if redis.call('GETRANGE', KEYS[1], 0, 19) <= string.sub(ARGV[1], 1, 20) then
    redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
end"""
_RANK_DIGITS = 20
_HIT_BYTES = 1000
"""The size of a hit's Python objects, excluding its text."""


@dataclass(slots=True)
class CachedSearch:
    hits: tuple[Hit, ...]
    vector: bytes
    """The query's float32 embedding, kept for revalidation."""
    version: Version
    current_at: float
    """The wall-clock time at which the result was last known to be current."""
    expires_at: float


_SEARCH_DECODER = msgspec.msgpack.Decoder(CachedSearch)


class SearchCache:
    def __init__(
        self,
        bank: Bank,
        view: BankView,
        embeddings: EmbeddingCache,
        local: LocalCache,
        redis: RedisTier,
        faults: FaultInjector,
        background: BackgroundTasks,
    ) -> None:
        self.revalidation_count = 0
        self._bank = bank
        self._view = view
        self._embeddings = embeddings
        self._local_cache = local
        self._redis = redis
        self._faults = faults
        self._background = background
        self._search_batcher = Batcher(self._search_batch, limit=256)
        self._fills = SingleFlight[CachedSearch](limit=0)

    async def get(
        self, query: Query, namespaces: tuple[str, ...], min_shard_versions: tuple[int, ...], tenant: str
    ) -> Retrieval:
        """Returns the result of `query` at `min_shard_versions` or later, from the nearest tier that has one."""
        key = query.text, query.k, query.exclude_task, namespaces, query.shelves, tenant
        result: CachedSearch | None = self._local_cache.get(key)
        if result is not None and self._validate_result(result, query, namespaces, min_shard_versions):
            return self._make_retrieval(result, "local")

        redis_key = f"{KEY_PREFIX}:search:{codec.compute_digest(self._view.incarnation, key)}"
        fill_key = key, min_shard_versions
        if not self._fills.is_pending(fill_key) and (data := await self._redis.get(redis_key)):
            redis_result = _unpack_result(data)
            if redis_result is not None and self._validate_result(redis_result, query, namespaces, min_shard_versions):
                self._cache_locally(key, redis_result, len(data))
                return self._make_retrieval(redis_result, "redis")
            result = result or redis_result
        fill_cache = functools.partial(self._fill_cache, key, redis_key, result)
        return self._make_retrieval(
            await self._fills.get(fill_key, lambda: self._background.start_task(fill_cache())), "bank"
        )

    def _validate_result(
        self, result: CachedSearch, query: Query, namespaces: tuple[str, ...], min_shard_versions: tuple[int, ...]
    ) -> bool:
        shards = result.version.shards
        if result.expires_at <= time.time() or self._view.find_removed_ids(result.hits, shards) != []:
            return False
        if covers_shards(shards, min_shard_versions):
            return True
        vector = np.frombuffer(result.vector, np.float32)
        version = self._view.revalidate_hits(query, namespaces, vector, result.hits, result.version)
        if version is None:
            return False
        self.revalidation_count += 1
        result.version = version
        return True

    def _make_retrieval(self, result: CachedSearch, tier: Tier) -> Retrieval:
        snapshot = self._view.latest_snapshot
        if snapshot.wall_time > result.current_at and covers_shards(result.version.shards, snapshot.version.shards):
            result.current_at = snapshot.wall_time
        return Retrieval(result.hits, result.version, max(0.0, time.time() - result.current_at), tier)

    async def _fill_cache(self, key: tuple, redis_key: str, stale_result: CachedSearch | None) -> CachedSearch:
        query = Query(*key[:-1])
        if stale_result is None:
            vector = await self._embeddings.embed_text(query.text, tenant=key[-1])
        else:
            vector = np.frombuffer(stale_result.vector, np.float32)
        result = await self._search_batcher((query, vector))
        await self._faults.pause_fill()
        if self._view.find_removed_ids(result.hits, result.version.shards) == []:
            data = _pack_result(result)
            self._cache_locally(key, result, len(data))
            await self._redis.execute_commands(
                ("EVAL", _STORE_UNLESS_NEWER, 1, redis_key, data, self._redis.ttl_ms),
                *self._redis.make_index_commands(redis_key, [hit.entry.id for hit in result.hits]),
            )
        return result

    def _cache_locally(self, key: tuple, result: CachedSearch, size: int) -> None:
        cached_result: CachedSearch | None = self._local_cache.get(key)
        if cached_result is None or compute_version_rank(cached_result.version) <= compute_version_rank(result.version):
            self._local_cache.put(key, result, size + len(key[0]) + _HIT_BYTES * len(result.hits))

    async def _search_batch(self, searches: list[tuple[Query, Vectors]]) -> list[CachedSearch]:
        queries, vectors = zip(*searches, strict=True)
        sent_at = time.time()
        hit_lists, version = await self._bank.search(queries, np.stack(vectors))
        return [
            CachedSearch(hits, vector.tobytes(), version, sent_at, _compute_expiry(hits))
            for hits, vector in zip(hit_lists, vectors, strict=True)
        ]


def compute_version_rank(version: Version) -> int:
    """Returns a rank that is higher for a version that covers another, so a slow fill never replaces a newer one."""
    return sum(version.shards)


def _compute_expiry(hits: tuple[Hit, ...]) -> float:
    return min([hit.entry.expires for hit in hits if hit.entry.expires is not None], default=math.inf)


def _pack_result(result: CachedSearch) -> bytes:
    return b"%0*d" % (_RANK_DIGITS, compute_version_rank(result.version)) + codec.pack_cached_value(result)


def _unpack_result(data: bytes) -> CachedSearch | None:
    try:
        return _SEARCH_DECODER.decode(data[_RANK_DIGITS:])
    except codec.DECODE_ERRORS:
        return None
