"""Assigns the tokens of a recalled reply to latent slots. Uses no weights."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from ...protocols.latents import ComposerInput

_WORD = re.compile(r"""[^\W_]+|[^\w\s.,;:!?'"`]""")
"""Letters and digits, or one symbol. The rest is separators."""


def split_words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.casefold()))


@lru_cache(maxsize=256)
def compute_lexical_similarity(first: str, second: str) -> float:
    """Lexical similarity: the F1 score of the distinct character 4-grams of the two texts' words."""
    first_ngrams, second_ngrams = (
        {f" {word} "[offset : offset + 4] for word in split_words(text) for offset in range(max(1, len(word) - 1))}
        for text in (first, second)
    )
    return compute_overlap(first_ngrams, second_ngrams)


def compute_overlap(first: Collection[str], second: Collection[str]) -> float:
    """The F1 score of two bags of words."""
    return 2 * (Counter(first) & Counter(second)).total() / max(1, len(first) + len(second))


@dataclass(frozen=True, slots=True)
class Passage:
    """A whole reply, or one line or sentence of a reply that is longer than the slots."""

    source_index: int
    start: int
    end: int
    is_whole: bool
    is_last: bool
    slots: tuple[tuple[int, ...], ...]
    """For each slot, the positions of the input tokens assigned to it."""


def split_passages(composer_input: ComposerInput, slot_count: int, decode_token: Callable[[int], str]) -> list[Passage]:
    texts = [decode_token(token_id) for token_id in composer_input.token_ids]
    result = []
    for source_index, span in enumerate(composer_input.replies):
        bounds = [(span.start, span.end)]
        if span.end - span.start > slot_count:
            boundaries = [i for i in range(span.start + 1, span.end) if _ends_sentence(texts[i - 1], texts[i])]
            if boundaries:
                bounds += pairwise([span.start, *boundaries, span.end])
        for index, (start, end) in enumerate(bounds):
            slot_positions = _assign_slots(texts, start, end, slot_count, padding_position=span.end)
            result.append(Passage(source_index, start, end, index == 0, end == span.end, slot_positions))
    return result


def _ends_sentence(token: str, next_token: str) -> bool:
    if "\n" in token:
        return not next_token.isspace()
    return token.endswith((".", "!", "?", ";")) and next_token.startswith(" ")


def _assign_slots(
    texts: Sequence[str], start: int, end: int, slot_count: int, padding_position: int
) -> tuple[tuple[int, ...], ...]:
    """One token per slot if they fit. Otherwise separators are dropped first, and only then do words share slots."""
    # Drop the last separators first: the model restores a separator more reliably after seeing a few.
    separators = [i for i in reversed(range(start, end)) if not _WORD.search(texts[i])]
    dropped_positions = set(separators[: max(0, end - start - slot_count)])
    positions = [i for i in range(start, end) if i not in dropped_positions]
    if len(positions) <= slot_count:
        return (*((i,) for i in positions), *[(padding_position,)] * (slot_count - len(positions)))
    return tuple(
        tuple(positions[len(positions) * slot // slot_count : len(positions) * (slot + 1) // slot_count])
        for slot in range(slot_count)
    )
