"""The per-process state that every session reads and writes through."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ...protocols.levels import Level
from ...protocols.reads import Tier
from ..bank.client import Bank, ForgetResult
from ..io.history_files import Recorder
from .artifacts import ArtifactCache
from .embeddings import EmbeddingCache
from .invalidations import InvalidationChannel
from .latents import LatentCache
from .redis_tier import RedisTier
from .searches import SearchCache
from .view import BankView


@dataclass(eq=False, repr=False)
class CacheLayers:
    """Compared by identity, so that designs can key per-process state on it."""

    name: str
    level: Level
    """The default level of new sessions."""
    bank: Bank
    view: BankView
    redis: RedisTier
    invalidations: InvalidationChannel
    embeddings: EmbeddingCache
    searches: SearchCache
    latents: LatentCache
    artifacts: ArtifactCache
    recorder: Recorder | None
    on_forget: Callable[[ForgetResult], Awaitable[None]] | None = None
    """Awaited after a session of this process has forgotten an entry, to delete copies outside the bank."""
    served_searches: Counter[Tier] = field(default_factory=Counter)
    served_latents: Counter[Tier] = field(default_factory=Counter)
