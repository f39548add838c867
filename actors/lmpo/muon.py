"""Muon (Jordan et al., 2024): matrices follow their orthogonalised momentum, and other weights follow Adam.

torch's Muon orthogonalises in bfloat16, which takes longer than the rest of a drafter step on a CPU with only AVX2.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _SQUARE_DECAY = 0.9, 0.98
_MIN_MATRIX_SIZE = 128
_ADAM_UPDATE_SCALE = 0.2
"""The typical root mean square of Adam's update. Matching it lets all weights share one learning rate."""


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(list(weights), {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            state, gradient = self.state[weight], weight.grad
            if not state:
                state.update(
                    step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
            step_count = int(state["step"].add_(1))
            momentum = state["exp_avg"].lerp_(gradient, 1 - _MOMENTUM)
            if weight.ndim == 2 and min(weight.shape) >= _MIN_MATRIX_SIZE:
                update = (
                    _orthogonalise(gradient.lerp(momentum, _MOMENTUM)) * _ADAM_UPDATE_SCALE * max(weight.shape) ** 0.5
                )
            else:
                variance = state["exp_avg_sq"].lerp_(gradient.square(), 1 - _SQUARE_DECAY) / (
                    1 - _SQUARE_DECAY**step_count
                )
                update = momentum / (1 - _MOMENTUM**step_count) / (variance.sqrt() + 1e-8)
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Moves every singular value close to 1, by five Newton-Schulz iterations with the published coefficients."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix
