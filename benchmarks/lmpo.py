"""What LMPO adds to a short warm start: test accuracy before and after it, for several seeds, at lag 2.

python benchmarks/lmpo.py banking77/train.csv banking77/test.csv

Each seed has its own warm start, and its own sample of the test tasks. Exits with 1 if the mean gain is under 8 points.
"""

import argparse
import statistics
import sys
import tempfile

from latenthive.cluster import Hive

SETTINGS = {
    "composer.readout": "grounded",
    "team.name": "solo",
    "sampling.max_new_tokens": 16,
    "warm_start.steps": 6,
    "lmpo.steps": 40,
    "lmpo.lr": 3e-4,
    "lmpo.max_lag": 2,
    "lmpo.validate_every": 40,
    "run.validation": 48,
    "memory.grow": False,  # Otherwise the gain might come from a better bank instead of the composer.
}
TARGET_GAIN = 0.08


def measure_accuracies(train: str, test: str, limit: int, seed: int) -> list[float]:
    scores = []
    with tempfile.TemporaryDirectory() as run_directory:
        for steps in (0, SETTINGS["lmpo.steps"]):
            with Hive(run_directory, overrides=SETTINGS | {"seed": seed, "lmpo.steps": steps}) as hive:
                hive.train(train)
                scores.append(hive.evaluate(test, limit).accuracy)
    return scores


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--limit", type=int, default=200, help="test tasks")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    gains = []
    for seed in options.seeds:
        accuracy_before, accuracy_after = measure_accuracies(options.train, options.test, options.limit, seed)
        gains.append(accuracy_after - accuracy_before)
        print(f"seed {seed}: {accuracy_before:.1%} after the warm start, {accuracy_after:.1%} after LMPO", flush=True)
    print(f"mean gain: {100 * statistics.fmean(gains):.1f} points")
    return 0 if statistics.fmean(gains) >= TARGET_GAIN else 1


if __name__ == "__main__":
    sys.exit(main())
