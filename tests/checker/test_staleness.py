import math
import random

import pytest
from history_scripts import HistoryBuilder

from latenthive.protocols.checker import staleness


def test_staleness_reports_lag_age_and_latency():
    script = HistoryBuilder()
    script.add_recall("b", [0, 0], {})
    for script.now, id, shard, seq in [(1.0, "e", 0, 1), (2.0, "f", 0, 2), (4.0, "g", 1, 1)]:
        script.add_remember("a", id, seq, shard=shard)
    script.now = 5.0
    read = script.add_recall("b", [1, 0], {"e": 0.5}, done=False, level={"name": "eventual"})
    script.now = 5.25
    script.complete_operation(read)
    first, second = staleness(script.events)
    assert (first.stale, first.versions, first.seconds, first.since_write) == (False, 0, 0, None)
    assert (second.stale, second.versions, second.seconds, second.since_write) == (True, 2, 3.0, 1.0)
    assert (second.line, second.latency, second.tier, second.level) == (9, 0.25, "local", "eventual")


@pytest.mark.parametrize(
    ("fresh", "differed", "certain"), [({"f": 0.9}, True, True), ({"e": 0.5}, False, True), (None, False, False)]
)
def test_staleness_infers_differed_from_fresh_read(fresh, differed, certain):
    script = HistoryBuilder()
    script.add_remember("a", "e", 1)
    script.add_remember("a", "f", 2)
    script.add_recall("b", [1, 0], {"e": 0.5})
    if fresh:
        script.add_recall("c", [2, 0], fresh)
    row = staleness(script.events)[0]
    assert (row.stale, row.differed, row.certain) == (True, differed, certain)


def test_staleness_sets_differed_for_old_composer_source_or_record():
    script = HistoryBuilder()
    script.add_publish("a", 1)
    script.add_recall("b", [0, 0], {}, composer=0)
    script.add_remember("a", "old", 1, task="t")
    script.add_remember("a", "new", 2, task="t")
    script.add_recall("b", [1, 0], {"old": 0.5}, composer=1)
    script.add_write("a", 1)
    script.add_read("b", None)
    assert [(row.differed, row.versions) for row in staleness(script.events)] == [(True, 1)] * 3


def test_stale_rate_matches_closed_form_for_poisson_writes_and_fixed_delay():
    rng, script, rate, delay, read_count = random.Random(0), HistoryBuilder(), 2.0, 0.3, 2000
    write_times, next_write_time = [], rng.expovariate(rate)
    for read_time in range(1, read_count + 1):
        while next_write_time < read_time:
            script.now = next_write_time
            write_times.append(next_write_time)
            script.add_remember("a", f"e{len(write_times)}", len(write_times), namespace="elsewhere")
            next_write_time += rng.expovariate(rate)
        script.now = float(read_time)
        script.add_recall("b", [len(write_times) - sum(time > read_time - delay for time in write_times[-20:]), 0], {})
    rows = staleness(script.events)
    expected = 1 - math.exp(-rate * delay)
    assert sum(row.stale for row in rows) / read_count == pytest.approx(expected, abs=3 * math.sqrt(0.25 / read_count))
    assert all(row.stale == (row.since_write is not None and row.since_write < delay) for row in rows)
    assert max(row.seconds for row in rows) < delay
