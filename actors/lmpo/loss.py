"""LMPO's advantages and clipped objective."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
"""Keeps the ratio finite however far the learner's policy diverges from the sampler's."""


def compute_advantages(rewards: Sequence[float]) -> list[float]:
    """(R - mean) / (sample deviation + 1e-4). A non-finite reward is excluded from both, and its advantage is 0."""
    finite_rewards = [reward for reward in rewards if math.isfinite(reward)]
    if len(finite_rewards) < 2 or math.isclose(min(finite_rewards), max(finite_rewards), rel_tol=1e-9, abs_tol=1e-9):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(finite_rewards), statistics.stdev(finite_rewards)
    return [(reward - mean) / (deviation + 1e-4) if math.isfinite(reward) else 0.0 for reward in rewards]


def compute_clipped_loss(logprobs: Tensor, old_logprobs: Tensor, weights: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """-sum(min(r * w, clip(r) * w)), and which tokens were clipped. A weight is an advantage over its normaliser."""
    ratio = (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()
    unclipped_terms, clipped_terms = ratio * weights, ratio.clamp(1 - clip, 1 + clip) * weights
    is_clipped = clipped_terms < unclipped_terms
    return -torch.where(is_clipped, clipped_terms, unclipped_terms).sum(), is_clipped
