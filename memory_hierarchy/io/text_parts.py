"""Embeds what an embedder's model cannot: text beyond its maximum length, and characters outside its vocabulary."""

import hashlib
import re
import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Offsets = Sequence[tuple[int, int]]

MAX_WINDOWS = 32
"""The maximum per text. For a longer text, only the first and last windows are used."""
FIRST_SENTENCE_WEIGHT, LAST_SENTENCE_WEIGHT = 0.5, 1.0
_MIN_SENTENCE_TOKENS, _MAX_SENTENCE_TOKENS = 4, 48
_SENTENCE_ENDS = (".", "?", "!", "\n", "。", "\uff1f", "\uff01")
_WORD = re.compile(r"\S+")
_HASHES_PER_NGRAM = 2


def split_long_text(text: str, offsets: Offsets, window_tokens: int) -> list[tuple[str, float]]:
    """Parts that each fit the model, with the weights of their embeddings. `offsets` are those of the text's tokens.

    Windows cover the text. Its first and last sentences weigh as much again, since a long template dilutes the
    question in it, which is usually at the start or the end.
    """

    def get_text(first: int, end: int) -> str:
        return text[offsets[first][0] : offsets[min(end, len(offsets)) - 1][1]]

    def starts_sentence(index: int) -> bool:
        preceding = text[offsets[index - 1][0] : offsets[index][0]]
        return preceding.rstrip(" ").endswith(_SENTENCE_ENDS) or "\n" in preceding

    starts = list(range(0, len(offsets), window_tokens))
    if len(starts) > MAX_WINDOWS:
        starts = starts[: MAX_WINDOWS // 2] + starts[-MAX_WINDOWS // 2 :]
    windows = [(get_text(start, start + window_tokens), 1 / len(starts)) for start in starts]
    max_length = min(_MAX_SENTENCE_TOKENS, window_tokens)
    lengths = range(_MIN_SENTENCE_TOKENS, max_length)
    first_length = next(filter(starts_sentence, lengths), max_length)
    last_length = next((length for length in lengths if starts_sentence(len(offsets) - length)), max_length)
    first, last = get_text(0, first_length), get_text(len(offsets) - last_length, len(offsets))
    return [*windows, (first, FIRST_SENTENCE_WEIGHT), (last, LAST_SENTENCE_WEIGHT)]


def embed_unknown_words(text: str, unknown_offsets: Offsets, dimensions: int) -> tuple[NDArray[np.float32], float]:
    """A unit vector of hashed character n-grams of the words that have unknown tokens, and their share of the text."""
    is_unknown = np.zeros(len(text), np.bool_)
    for start, end in unknown_offsets:
        is_unknown[start:end] = True
    matches = list(_WORD.finditer(text))
    words = [match[0].casefold() for match in matches if is_unknown[match.start() : match.end()].any()]
    ngrams = Counter(word[index : index + n] for word in words for n in (1, 2, 3) for index in range(len(word) - n + 1))
    vector = np.zeros(dimensions, np.float32)
    for ngram, count in ngrams.items():
        digest = hashlib.blake2b(ngram.encode(), digest_size=4 * _HASHES_PER_NGRAM).digest()
        for (value,) in struct.iter_unpack("<I", digest):
            vector[(value >> 1) % dimensions] += count**0.5 * (1 if value & 1 else -1)
    unknown_fraction = sum(map(len, words)) / max(1, sum(len(match[0]) for match in matches))
    return vector / max(float(np.linalg.norm(vector)), 1e-6), min(unknown_fraction, 1.0)
