"""Finds out on the validation tasks whether text memory, or none, beats latent memory."""

import itertools
import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Literal

from ...actors.tasks.base import Outcome

type FallbackDesign = Literal["none", "text"]
type RunTasks = Callable[[FallbackDesign, Collection[str]], Awaitable[dict[str, Outcome]]]

MAX_REWARD = 1.0
SIGNIFICANCE = 0.05
_BATCH_SIZE = 16
_MAX_DEFICIT = 3
"""A design is not scored further once it has lost this many more tasks than it has won."""


async def choose_fallback_design(latent_outcomes: Mapping[str, Outcome], run_tasks: RunTasks) -> FallbackDesign | None:
    """The design with the largest lead over latent memory, among those that beat it by a one-sided sign test."""
    leads: dict[FallbackDesign, int] = {}
    for design in ("none", "text"):
        win_count = loss_count = 0
        improvable_ids = {id for id, outcome in latent_outcomes.items() if outcome.reward != MAX_REWARD}
        for task_ids in itertools.batched(sorted(latent_outcomes), _BATCH_SIZE, strict=False):
            can_win = compute_sign_test(win_count + len(improvable_ids), loss_count) < SIGNIFICANCE
            if not can_win or loss_count - win_count >= _MAX_DEFICIT:
                break
            for id, outcome in (await run_tasks(design, task_ids)).items():
                win_count += outcome.reward > latent_outcomes[id].reward
                loss_count += outcome.reward < latent_outcomes[id].reward
            improvable_ids.difference_update(task_ids)
        if compute_sign_test(win_count, loss_count) < SIGNIFICANCE:
            leads[design] = win_count - loss_count
    return max(leads, key=leads.__getitem__, default=None)


def compute_sign_test(win_count: int, loss_count: int) -> float:
    """The probability of at least `win_count` wins, if a win and a loss were equally likely."""
    total = win_count + loss_count
    return sum(math.comb(total, count) for count in range(loss_count + 1)) / 2**total
