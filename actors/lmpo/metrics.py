"""The metrics of one training step."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepMetrics:
    loss: float
    tokens: int
    """Reply tokens that were trained on."""
    gradient_norm: float
    """Before clipping."""
    seconds: float
    mean_reward: float = 0.0
    groups_with_signal: int = 0
    """Groups whose rewards differ. The others are skipped."""
    clipped_share: float = 0.0
    """The fraction of the tokens whose ratio was clipped."""
    effective_sample_size: float = 1.0
    """Of the tokens' importance weights, as a fraction of the token count."""
    max_logprob_gap: float = 0.0
    """The largest difference between a token's log-probability under the learner and under the sampler."""
