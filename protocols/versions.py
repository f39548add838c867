"""How much of the bank's history a read reflects."""

import itertools
import operator
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Version:
    """One durable sequence number per shard, and the composer's number. `Version()` precedes everything."""

    shards: tuple[int, ...] = ()
    composer: int = -1
    """-1 if no composer is involved."""

    def covers(self, other: Version) -> bool:
        """Whether everything that `other` reflects is reflected here."""
        return self.composer >= other.composer and covers_shards(self.shards, other.shards)

    def join(self, other: Version) -> Version:
        """The earliest version that covers both."""
        if self is other or self.covers(other):
            return self
        if other.covers(self):
            return other
        shards = tuple(map(max, itertools.zip_longest(self.shards, other.shards, fillvalue=0)))
        return Version(shards, max(self.composer, other.composer))


@dataclass(frozen=True, slots=True)
class CausalToken:
    """The latest version that a session has written, read or received. It is sent with the agent's messages."""

    version: Version = field(default_factory=Version)
    name: str = ""
    """Pairs the `send` and `receive` events in a recorded history."""


def covers_shards(shards: tuple[int, ...], min_shards: tuple[int, ...]) -> bool:
    """Whether every sequence number in `shards` is at least the one in `min_shards`."""
    # Every read calls this several times, and a keyword argument disables the fast call path of `map`.
    return shards == min_shards or (len(shards) >= len(min_shards) and all(map(operator.ge, shards, min_shards)))  # noqa: B912


def count_missing_changes(shards: tuple[int, ...], head: tuple[int, ...]) -> int:
    """How many of the changes up to `head` are missing."""
    return sum(max(0, head_seq - seq) for seq, head_seq in zip(shards, head, strict=True))
