"""The running sums of an LMPO step, from which its metrics are computed."""

import math
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from ...protocols.rollouts import Group
from .loss import MAX_LOG_RATIO
from .metrics import StepMetrics
from .optimiser import all_reduce_tensor


@dataclass
class LmpoTotals:
    group_count: float = 0
    signal_group_count: float = 0
    loss_sum: float = 0
    reward_sum: float = 0
    reward_count: float = 0
    token_count: float = 0
    clipped_count: float = 0
    ratio_sum: float = 0
    squared_ratio_sum: float = 0
    max_logprob_gap: float = 0
    seconds: float = 0

    def add_tokens(self, log_ratios: Tensor, is_clipped: Tensor) -> None:
        ratios = log_ratios.double().clamp(max=MAX_LOG_RATIO).exp()
        values = torch.stack([is_clipped.sum(), ratios.sum(), ratios.square().sum(), log_ratios.abs().max()])
        clipped_count, ratio_sum, squared_ratio_sum, logprob_gap = values.tolist()
        self.token_count += len(log_ratios)
        self.clipped_count += clipped_count
        self.ratio_sum += ratio_sum
        self.squared_ratio_sum += squared_ratio_sum
        self.max_logprob_gap = max(logprob_gap, self.max_logprob_gap)

    def add_group(self, group: Group, loss: float, has_signal: bool) -> None:
        rewards = [sample.reward for sample in group.samples if math.isfinite(sample.reward)]
        self.group_count += 1
        self.signal_group_count += has_signal
        self.loss_sum += loss
        self.reward_sum += sum(rewards)
        self.reward_count += len(rewards)

    def all_reduce(self, device: torch.device) -> LmpoTotals:
        """The sums over all ranks, and the largest `max_logprob_gap` and `seconds`."""
        values = torch.tensor(list(asdict(self).values()), dtype=torch.float64, device=device)
        sums, maxima = all_reduce_tensor(values[:-2]), all_reduce_tensor(values[-2:], use_max=True)
        return LmpoTotals(*sums.tolist(), *maxima.tolist())

    def to_metrics(self, gradient_norm: float) -> StepMetrics:
        ratio_denominator = self.squared_ratio_sum * self.token_count
        return StepMetrics(
            loss=self.loss_sum / max(1, self.group_count),
            tokens=int(self.token_count),
            gradient_norm=gradient_norm,
            mean_reward=self.reward_sum / max(1, self.reward_count),
            groups_with_signal=int(self.signal_group_count),
            clipped_share=self.clipped_count / max(1, self.token_count),
            effective_sample_size=self.ratio_sum**2 / ratio_denominator if ratio_denominator else 1.0,
            max_logprob_gap=self.max_logprob_gap,
            seconds=self.seconds,
        )
