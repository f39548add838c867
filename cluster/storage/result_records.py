"""The records of `results.json` and `episodes.jsonl`. Fields are JSON keys; older files lack those with defaults."""

from dataclasses import dataclass, field
from typing import Literal

from ...protocols.reads import Tier


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoreRecord:
    """A row of the table, as `Score.to_json` returns it."""

    accuracy: float
    interval: tuple[float, float]
    mean_reward: float
    tasks: int
    correct: int
    ungradable: int
    oversized: list[str] = field(default_factory=list)
    truncated: int = 0
    memory: str = ""
    prompt_tokens: int
    reply_tokens: int
    composer_tokens: int
    design_tokens: int
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheRecord:
    """The `MemoryStats` of one process."""

    searches: dict[Tier, int]
    latents: dict[Tier, int]
    composer_calls: int
    embedded: int
    revalidations: int
    syncs: int
    redis_failures: int
    local_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ResultsRecord:
    format: Literal[1]
    accuracy: float
    tasks: int
    trajectories: int
    evicted: int = 0
    warm_start_steps: int
    lmpo_steps: int
    best_step: int | None
    memory: str
    """The key in `table` of the configured design."""
    table: dict[str, ScoreRecord]
    caches: list[CacheRecord]
    seconds: float
    folder: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceRecord:
    id: str
    task: str
    reply: str | None
    score: float
    writer: str
    origin: str
    age: float


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnRecord:
    role: str
    step: int
    reply: str
    tier: str | None
    cache_age: float | None
    sources: list[SourceRecord]
    nearest_tokens: list[list[str]]


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeRecord:
    format: Literal[1]
    task: str
    answer: str
    success: bool
    turns: list[TurnRecord]
