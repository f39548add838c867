"""The request and result records of reads."""

from dataclasses import dataclass, field, replace
from typing import Literal

from .entries import SUCCESSES, Entry
from .errors import InputError, TooLongError
from .latents import ComposerRequest, ComposerVersion, Latents, Source
from .trajectories import Role
from .versions import Version

MAX_K = 1024
MAX_QUERY_CHARACTERS = 1 << 20

Tier = Literal["local", "redis", "bank", "composer", "shared"]
"""The tier that served a result. `shared` is an artifact that another agent published."""


@dataclass(frozen=True, slots=True)
class Query:
    text: str
    k: int = 1
    exclude_task: str = ""
    namespaces: tuple[str, ...] = ()
    """Empty for the session's namespace."""
    shelves: tuple[str, ...] = (SUCCESSES,)
    max_sources: int | None = None
    """In a recall, how many of the `k` hits the drafting composer selects. None: all."""

    def __post_init__(self) -> None:
        if not (isinstance(self.text, str) and isinstance(self.exclude_task, str)):
            raise InputError("A query's text and its excluded task must be strings.")
        if not (isinstance(self.k, int) and 1 <= self.k <= MAX_K):
            raise InputError(f"k is {self.k!r}. Ask for 1 to {MAX_K} entries.")
        if len(self.text) > MAX_QUERY_CHARACTERS:
            raise TooLongError(f"The query has {len(self.text)} characters. Shorten it to {MAX_QUERY_CHARACTERS}.")
        if not (isinstance(self.namespaces, tuple) and isinstance(self.shelves, tuple)):
            raise InputError("A query's namespaces and shelves are tuples of names, such as ('successes',).")


@dataclass(frozen=True, slots=True)
class Hit:
    entry: Entry
    score: float
    """Cosine similarity, to six decimals. Equal scores rank by id."""


@dataclass(frozen=True, slots=True)
class Retrieval:
    hits: tuple[Hit, ...]
    version: Version = field(default_factory=Version)
    """The bank version at which the hits are valid."""
    age: float = 0.0
    """Seconds since the answer was last known to be current."""
    tier: Tier = "bank"

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple([hit.entry.id for hit in self.hits])

    def build_composer_request(self, task: str, role: Role, max_sources: int | None = None) -> ComposerRequest:
        """The composer's input for `task` and `role`."""
        sources = tuple([_build_source(hit, role) for hit in self.hits])
        return ComposerRequest(task, role.profile, sources, max_sources=max_sources)


@dataclass(frozen=True, slots=True)
class Recall:
    retrieval: Retrieval
    latents: Latents
    composer: ComposerVersion
    tier: Tier
    """The tier that served the latents."""

    @property
    def version(self) -> Version:
        return Version(self.retrieval.version.shards, self.composer.number)

    def keep_selected_hits(self) -> Recall:
        """Drops the hits that the drafting composer did not read."""
        if (draft := self.latents.composer_input.draft) is None:
            return self
        hits = tuple([self.retrieval.hits[index] for index in draft.source_indices])
        return replace(self, retrieval=replace(self.retrieval, hits=hits))


def get_similarity(hit: Hit) -> float:
    """The composer's input score, rounded so that the embedder's batching noise does not change the latents."""
    return round(hit.score, 4)


def _build_source(hit: Hit, role: Role) -> Source:
    trajectory = hit.entry.trajectory
    if trajectory is None:
        return Source(hit.entry.key, hit.entry.text, get_similarity(hit))
    return Source(trajectory.task, trajectory.get_reply(role), get_similarity(hit), trajectory.success)
