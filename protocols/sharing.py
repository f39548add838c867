"""The artifacts that agents publish to each other, and the rights needed to reuse them."""

from dataclasses import dataclass
from typing import Any

import msgspec

from . import codec
from .access import Principal, Right
from .latents import ComposerVersion, Latents
from .reads import Hit, Recall, Retrieval
from .versions import Version


@dataclass(frozen=True, slots=True)
class Artifact:
    publisher: str
    audience: tuple[str, ...]
    """Subjects, such as `role:critic`."""
    value: Any
    """A `Retrieval`, a `Recall`, or a tool's result: any value that a record can hold."""
    sources: tuple[Hit, ...]
    """The entries that it derives from. It is not served once any of them has been removed from the bank."""
    version: Version
    """The version that its publisher had observed."""
    time: float
    """When it was last known to be current, in seconds since the epoch."""

    @property
    def required_rights(self) -> tuple[Right, ...]:
        """The rights that reuse requires, in the artifact's namespace and in those of its sources."""
        return ("read",) if isinstance(self.value, Retrieval) else ("read", "act")

    def is_visible_to(self, principal: Principal) -> bool:
        in_audience = any(subject in self.audience for subject in principal.subjects)
        return in_audience or principal.owner or principal.agent == self.publisher


class _StoredArtifact(msgspec.Struct):
    publisher: str
    audience: tuple[str, ...]
    sources: list[tuple[bytes, float]]
    """Packed entries and their scores. The bank does not check field types, so a typed decoder could reject them."""
    version: Version
    time: float
    content: tuple[Latents, ComposerVersion] | bytes | None
    """A `Recall`'s latents, a tool's packed result, or None for a `Retrieval`."""


def pack_artifact(artifact: Artifact) -> bytes:
    value = artifact.value
    if isinstance(value, Recall):
        content = value.latents, value.composer
    else:
        content = None if isinstance(value, Retrieval) else codec.pack_value(value)
    sources = [(codec.pack_entry(hit.entry), hit.score) for hit in artifact.sources]
    stored = _StoredArtifact(artifact.publisher, artifact.audience, sources, artifact.version, artifact.time, content)
    return codec.require_within_limit("artifact", codec.pack_cached_value(stored))


def unpack_artifact(data: bytes, now: float) -> Artifact:
    stored = msgspec.msgpack.decode(data, type=_StoredArtifact)
    hits = tuple([Hit(codec.unpack_entry(body), score) for body, score in stored.sources])
    value: Any = Retrieval(hits, Version(stored.version.shards), max(0.0, now - stored.time), "shared")
    if isinstance(stored.content, bytes):
        value = codec.unpack_value(stored.content)
    elif stored.content is not None:
        value = Recall(value, *stored.content, "shared")
    return Artifact(stored.publisher, stored.audience, value, hits, stored.version, stored.time)
