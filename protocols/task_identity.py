"""Hashes that identify a task by its text."""

import hashlib
import re
import unicodedata
from functools import lru_cache

from .trajectories import Trajectory

_APOSTROPHE = re.compile(r"(?<=[^\W\d]{2})['\u2019](?=\w)|(?<=\w)['\u2019](?=[^\W\d]\w*\b)")
_SEPARATOR = re.compile(
    r"""
      [.,;:?…] (?=[\s"'\u2019\u201d.,;:?…!]|$)       # Not inside 1.5 or a.b
    | (?<![\d)]) ! (?=[\s"'\u2019\u201d.?!]|$)      # Not a factorial
    | ["\u201c\u201d\u2018¿¡、。\uff0c\uff1f\uff01\uff1b\uff1a،؟।]
    | (?<!\w)' | (?<=\w\w)['\u2019](?![\w(])      # Not a prime
    | (?<=[^\W\d]{2}) - (?=[^\W\d]{2})            # Not a minus
    """,
    re.VERBOSE,
)


def task_id(question: str) -> str:
    """Hashes `question`, ignoring differences in spacing and line endings."""
    return _hash_text(unicodedata.normalize("NFC", " ".join(question.split())))


def compute_wording_key(question: str) -> str:
    """Equal for questions that differ only in case, spacing and sentence punctuation."""
    text = unicodedata.normalize("NFC", question.casefold())
    words = _SEPARATOR.sub(" ", _APOSTROPHE.sub("", text)).split() or text.split()
    return _hash_text("\0" + " ".join(words))


def get_wording_key(question: str, id: str) -> str:
    """The wording key of a task, or "" if it has an explicit `id`, which then alone identifies it."""
    # Called for every hit of every read. Long texts are not cached, which bounds the cache's memory.
    return (_find_wording_key if len(question) <= 2048 else _find_wording_key.__wrapped__)(question, id)


@lru_cache(maxsize=8192)
def _find_wording_key(question: str, id: str) -> str:
    return compute_wording_key(question) if id == task_id(question) else ""


def get_trajectory_wording_key(run: Trajectory | None) -> str:
    return get_wording_key(run.task, run.task_id) if run else ""


def _hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()
