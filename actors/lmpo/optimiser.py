"""An update rule with a schedule, shared by several learners, whose state is plain tensors."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .settings import OptimiserSettings

BETAS = (0.8, 0.95)
"""Lower than AdamW's defaults, for runs of tens or hundreds of steps."""
SCHEDULES = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def compute_learning_rate(settings: OptimiserSettings, step: int) -> float:
    """Steps count from 0."""
    warmup_steps = math.ceil(settings.warmup * settings.steps)
    if step < warmup_steps:
        return settings.lr * (step + 1) / warmup_steps
    progress = (step - warmup_steps) / max(1, settings.steps + 1 - warmup_steps)
    return settings.lr * SCHEDULES[settings.schedule](min(1.0, progress))


def get_rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def all_reduce_tensor(tensor: Tensor, use_max: bool = False) -> Tensor:
    """The sum, or the maximum, of every learner's tensor."""
    if get_rank_and_world_size()[1] > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX if use_max else dist.ReduceOp.SUM)
    return tensor


class Optimiser:
    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        settings: OptimiserSettings,
        rule: torch.optim.Optimizer | None = None,
    ) -> None:
        """`rule` updates `weights`, in their order. The default is AdamW."""
        self._weights = weights
        self.settings = settings
        self._rule = rule or torch.optim.AdamW(weights.values(), settings.lr, BETAS, weight_decay=0.0)

    def zero_grad(self) -> None:
        """Zeros, not None: every rank must update a weight, whether or not its own partition produced a gradient."""
        for weight in self._weights.values():
            weight.grad = torch.zeros_like(weight)

    def apply_gradients(self, step: int, scale: float = 1.0) -> float:
        """Applies `scale` times the ranks' summed gradient, unless it is zero or not finite. Returns its norm."""
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        flat_gradient = all_reduce_tensor(torch.cat([gradient.flatten() for gradient in gradients])) * scale
        norm = float(flat_gradient.double().norm())
        if norm == 0 or not math.isfinite(norm):
            return norm
        flat_gradient *= min(1.0, self.settings.max_grad_norm / norm)
        for gradient, reduced_gradient in zip(
            gradients, flat_gradient.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(reduced_gradient.view_as(gradient))
        self._rule.param_groups[0]["lr"] = compute_learning_rate(self.settings, step)
        self._rule.step()
        return norm

    def get_state(self) -> dict[str, Tensor]:
        moments = self._rule.state
        return {f"{name}/{key}": t for name, w in self._weights.items() for key, t in moments.get(w, {}).items()}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        moments = {
            index: {key: state[f"{name}/{key}"].clone() for key in ("step", "exp_avg", "exp_avg_sq")}
            for index, name in enumerate(self._weights)
            if f"{name}/step" in state
        }
        self._rule.load_state_dict({"state": moments, "param_groups": self._rule.state_dict()["param_groups"]})
