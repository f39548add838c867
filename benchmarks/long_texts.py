"""Nearest-neighbour accuracy on Banking77 when every question is inserted into one long template.

python benchmarks/long_texts.py DATA/banking77/train.csv
"""

import sys

import numpy as np

from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.selection import sample_tasks
from latenthive.memory_hierarchy.designs.settings import MemorySettings
from latenthive.memory_hierarchy.models.embedding import Embedder

STORED_COUNT, QUERY_COUNT = 600, 200
RULES = "".join(f"Rule {n}: clerks at window {n} must stay polite and record each visit. " for n in range(24))
TEMPLATES = {"alone": "{}", "at the end": RULES + "{}", "at the start": "{} " + RULES, "inside": RULES + "{} " + RULES}


def main() -> None:
    tasks = sample_tasks(load_tasks(sys.argv[1]), STORED_COUNT + QUERY_COUNT, seed=0)
    answers = np.array([task.gold for task in tasks])
    for version in (1, 2):
        embedder = Embedder(MemorySettings().embedder, version=version)
        for name, template in TEMPLATES.items():
            vectors = embedder.embed_texts([template.format(task.question) for task in tasks]).astype(np.float64)
            nearest_indices = (vectors[STORED_COUNT:] @ vectors[:STORED_COUNT].T).argmax(axis=1)
            print(
                f"version {version}, question {name}: {(answers[nearest_indices] == answers[STORED_COUNT:]).mean():.1%}"
            )


if __name__ == "__main__":
    main()
