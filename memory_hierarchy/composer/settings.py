"""The composer's section of the config."""

from typing import Literal

from pydantic import Field

from ...protocols.settings import Settings


class ComposerSettings(Settings):
    readout: Literal["drafting", "grounded", "projection", "prefix"] = "drafting"
    """`drafting` adapts recalled replies to the task; `grounded` copies one; `projection` is the paper's; `prefix`
    ignores memory."""
    latents: int | None = Field(default=None, ge=1, le=1024)
    """Vectors per recall; for `drafting`, the most. Unset: 256 for `drafting`, otherwise 8."""
    min_similarity: float = Field(default=0.3, ge=-1, le=1)
    """`drafting` writes no latents if every recalled task is less similar than this."""
    layers: int = Field(default=4, ge=1, le=256)
    """How many of the model's layers encode the sources, except in `drafting`. More than it has means all of them."""
    role: bool = True
    """Whether the composer reads the role's profile."""
    lora_rank: int = Field(default=16, ge=1, le=256)
    """Rank of the adapters on the query and value projections."""
    lora_alpha: int = Field(default=32, ge=1, le=1024)
    """The adapters' output is scaled by this over the rank."""
    lora_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Applied in the warm start only, since LMPO must score replies with the latents that produced them."""
    max_tokens: int = Field(default=8192, ge=64, le=131072)
    """The longest input: all sources, the task and the profile. Long sources are cut to fit; the task never is."""
    cache_mb: int = Field(default=64, ge=1, le=65536)
    """Memory for encoded sources, which roles that recall the same sources share."""

    @property
    def is_drafting(self) -> bool:
        return self.readout == "drafting"

    @property
    def max_latents(self) -> int:
        return self.latents or (256 if self.is_drafting else 8)
