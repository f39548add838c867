import pytest

from latenthive.actors.tasks.base import Outcome
from latenthive.cluster.training.design_choice import choose_fallback_design

TASK_COUNT = 128


def make_outcomes(is_solved):
    return {f"{n:03}": Outcome(reward=float(is_solved(n)), success=is_solved(n)) for n in range(TASK_COUNT)}


@pytest.mark.parametrize(
    "latent, none, text, expected, max_run_count",
    [
        (lambda n: True, lambda n: False, lambda n: True, None, 0),
        (lambda n: n % 2, lambda n: False, lambda n: n % 4 == 1, None, 32),
        (lambda n: n % 2, lambda n: False, lambda n: n % 2 or n < 8, None, 16 + TASK_COUNT),
        (lambda n: n % 2, lambda n: False, lambda n: n % 2 or n < 10, "text", 16 + TASK_COUNT),
        (lambda n: n % 4 == 0, lambda n: True, lambda n: n % 2 == 0, "none", 2 * TASK_COUNT),
    ],
    ids=["cannot be beaten", "both worse", "four wins", "five wins", "largest lead"],
)
async def test_fallback_needs_a_significant_lead_and_stops_early(latent, none, text, expected, max_run_count):
    outcomes, run_ids = {"none": make_outcomes(none), "text": make_outcomes(text)}, []

    async def run_tasks(design, task_ids):
        run_ids.extend(task_ids)
        return {id: outcomes[design][id] for id in task_ids}

    assert await choose_fallback_design(make_outcomes(latent), run_tasks) == expected
    assert len(run_ids) <= max_run_count
