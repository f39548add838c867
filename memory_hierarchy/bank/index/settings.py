"""The `bank.index` section of the config."""

from typing import Literal

from pydantic import Field

from ....protocols.settings import Settings


class IndexSettings(Settings):
    """How a shard searches its vectors."""

    exact_limit: int = Field(default=20_000, ge=1_000, le=1_000_000_000)
    """Up to this many entries, an index is searched exactly; past it, an approximate one is built in the background."""

    recall: float = Field(default=0.97, ge=0.5, le=1.0)
    """The share of the five nearest entries that an approximate index must find; it tunes itself to this when built."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where large indexes are searched; `auto` takes a GPU when faiss-gpu is installed and sees one."""
