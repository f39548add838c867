"""Studies on real Ray, Redis and shards, with simulated models."""

import bisect

import pytest

from latenthive.cluster.studies.plan import plan_study
from latenthive.cluster.studies.runner import run_study
from latenthive.memory_hierarchy.io.history_files import read_history
from latenthive.protocols.checker import check, pair_events, staleness

DELAY = 0.3
STALENESS = f"""
study = "staleness"
[all]
simulation.enabled = true
faults.delay_seconds = {DELAY}
cluster = {{ agents = 4, agent_actors = 1 }}
workload = {{ topics = 1, read_rate = 20, write_rate = 4 }}
[sweeps.levels.cases]
eventual = {{ consistency.level = "eventual", workload.seconds = 10 }}
strong = {{ consistency.level = "strong", cluster.agent_actors = 2, workload = {{ seconds = 1.5, write_rate = 20 }} }}
"""
SCALING = """
study = "scaling"
[all]
simulation = { enabled = true, turn_seconds = 0.25, engine_capacity = 4 }
cluster = { agents = 16, agent_actors = 1 }
bank.shards = 1
team.name = "solo"
workload = { entries = 50, queries = 4, write_share = 0.2, warm_turns = 0, seconds = 1.5, project_to = 2 }
"""


def run_study_toml(output_directory, text):
    (output_directory / "study.toml").write_text(text)
    return run_study(plan_study(output_directory / "study.toml"), output_directory)


@pytest.fixture(scope="module")
def results_by_level(ray_cluster, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("staleness")
    rows = run_study_toml(output_directory, STALENESS)
    return {row["level"]: (row, read_history(output_directory / "histories" / f"{row['cell']}.jsonl")) for row in rows}


def test_strong_reads_are_never_stale(results_by_level):
    row, _ = results_by_level["strong"]
    assert row["reads"] and row["writes"] and row["simulated"]
    assert row["stale_read_rate"] == row["differed_rate"] == row["closed_form"] == row["violations"] == 0


def test_eventual_under_delay_matches_the_closed_form(results_by_level):
    row, history = results_by_level["eventual"]
    assert row["closed_form"] == pytest.approx(DELAY / (1 / 4 + DELAY + 1 / 80))
    assert 0 < row["stale_read_rate_low"] <= row["closed_form"] <= row["stale_read_rate_high"] < 1
    assert row["differed_rate"] == row["stale_read_rate"]  # Every write changes the one answer.
    assert row["verdict"] == "ok" and not check(history, "strong").ok
    assert 0 < row["composer_calls"] <= row["writes"] + 2 and row["searches_local"] > row["searches_bank"] > 0


def test_stale_reads_match_replay_of_recorded_timestamps(results_by_level):
    """Replays the closed form's model on the recorded timestamps, without using versions."""
    _, history = results_by_level["eventual"]
    writes = [op.end_time for op in pair_events(history) if op.f == "remember"][1:]
    cached_version, match_count, reads = 0, 0, staleness(history)
    for read in reads:
        head_version = bisect.bisect(writes, read.time)
        cached_version = head_version if bisect.bisect(writes, read.time - DELAY) > cached_version else cached_version
        match_count += read.stale == (cached_version < head_version)
    assert match_count > 0.8 * len(reads)


def test_scaling_reports_saturated_engine_and_flags_projections(ray_cluster, tmp_path):
    measured, *projected = run_study_toml(tmp_path, SCALING)
    assert measured["simulated"] and not measured["projected"]
    assert measured["turns_per_second"] <= 16 and measured["bottleneck"] == "engines"
    assert measured["writes"] and measured["latent_hit_rate"] > 0 and measured["memory_mb"] > 200
    assert all(measured[f"{part}_cpu_ms"] > 0 for part in ("driver", "agents", "shards", "engines"))
    assert [(row["projected"], row["turns_per_second"]) for row in projected] == [(True, 16), (True, 32)]
