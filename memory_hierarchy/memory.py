"""One process's memory hierarchy: the local cache, then Redis, then the bank and the composer."""

import uuid
from dataclasses import dataclass

from ..protocols.access import DEFAULT_NAMESPACE, Principal, check_name
from ..protocols.errors import InputError
from ..protocols.latents import ComposerRequest, ComposerVersion, Latents
from ..protocols.levels import ConsistencySettings, Level
from ..protocols.reads import Tier
from .bank.client import Bank
from .cache.artifacts import ArtifactCache
from .cache.embeddings import EmbeddingCache, EmbedFunction
from .cache.faults import FaultInjector
from .cache.invalidations import InvalidationChannel
from .cache.latents import ComposeFunction, LatentCache
from .cache.layers import CacheLayers
from .cache.local import BackgroundTasks, LocalCache
from .cache.redis_tier import RedisTier
from .cache.searches import SearchCache
from .cache.settings import CacheSettings, FaultSettings
from .cache.view import BankView
from .io.history_files import Recorder
from .session import Session

__all__ = ["Memory", "MemoryStats", "Session"]


@dataclass(frozen=True, slots=True)
class MemoryStats:
    """The field names are stored as keys in `results.json`."""

    searches: dict[Tier, int]
    """How many retrievals each tier served."""
    latents: dict[Tier, int]
    """How many latents each tier served. Callers who shared one composer call all count under `composer`."""
    composer_calls: int
    embedded: int
    """Texts sent to the embedder."""
    revalidations: int
    """Cached searches advanced to a newer version without another bank search."""
    syncs: int
    """Requests to the bank for its version and a lease."""
    redis_failures: int
    local_bytes: int


class Memory(CacheLayers):
    """One instance per process. Its agents share its caches and batches, each through a `Session`."""

    def __init__(
        self,
        bank: Bank,
        embed: EmbedFunction,
        composer: ComposeFunction | None = None,
        redis_url: str | None = None,
        consistency: ConsistencySettings | None = None,
        cache: CacheSettings | None = None,
        recorder: Recorder | None = None,
        faults: FaultSettings | None = None,
    ) -> None:
        consistency, cache = consistency or ConsistencySettings(), cache or CacheSettings()
        self.faults = injector = FaultInjector(faults or FaultSettings())
        self._background = background = BackgroundTasks()
        self._local_cache = local_cache = LocalCache(round(cache.local_megabytes * 2**20))
        redis = RedisTier(redis_url, cache, background)
        view = BankView(bank, consistency, background, self._subscribe_to_invalidations)
        embeddings = EmbeddingCache(embed, local_cache)
        compose = composer or _raise_missing_composer
        super().__init__(
            name=uuid.uuid4().hex[:8],
            level=consistency.level,
            bank=bank,
            view=view,
            redis=redis,
            invalidations=InvalidationChannel(redis, injector, background, view.apply_invalidation),
            embeddings=embeddings,
            searches=SearchCache(bank, view, embeddings, local_cache, redis, injector, background),
            latents=LatentCache(compose, view, local_cache, redis, injector, background, cache),
            artifacts=ArtifactCache(bank, view, local_cache, redis),
            recorder=recorder,
        )

    def session(self, principal: Principal, namespace: str = DEFAULT_NAMESPACE, level: Level | None = None) -> Session:
        """`namespace` and `level` are the session's defaults. `level` defaults to `consistency.level`."""
        check_name("namespace", namespace)
        return Session(self, principal, namespace, level)

    async def wait_until_ready(self) -> None:
        """Syncs with the bank and subscribes to invalidations, which otherwise happens on the first call."""
        await self.view.request_sync()
        await self.invalidations.subscribed_event.wait()

    async def broadcast_version(self, withdrawal: bool = False) -> None:
        """Pushes the bank's version to every cache, after a change that was made through `Bank` and not a session."""
        await self.view.request_sync()
        await self.invalidations.broadcast_version(self.view.latest_snapshot.version, withdrawal)

    def get_stats(self) -> MemoryStats:
        return MemoryStats(
            searches=dict(self.served_searches),
            latents=dict(self.served_latents),
            composer_calls=self.latents.composer_calls,
            embedded=self.embeddings.embedded_text_count,
            revalidations=self.searches.revalidation_count,
            syncs=self.view.sync_count,
            redis_failures=self.redis.failure_count,
            local_bytes=self._local_cache.size_bytes,
        )

    async def close(self) -> None:
        """Leaves the bank and the recorder open."""
        self.redis.is_available = False
        await self._background.close()
        await self.redis.close()
        self._local_cache.clear()

    def _subscribe_to_invalidations(self) -> None:
        self.invalidations.subscribe_to_bank(self.view.bank_id, self.view.incarnation)


async def _raise_missing_composer(request: ComposerRequest, version: ComposerVersion) -> Latents:
    raise InputError("This Memory was created with composer=None. Pass a composer, or call retrieve instead of recall.")
