"""A generated task that only memory can solve: which code name handles a request at an invented help desk.

Code names are random, so no model can guess them. The test split's wordings never occur in the training split.
Each topic's code name has revisions, so that a memory can become stale.
"""

import random
from dataclasses import dataclass, field
from functools import lru_cache

from ...protocols.errors import InputError
from .builtin_wordings import ADJECTIVES, NOUNS, REQUESTS, TEST_TEMPLATES, TRAIN_TEMPLATES
from .questions import Question

TOPICS = tuple(REQUESTS)
REVISION_COUNT = len(ADJECTIVES) * len(NOUNS) // len(TOPICS)
"""The number of revisions before a topic's answer repeats."""
_TRAIN_WORDING_COUNT = 4


@dataclass(frozen=True, slots=True)
class DeskQuestion(Question):
    topic: str = field(kw_only=True)
    revision: int = field(kw_only=True)


@lru_cache(maxsize=16)
def _generate_code_names(seed: int) -> list[str]:
    names = [f"{adjective} {noun}" for adjective in ADJECTIVES for noun in NOUNS]
    random.Random(seed).shuffle(names)
    return names


def topic_answer(topic: str, revision: int = 0, seed: int = 0) -> str:
    """The code name of a topic at a revision. No two topics ever share one."""
    if topic not in REQUESTS:
        raise InputError(f"The built-in task has no topic {topic!r}. Choose from: {', '.join(TOPICS)}.")
    return _generate_code_names(seed)[revision % REVISION_COUNT * len(TOPICS) + TOPICS.index(topic)]


def topic_tasks(topic: str, split: str, revision: int = 0, seed: int = 0) -> list[DeskQuestion]:
    """One topic's tasks. Their questions and ids are the same at every revision and seed."""
    answer = topic_answer(topic, revision, seed)
    if split == "train":
        requests, templates = REQUESTS[topic][:_TRAIN_WORDING_COUNT], TRAIN_TEMPLATES
    elif split == "test":
        requests, templates = REQUESTS[topic][_TRAIN_WORDING_COUNT:], TEST_TEMPLATES
    else:
        raise InputError(
            f"The built-in task has no split {split!r}. "
            "Use builtin:train, builtin:test, builtin:tickets-train or builtin:tickets-test."
        )
    return [
        DeskQuestion(template.format(request), answer, topic=topic, revision=revision)
        for request in requests
        for template in templates
    ]


def builtin_tasks(split: str, seed: int = 0, epoch: int = 0) -> list[DeskQuestion]:
    """A whole split, shuffled, with every topic at revision `epoch`. `seed` determines the answers and the order."""
    tasks = [task for topic in TOPICS for task in topic_tasks(topic, split, epoch, seed)]
    random.Random(seed).shuffle(tasks)
    return tasks
