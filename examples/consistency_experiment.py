"""How often does an agent act on a corrected answer's old version, when half of all invalidations are lost?

python examples/consistency_experiment.py [KEY=VALUE ...]

The models are simulated. The bank, Redis, the agents' caches and the checker are real.
"""

import sys
import tempfile
from pathlib import Path

from latenthive.cluster import Hive
from latenthive.memory_hierarchy.io.history_files import read_history
from latenthive.protocols.checker import check
from latenthive.protocols.levels import LEVELS, Level

ROUNDS = 20
SETTINGS = ["simulation.enabled=true", "memory.k=1", "faults.drop=0.5", "consistency.max_seconds=0.05"]


def stale_reads(hive: Hive, level: Level) -> int:
    """This process writes; an agent in another process reads straight afterwards."""
    task, stale = f"Which gate does the {level} flight leave from?", 0
    for gate in range(ROUNDS):
        (newest,) = hive.remember({task: f"gate {gate}"})
        recalled = hive.generate(task, level=level).retrieval
        stale += recalled is None or newest not in recalled.ids
    return stale


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with Hive(folder, overrides=[*SETTINGS, *sys.argv[1:]], history=True) as hive:
            for level in LEVELS:
                print(f"{level}: {stale_reads(hive, level)} of {ROUNDS} reads were stale")
        history = read_history(Path(folder, "history.jsonl"))
    print("Every read kept the promise of its own level:", check(history).ok)
    print("Every read would pass as strong:", check(history, "strong").ok)
