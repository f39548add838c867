import random

import pytest

from latenthive.cluster.config import Config
from latenthive.cluster.evaluation import compute_wilson_interval
from latenthive.cluster.studies import lag
from latenthive.cluster.studies.base import Cell, CellResult
from latenthive.cluster.studies.measures import ZipfSampler, estimate_correlated_rate, sample_poisson_times
from latenthive.cluster.studies.plots import pool_seeds
from latenthive.cluster.studies.scaling.study import ScalingStudy
from latenthive.cluster.studies.scaling.workload import ScalingWorkload
from latenthive.cluster.studies.staleness.agents import EpisodeAnswer
from latenthive.cluster.studies.staleness.analysis import analyse_trial, predict_stale_read_rate
from latenthive.cluster.studies.staleness.trial import Trial
from latenthive.cluster.studies.staleness.workload import StalenessWorkload, TopicDataset


def make_single_cache_cell(delay, drop=0.0, **workload):
    keys = {"consistency.level": "eventual", "simulation.enabled": True, "cluster.agents": 1}
    config = Config().override(keys | {"faults.delay_seconds": delay, "faults.drop": drop})
    return Cell("", None, (), config, StalenessWorkload(topics=1, **workload))


def simulate_reads(cell, rng):
    """Simulates a cache that refreshes on its first read after it receives an invalidation for a newer version."""
    workload, faults = cell.workload, cell.config.faults
    writes = list(sample_poisson_times(rng, workload.write_rate, workload.seconds))
    invalidations = [
        (timestamp + faults.delay_seconds, n) for n, timestamp in enumerate(writes, 1) if rng.random() >= faults.drop
    ]
    cached_version = head = min_version = 0
    for timestamp in sample_poisson_times(rng, workload.read_rate, workload.seconds):
        while head < len(writes) and writes[head] < timestamp:
            head += 1
        while invalidations and invalidations[0][0] < timestamp:
            min_version = invalidations.pop(0)[1]
        cached_version = head if min_version > cached_version else cached_version
        yield timestamp, cached_version < head


@pytest.mark.parametrize("drop", [0, 0.5])
def test_batch_means_intervals_cover_closed_form_and_wilson_intervals_do_not(drop):
    cell = make_single_cache_cell(0.25, drop, seconds=30, write_rate=4, read_rate=100)
    covered_count = 0
    wilson_covered_count = 0
    expected = predict_stale_read_rate(cell)
    for seed in range(100):
        times, flags = zip(*simulate_reads(cell, random.Random(seed)), strict=True)
        row = estimate_correlated_rate("rate", times, flags, 1.0)
        covered_count += row["rate_low"] <= expected <= row["rate_high"]
        low, high = compute_wilson_interval(sum(flags), len(flags))
        wilson_covered_count += low <= expected <= high
    assert 88 <= covered_count < 100 and wilson_covered_count < 60


def test_rate_interval_is_nonempty_for_zero_rate_and_none_without_samples():
    row = estimate_correlated_rate("rate", range(100), [False] * 100, 1.0)
    assert row["rate"] == 0 == pytest.approx(row["rate_low"]) and 0 < row["rate_high"] < 0.05
    assert set(estimate_correlated_rate("rate", [], [], 1.0).values()) == {None}


def test_pool_seeds_narrows_interval_only_if_independent():
    seeds = [CellResult(make_single_cache_cell(0), {"rate": 0.5, "rate_low": 0.3, "rate_high": 0.9}, {})] * 4
    assert pool_seeds(seeds, "rate") == pytest.approx((0.5, 0.3, 0.9))
    assert pool_seeds(seeds, "rate", independent=True) == pytest.approx((0.5, 0.4, 0.7))


def test_pool_seeds_band_spans_all_seed_values():
    rows = [{"rate": rate, "rate_low": rate - 0.1, "rate_high": rate + 0.1} for rate in (0.1, 0.9)]
    assert pool_seeds([CellResult(make_single_cache_cell(0), row, {}) for row in rows], "rate") == pytest.approx(
        (0.5, 0.1, 0.9)
    )


def test_zipf_frequencies_are_inverse_to_rank():
    rng, zipf = random.Random(0), ZipfSampler(3, 1.0)
    draws = [zipf.sample_rank(rng) for _ in range(11_000)]
    assert [draws.count(rank) for rank in range(3)] == pytest.approx([6000, 3000, 2000], rel=0.06)


def test_analyse_trial_grades_answers_against_revision_current_at_read_time():
    events = []

    def record_operation(process, f, argument, start_time, end_time, result, **fields):
        events.append({"process": process, "type": "invoke", "f": f, "value": argument, "time": start_time, **fields})
        events.append({"process": process, "type": "ok", "f": f, "value": result, "time": end_time})

    for revision, start_time in enumerate([0.0, 2.0]):
        entry = {"id": f"r{revision}", "namespace": "n", "text": "q", "task": "t"}
        record_operation("writer", "remember", [entry], start_time, start_time + 1, [{"shard": 0, "seq": revision + 1}])
    answers = []
    # Before the write; during it, either way; after it, stale; after it, fresh; fresh, but a wrong answer.
    for number, (timestamp, read_revision, answer_revision) in enumerate(
        [(1.5, 0, 0), (2.4, 0, 0), (2.6, 1, 1), (4, 0, 0), (5, 1, 1), (6, 1, 9)]
    ):
        retrieval = {
            "shards": [read_revision + 1],
            "sources": [{"id": f"r{read_revision}", "score": 1.0}],
            "tier": "local",
        }
        query, level = {"text": "q", "k": 1, "namespaces": ["n"]}, {"name": "eventual", "seconds": 60}
        record_operation(
            f"agent/{number}@cache", "retrieve", query, timestamp, timestamp + 0.01, retrieval, level=level
        )
        answers.append(
            EpisodeAnswer(f"agent/{number}", 0, TopicDataset(False).build_questions(0, answer_revision)[0].gold)
        )
    trial = Trial(sorted(events, key=lambda event: event["time"]), 0, 10, [], [], answers, {"r1": (0, 1)})
    measurement = analyse_trial(Cell("", None, (), Config(), StalenessWorkload()), trial)
    expected = {
        "accuracy": 4 / 6, "outdated_answer_rate": 1 / 6, "accuracy_when_same": 4 / 5, "accuracy_when_differed": 0,
        "stale_read_rate": 1 / 6, "differed_rate": 1 / 6, "age_seconds_p50": 1, "age_versions_p50": 1, "violations": 0,
    }  # fmt: skip
    assert {name: measurement.values[name] for name in expected} == pytest.approx(expected)
    assert measurement.curves["fresh_after_write"] == [(0.5, 1), (1, 0), (2, 1), (5, 1)]


@pytest.mark.parametrize(
    ("steps", "seconds", "learner_idle", "agents_idle"),
    [
        ([(0, 2, 13), (0, 2, 16), (0, 2, 19)], 9, 6, 3),  # Sequential: 2 s to collect, 1 s to train.
        ([(0, 2, 13), (1, 0, 14), (1, 1, 16)], 6, 3, 2),  # Collecting from 0 to 2, and from 3 to 5.
    ],
)
def test_lag_analysis_computes_learner_and_agent_idle_shares(steps, seconds, learner_idle, agents_idle):
    common_fields = {"seconds": 1, "collect_seconds": 2, "mean_reward": 0.5, "groups_with_signal": 0}
    metrics = [
        {
            "stage": "lmpo",
            "step": step,
            "lag": step_lag,
            "learner_idle_seconds": idle_seconds,
            "elapsed": elapsed,
            **common_fields,
        }
        for step, (step_lag, idle_seconds, elapsed) in enumerate(steps, 1)
    ]
    row = lag.analyse_metrics(
        [*metrics, {"stage": "validation", "step": 0, "accuracy": 0.5, "tasks": 4}], Config()
    ).values
    shares = learner_idle / seconds, agents_idle / seconds
    assert (row["seconds"], row["learner_idle_share"], row["agents_idle_share"]) == pytest.approx((seconds, *shares))


def test_projection_scales_with_engines_until_another_bottleneck():
    times = {"engine_busy_ms": 10, "composer_busy_ms": 0.1, "driver_cpu_ms": 0.5, "shards_cpu_ms": 0.4, "shards": 2}
    row = dict.fromkeys(["redis_cpu_ms", "agents_cpu_ms", "ray_cpu_ms"], 0.1) | times
    rows = ScalingStudy().compute_projections(
        CellResult(Cell("", None, (), Config(), ScalingWorkload(project_to=64)), row, {})
    )
    assert [round(row["turns_per_second"]) for row in rows] == [100, 200, 400, 800, 1600, 2000, 2000]
    assert [row["bottleneck"] for row in rows[4:6]] == ["engines", "driver"]
    assert all(row["projected"] for row in rows)
