import pytest

from latenthive.actors.runtime.flush_pacing import MAX_INTERVAL_SECONDS, FlushPacer


@pytest.mark.parametrize(
    ("call_count", "transit_seconds", "expected_interval"),
    [
        pytest.param(1, 0.05, 0.0, id="sequential calls on a slow network"),
        pytest.param(50, 0.001, 0.0, id="concurrent calls without queueing"),
        pytest.param(50, 0.007, 0.02, id="concurrent calls that queue"),
        pytest.param(50, 60.0, MAX_INTERVAL_SECONDS, id="stalled actor"),
    ],
)
def test_flush_interval_requires_both_concurrency_and_queueing(call_count, transit_seconds, expected_interval):
    pacer = FlushPacer()
    for _ in range(200):
        pacer.record_batch(call_count, transit_seconds)
    assert pacer.get_interval_seconds() == pytest.approx(expected_interval)


def test_flush_interval_returns_to_zero_after_overload():
    pacer = FlushPacer()
    for call_count, transit_seconds in [(50, 60.0)] * 200 + [(1, 0.001)] * 50:
        pacer.record_batch(call_count, transit_seconds)
    assert pacer.get_interval_seconds() == 0
