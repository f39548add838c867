"""Long interleaved histories, from a simulated bank whose cache satisfies a level by construction."""

import pytest
from simulated_histories import SimulatedBank

from latenthive.protocols.checker import check, staleness


def generate_history(level, seed=0, **options):
    return SimulatedBank(level, seed=seed, sessions=12, queries=20, tasks=30, **options).generate_history(2000)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("level", ["strong", "bounded", "causal", "eventual"])
def test_simulated_history_satisfies_its_level_and_is_stale_unless_strong(level, seed):
    events = generate_history(level, seed)
    assert check(events).ok is True
    stale_count = sum(row.stale for row in staleness(events))
    assert (stale_count == 0) is (level == "strong")
    assert check(events, "strong").counts.get("stale-read", 0) == stale_count


def test_eventual_history_violates_stronger_levels():
    events = generate_history("eventual")
    assert set(check(events, "causal").counts) == {"read-your-writes", "monotonic-reads", "missed-dependency"}
    assert set(check(events, "bounded", versions=8).counts) == {"too-many-versions"}


def test_check_detects_stale_results_reported_as_current():
    events = generate_history("eventual", report_head=True)
    assert set(check(events, "strong").counts) == {"omitted-entry", "superseded-entry"}
    assert any(row.stale for row in staleness(events))
