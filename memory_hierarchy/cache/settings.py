"""The config of the cache layer."""

from pydantic import Field

from ...protocols.settings import Settings


class CacheSettings(Settings):
    local_megabytes: float = Field(default=64.0, ge=0, le=1 << 20)
    """The size of each agent actor's local cache; 0 disables it."""
    redis_seconds: float = Field(default=900.0, ge=1, le=30 * 86_400)
    """How long Redis keeps a search, latents or a published artifact."""
    redis_timeout_seconds: float = Field(default=2.0, gt=0, le=60)
    """The timeout of a Redis command, after which reads bypass Redis."""
    fill_lease_seconds: float = Field(default=2.0, ge=0.05, le=600)
    """The longest that other processes wait for latents after the process composing them crashes."""


class FaultSettings(Settings):
    seed: int = Field(default=0, ge=0, lt=1 << 63)
    """Seeds the choice of faults."""
    delay_seconds: float = Field(default=0.0, ge=0, le=3600)
    """The fixed delay of every invalidation."""
    jitter_seconds: float = Field(default=0.0, ge=0, le=3600)
    """The maximum of an additional, uniformly distributed delay."""
    drop: float = Field(default=0.0, ge=0, le=1)
    """The fraction of invalidations that are dropped."""
    duplicate: float = Field(default=0.0, ge=0, le=1)
    """The fraction of invalidations that are delivered twice."""
    reorder: float = Field(default=0.0, ge=0, le=1)
    """The fraction of invalidations that are deferred until the next one is delivered."""
    pause_fills: float = Field(default=0.0, ge=0, le=1)
    """The fraction of fills that pause between computing a result and caching it."""
    pause_seconds: float = Field(default=0.1, ge=0, le=3600)
    """How long such a fill pauses."""
