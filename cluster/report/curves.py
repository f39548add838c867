"""The charts of a run."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from ..storage.result_records import CacheRecord, ResultsRecord
from ..training.progress import Candidate
from .charts import Chart, Series, VerticalLine

MAX_POINTS = 1000
_PERCENTILES = (1, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
_TIER_ORDER = {"local": 0, "redis": 1}


def build_result_chart(results: ResultsRecord) -> Chart:
    rows = results.table.values()
    low, high = zip(*(row.interval for row in rows), strict=True)
    series = Series("", list(results.table), [row.accuracy for row in rows], low, high)
    return Chart("Test accuracy", "", "Accuracy", (series,), "bar", note="With 95% Wilson intervals.", percent=True)


def build_learning_charts(metrics: Sequence[Mapping[str, Any]], best: Candidate | None) -> list[Chart]:
    def build_chart(
        stage: str, title: str, y: str, note: str, lines: Mapping[str, str], **options: Any
    ) -> Chart | None:
        rows = sorted((row for row in metrics if row["stage"] == stage), key=lambda row: row["step"])
        if not rows:
            return None
        bin_size = math.ceil(len(rows) / MAX_POINTS)
        bins = [rows[start : start + bin_size] for start in range(0, len(rows), bin_size)]
        steps = [rows[-1]["step"] for rows in bins]
        series = tuple(
            Series(name, steps, [fmean(row[key] for row in rows) for rows in bins]) for key, name in lines.items()
        )
        note += f" Each point is the mean of {bin_size} steps." * (bin_size > 1)
        x = {"drafter": "Drafter step", "warm_start": "Warm-start step"}.get(stage, "LMPO step")
        return Chart(title, x, y, series, note=note, **options)

    charts = (
        build_chart("drafter", "Drafter loss", "Cross-entropy", "Per reply word, on each batch.", {"loss": ""}),
        build_chart("warm_start", "Warm-start loss", "Cross-entropy", "Per reply token, on each batch.", {"loss": ""}),
        build_chart("lmpo", "Reward", "Mean reward", "Of the rollouts sampled for each step.", {"mean_reward": ""}),
        build_chart(
            "validation",
            "Validation",
            "Score",
            "Greedy, on held-out training tasks. The composer with the best reward is kept.",
            {"mean_reward": "mean reward", "accuracy": "accuracy"},
            marks=(VerticalLine(best.step, "chosen"),) if best else (),
        ),
        build_chart(
            "lmpo", "Lag", "Steps behind", "How far the sampling composer was behind the learner.", {"lag": ""}
        ),
        build_chart(
            "lmpo",
            "Off-policy drift",
            "Share of tokens",
            "Tokens whose ratio was clipped, and the effective sample size of their importance weights.",
            {"clipped_share": "clipped", "effective_sample_size": "effective sample size"},
            percent=True,
        ),
        build_chart(
            "lmpo", "Throughput", "Rollouts per second", "The mean since LMPO began.", {"rollouts_per_second": ""}
        ),
    )
    return [chart for chart in charts if chart]


def build_tier_chart(caches: Sequence[CacheRecord], latencies: Mapping[str, Sequence[float]]) -> Chart | None:
    """Uses the agents' counters in `caches`, or else the history's `latencies`."""
    if caches:
        counts: dict[str, Counter[Any]] = {
            "searches": sum((Counter(cache.searches) for cache in caches), Counter()),
            "latents": sum((Counter(cache.latents) for cache in caches), Counter()),
        }
        calls, revalidations, failures = (
            sum(getattr(cache, name) for cache in caches)
            for name in ("composer_calls", "revalidations", "redis_failures")
        )
        note = f"Composer calls: {calls:,}. Searches revalidated: {revalidations:,}. Redis failures: {failures:,}."
    else:
        counts = {"reads": Counter({tier: len(seconds) for tier, seconds in latencies.items()})}
        note = "Counted in the history."
    tiers = _sort_tiers(set().union(*counts.values()))
    series = tuple(Series(name, tiers, [count[tier] for tier in tiers]) for name, count in counts.items() if count)
    return Chart("Hits per tier", "Served by", "Requests", series, "bar", note=note) if series else None


def build_latency_chart(latencies: Mapping[str, Sequence[float]]) -> Chart | None:
    series = []
    for tier in _sort_tiers(latencies):
        sorted_latencies = sorted(latencies[tier])
        milliseconds = [1000 * sorted_latencies[math.ceil(len(sorted_latencies) * p / 100) - 1] for p in _PERCENTILES]
        series.append(Series(f"{tier} ({len(sorted_latencies):,})", _PERCENTILES, milliseconds))
    note = "Of every completed search and recall in the history, by the tier that served it. Queueing is included."
    return Chart("Read latency", "Percentile", "Milliseconds", tuple(series), log_y=True, note=note) if series else None


def _sort_tiers(tiers: Iterable[str]) -> list[str]:
    return sorted(tiers, key=lambda tier: (_TIER_ORDER.get(tier, len(_TIER_ORDER)), tier))
