"""Random sampling for workloads, and summary statistics of their measurements."""

import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from ..evaluation import compute_wilson_interval
from .base import Row

_MIN_BLOCKS, _MAX_BLOCKS = 3, 30


class ZipfSampler:
    """Draws rank i, from 0, with a weight of (i + 1) ** -skew. A skew of 0 is uniform."""

    def __init__(self, size: int, skew: float) -> None:
        self._ranks = range(size)
        self._cumulative = list(itertools.accumulate((rank + 1) ** -skew for rank in self._ranks))

    def sample_rank(self, rng: random.Random) -> int:
        return rng.choices(self._ranks, cum_weights=self._cumulative)[0]


def sample_poisson_times(rng: random.Random, rate: float, seconds: float) -> Iterator[float]:
    arrival_time = 0.0
    while rate and (arrival_time := arrival_time + rng.expovariate(rate)) < seconds:
        yield arrival_time


def estimate_correlated_rate(
    name: str, times: Sequence[float], flags: Sequence[bool], correlation_seconds: float
) -> Row:
    """The fraction of true `flags`, with a 95% interval that allows for autocorrelation over time.

    The run is split into blocks of at least `correlation_seconds`, which are treated as independent samples (batch
    means). The interval is never narrower than the Wilson interval for independent flags.
    """
    from scipy.special import stdtrit

    if not flags:
        return dict.fromkeys((name, f"{name}_low", f"{name}_high"))
    share = sum(flags) / len(flags)
    block_count = int(np.clip((max(times) - min(times)) / correlation_seconds, _MIN_BLOCKS, _MAX_BLOCKS))
    block_residuals, _ = np.histogram(times, block_count, weights=np.asarray(flags, float) - share)
    half_width = float(
        stdtrit(block_count - 1, 0.975)
        * np.sqrt(np.square(block_residuals).sum() * block_count / (block_count - 1))
        / len(flags)
    )
    low, high = compute_wilson_interval(sum(flags), len(flags))
    return {
        name: share,
        f"{name}_low": max(0.0, min(low, share - half_width)),
        f"{name}_high": min(1.0, max(high, share + half_width)),
    }


def compute_percentiles(name: str, values: Sequence[float], scale: float = 1.0) -> Row:
    """Columns such as `latency_ms_p95`."""
    ranks = (50, 95, 99)
    quantiles = (
        (np.percentile(values, ranks, method="inverted_cdf") * scale).tolist() if values else [None] * len(ranks)
    )
    return {f"{name}_p{rank}": value for rank, value in zip(ranks, quantiles, strict=True)}


def compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
