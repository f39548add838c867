"""The `simulation` section of the config."""

from pydantic import Field

from ..protocols.settings import Settings


class SimulationSettings(Settings):
    enabled: bool = False
    """Replaces the engine, the composer and the embedder by timers, for scale runs. Nothing is trained or scored."""
    turn_seconds: float = Field(default=0.0, ge=0, le=3600)
    """An engine's latency per turn."""
    engine_capacity: int | None = Field(default=None, ge=1)
    """Maximum concurrent turns per engine. Unset: no limit."""
    compose_seconds: float = Field(default=0.0, ge=0, le=3600)
    """The composer's latency per request."""
    embed_seconds: float = Field(default=0.0, ge=0, le=3600)
    """The embedder's latency per batch."""
    composer_capacity: int | None = Field(default=None, ge=1)
    """Maximum concurrent calls of the composer, and of the embedder. Unset: no limit."""
