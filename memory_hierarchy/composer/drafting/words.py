"""Splits text into the units that a draft is assembled from. This module does not import torch."""

import re
from functools import lru_cache
from typing import NamedTuple

MAX_WORDS = 256
_MAX_CHARACTERS = 32 * MAX_WORDS
_UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_GAP_AND_WORD = re.compile(rf"(\s*)([^\W{_UNSPACED_SCRIPTS}]+|\S)")
"""A word is a run of letters and digits, or any other single character. Its gap is the whitespace before it."""


class Words(NamedTuple):
    words: tuple[str, ...]
    gaps: tuple[str, ...]


@lru_cache(maxsize=1024)
def _split_prefix(text: str) -> Words:
    # The first word's gap is a space, since a draft may copy it to a later position.
    pairs = _GAP_AND_WORD.findall(" " + text.strip())[:MAX_WORDS]
    return Words(tuple([word for _, word in pairs]), tuple([gap for gap, _ in pairs]))


def split_text(text: str) -> Words:
    """The first MAX_WORDS words of `text`."""
    return _split_prefix(text[:_MAX_CHARACTERS])


def join_words(words: Words) -> str:
    return "".join(gap + word for gap, word in zip(words.gaps, words.words, strict=True)).lstrip()


def compute_template(task: str, reply: str) -> str:
    """`reply`, with each run of words that it shares with `task` replaced by one placeholder."""
    return _compute_template(task[:_MAX_CHARACTERS], reply[:_MAX_CHARACTERS])


@lru_cache(maxsize=1 << 14)
def _compute_template(task: str, reply: str) -> str:
    task_words = {word.casefold() for word in split_text(task).words if word.isalnum()}
    words = ["\0" if word.casefold() in task_words else word for word in split_text(reply).words]
    if not any(word[0].isalnum() for word in words):
        return reply
    return re.sub("\0( \0)+", "\0", " ".join(words))
