"""The `memory` section of the config."""

from typing import Literal

from pydantic import Field

from ...protocols.access import MAX_NAME_LENGTH
from ...protocols.settings import Settings


class MemorySettings(Settings):
    design: str = Field(default="latent", min_length=1, max_length=200)
    """`none`, `text`, `latent`, `metagpt`, `voyager`, `generative`, `gmemory`, or an import path."""
    text_until_trained: bool = True
    """Whether `latent` answers from text memory while the composer is untrained. Rollouts always use latents."""
    fall_back: bool = True
    """Whether `latent` answers from text memory, or none, if that beat the drafting composer on validation tasks."""
    k: int = Field(default=5, ge=1, le=64)
    """Past runs recalled for a turn."""
    candidates: int | None = Field(default=None, ge=1, le=256)
    """Runs retrieved for the drafting composer, which selects `k` of them. Unset: 32."""
    retrieval: Literal["nearest", "shuffled"] = "nearest"
    """`shuffled` is a control: it gives each task the memory of an unrelated one."""
    embedder: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1, max_length=1000)
    """The sentence-transformers model that embeds tasks."""
    namespace: str = Field(default="default", min_length=1, max_length=MAX_NAME_LENGTH)
    """The part of the bank that the agents use."""
    grow: bool = True
    """Whether finished training runs join the bank; false freezes it."""
    fill: Literal["gold", "runs"] = "gold"
    """What the bank starts with: gold answers as demonstrations, or the team's own runs."""
    max_chars: int = Field(default=1500, ge=100, le=100_000)
    """Characters of any one remembered text in a prompt; a longer one shows where it was cut."""

    @property
    def candidate_count(self) -> int:
        return max(self.k, self.candidates or 0)
