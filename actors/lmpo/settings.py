"""The training sections of the config."""

from typing import Literal

from pydantic import Field

from ...protocols.settings import Settings


class OptimiserSettings(Settings):
    """The settings common to the warm start and LMPO."""

    steps: int
    lr: float
    warmup: float = Field(default=0.05, ge=0, le=1)
    """The fraction of the steps over which the learning rate rises."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate falls after the warm-up."""
    max_grad_norm: float = Field(default=1.0, gt=0, le=1e6)
    """A gradient with a larger norm is scaled down to this."""
    micro_batch_tokens: int | None = Field(default=None, ge=1, le=1 << 20)
    """Tokens per pass. It bounds memory, and does not change the update. Unset: 512 on a CPU, 4,096 on a GPU."""


class WarmStartSettings(OptimiserSettings):
    steps: int = Field(default=40, ge=0, le=10_000_000)
    """The maximum number of supervised steps through the frozen model. Default: 40 for `drafting`, otherwise 150."""
    drafter_steps: int | None = Field(default=None, ge=0, le=10_000_000)
    """Steps of the drafting composer's pointer network, run first. Unset: up to 30 times `steps`, by the data."""
    enough_loss: float = Field(default=0.01, ge=0, le=100)
    """The warm start ends early after 20 steps whose mean loss per token is below this. 0 runs every step."""
    batch: int = Field(default=4, ge=1, le=65536)
    """Examples per step."""
    rehearsals: int = Field(default=2, ge=0, le=64)
    """High-loss replies rehearsed per example, when most recalled replies are correct. `drafting` ignores it."""
    lr: float = Field(default=2e-3, gt=0, le=1)
    """AdamW's peak learning rate."""


class LmpoSettings(OptimiserSettings):
    steps: int = Field(default=20, ge=0, le=10_000_000)
    """LMPO steps. Each publishes a composer version."""
    lr: float = Field(default=1e-4, gt=0, le=1)
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    group_size: int = Field(default=8, ge=1, le=1024)
    """Team runs sampled per task."""
    groups_per_step: int = Field(default=4, ge=1, le=4096)
    """Tasks per step."""
    max_lag: int = Field(default=1, ge=0, le=64)
    """How many steps the sampling composer may be behind the learner's. 0 is synchronous training."""
    temperature: float = Field(default=1.0, ge=0.01, le=10)
    """Of the training rollouts."""
    clip: float = Field(default=0.2, gt=0, le=10)
    """A token contributes no gradient once its probability ratio has moved this far from 1."""
    correction: bool = True
    """Whether ratios are taken against the sampler's log-probabilities. Without it, stale groups count as on-policy."""
    validate_every: int = Field(default=10, ge=1, le=10_000_000)
    """Steps between validations."""
