"""A cell's row and curves. Staleness comes from the history, through the checker, and never from a cache."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from ....actors.tasks.matching import is_correct
from ....protocols.checker import Operation, Staleness, check, pair_events, staleness
from ..base import Cell, Curve, Measurement, Row
from ..measures import compute_percentiles, compute_ratio, estimate_correlated_rate
from .trial import Trial, get_population_size
from .workload import StalenessWorkload, TopicDataset

_STEPS = tuple(scale * 10.0**power for power in range(-3, 5) for scale in (1, 2, 5))
"""The x values of curves, the same for every cell so that seeds can be pooled."""


def predict_stale_read_rate(cell: Cell[StalenessWorkload]) -> float | None:
    """The expected stale-read rate, where the model holds.

    A cache that has just refreshed is fresh until the next write, for 1/w on average. It is then stale until that
    write's invalidation arrives, or a later one's if it is lost. The next read, 1/r later, refreshes it.
    """
    config, workload, faults = cell.config, cell.workload, cell.config.faults
    if config.consistency.level == "strong" or not workload.write_rate:
        return 0.0
    agent_count, cache_count = get_population_size(config)
    other_faults = faults.jitter_seconds or faults.reorder or faults.duplicate or faults.pause_fills or faults.drop == 1
    # With more topics or caches, one search's refill can refresh another's, and the rate is lower.
    is_single_cache = config.simulation.enabled and workload.topics == cache_count == 1
    if config.consistency.level != "eventual" or other_faults or not is_single_cache:
        return None
    stale_seconds = faults.delay_seconds + faults.drop / (1 - faults.drop) / workload.write_rate
    if stale_seconds > config.consistency.converge_seconds / 4:
        return None
    return stale_seconds / (1 / workload.write_rate + stale_seconds + 1 / (agent_count * workload.read_rate))


def analyse_trial(cell: Cell[StalenessWorkload], trial: Trial) -> Measurement:
    config, seconds = cell.config, trial.end_time - trial.start_time
    all_reads = [read for read in staleness(trial.events) if read.f != "read"]
    reads = [read for read in all_reads if trial.start_time <= read.time < trial.end_time]
    stale_reads, times = [read for read in reads if read.stale], [read.time for read in reads]
    writes = [op for op in pair_events(trial.events) if op.f == "remember" and op.argument[0]["id"] in trial.revisions]
    # The correlation time of reads: the mean interval between writes plus the longest staleness.
    correlation_seconds = (
        1 / (cell.workload.write_rate or math.inf) + max((read.seconds for read in stale_reads), default=0.0) or seconds
    )
    verdict, tiers = check(trial.events), Counter(read.tier for read in reads)
    agent_count, cache_count = get_population_size(config)
    row: Row = {
        "level": config.consistency.level,
        "agents": agent_count,
        "caches": cache_count,
        "reads": len(reads),
        "writes": sum(trial.start_time <= (write.end_time or 0.0) < trial.end_time for write in writes),
        "seconds": seconds,
        **estimate_correlated_rate("stale_read_rate", times, [read.stale for read in reads], correlation_seconds),
        "closed_form": predict_stale_read_rate(cell),
        **estimate_correlated_rate("differed_rate", times, [read.differed for read in reads], correlation_seconds),
        "undecided_rate": compute_ratio(sum(not read.certain for read in reads), len(reads)),
        **compute_percentiles("age_versions", [read.versions for read in stale_reads]),
        **compute_percentiles("age_seconds", [read.seconds for read in stale_reads]),
        **compute_percentiles("latency_ms", [read.latency for read in reads], 1000),
        **{f"searches_{tier}": compute_ratio(tiers[tier], len(reads)) for tier in ("local", "redis", "bank")},
        **_summarize_latents(trial),
        "verdict": {True: "ok", False: "violated", None: "undecided"}[verdict.ok],
        "violations": sum(verdict.counts.values()),
    }
    if not config.simulation.enabled:
        row |= _summarize_accuracy(cell, trial, all_reads, writes, correlation_seconds)
    curves = {
        "age_versions": _compute_cdf([read.versions for read in stale_reads], 1),
        "age_seconds": _compute_cdf([read.seconds for read in stale_reads], 0),
        "fresh_after_write": _compute_freshness_curve(reads),
    }
    return Measurement(row, curves)


def _summarize_latents(trial: Trial) -> Row:
    tier_counts, composer_calls = Counter[str](), 0
    for before, after in zip(trial.stats_before, trial.stats_after, strict=True):
        tier_counts.update({tier: count - before.latents.get(tier, 0) for tier, count in after.latents.items()})
        composer_calls += after.composer_calls - before.composer_calls
    total = tier_counts.total()
    shares = {f"latents_{tier}": compute_ratio(tier_counts[tier], total) for tier in ("local", "redis", "composer")}
    return {
        **shares,
        "composer_calls": composer_calls,
        "composer_calls_saved": compute_ratio(max(0, total - composer_calls), total),
    }


def _summarize_accuracy(
    cell: Cell[StalenessWorkload],
    trial: Trial,
    reads: Sequence[Staleness],
    writes: Sequence[Operation],
    correlation_seconds: float,
) -> Row:
    """An answer is correct if its revision was current during the episode's reads, and outdated if it was older."""
    dataset, match = TopicDataset(simulated=False), cell.config.tasks.match
    reads_by_agent, writes_by_topic = defaultdict[str, list[Staleness]](list), defaultdict[int, list[Operation]](list)
    for read in reads:
        reads_by_agent[str(read.process).partition("@")[0]].append(read)
    for write in writes:
        writes_by_topic[trial.revisions[write.argument[0]["id"]][0]].append(write)

    def matches_any_revision(text: str, topic: int, revisions: range) -> bool:
        return any(
            is_correct(text, dataset.build_questions(topic, revision)[0].answers, match) for revision in revisions
        )

    times, correct_flags, outdated_flags, differed_flags = [], [], [], []
    for answer in trial.answers:
        episode_reads = reads_by_agent[answer.agent]
        if episode_reads and trial.start_time <= episode_reads[0].time < trial.end_time:
            start_time, end_time = episode_reads[0].time, max(read.time + read.latency for read in episode_reads)
            min_revision = sum((write.end_time or math.inf) < start_time for write in writes_by_topic[answer.topic])
            max_revision = sum((write.start_time or 0.0) <= end_time for write in writes_by_topic[answer.topic])
            times.append(start_time)
            correct_flags.append(matches_any_revision(answer.text, answer.topic, range(min_revision, max_revision + 1)))
            outdated_flags.append(
                not correct_flags[-1] and matches_any_revision(answer.text, answer.topic, range(min_revision))
            )
            differed_flags.append(any(read.differed for read in episode_reads))
    outcomes = Counter(zip(differed_flags, correct_flags, strict=True))
    return {
        "episodes": len(correct_flags),
        **estimate_correlated_rate("accuracy", times, correct_flags, correlation_seconds),
        "outdated_answer_rate": compute_ratio(sum(outdated_flags), len(correct_flags)),
        "accuracy_when_same": compute_ratio(outcomes[False, True], differed_flags.count(False)),
        "accuracy_when_differed": compute_ratio(outcomes[True, True], differed_flags.count(True)),
    }


def _compute_cdf(ages: Sequence[float], min_step: float) -> Curve:
    """The share of the ages that are at most x, up to the first x that covers them all."""
    if not ages:
        return []
    sorted_ages, steps = sorted(ages), _STEPS[: bisect.bisect_left(_STEPS, max(ages)) + 1]
    return [(step, bisect.bisect_right(sorted_ages, step) / len(sorted_ages)) for step in steps if step >= min_step]


def _compute_freshness_curve(reads: Sequence[Staleness]) -> Curve:
    """The fraction of fresh reads, binned by time since the last write. Each x is a bin's inclusive upper edge."""
    bins = defaultdict[float, list[bool]](list)
    for read in reads:
        if read.since_write is not None:
            bins[_STEPS[bisect.bisect_left(_STEPS, read.since_write)]].append(not read.stale)
    return [(step, sum(fresh_flags) / len(fresh_flags)) for step, fresh_flags in sorted(bins.items())]
