"""Converts a request to the token ids that rollouts record, within `composer.max_tokens`."""

import math
from collections.abc import Sequence
from functools import lru_cache

from transformers import PreTrainedTokenizerFast

from ...protocols.errors import InputError, TooLongError
from ...protocols.latents import ComposerInput, ComposerRequest, Span
from ..models.tokenization import PlainTokenizer
from .layout import compute_lexical_similarity
from .settings import ComposerSettings

MAX_CHARACTERS_PER_TOKEN = 16
"""Lets a text far over the limit be truncated or rejected before it is tokenized."""
_MIN_SOURCE_TOKENS = 8
"""If the budget per source is below this, the least similar sources are dropped."""


class InputTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, settings: ComposerSettings) -> None:
        self.settings = settings
        self._max_characters = MAX_CHARACTERS_PER_TOKEN * settings.max_tokens
        self._encode_ids = lru_cache(maxsize=256)(PlainTokenizer(tokenizer).encode_ids)

    def tokenize(self, request: ComposerRequest) -> ComposerInput:
        """Sources come first and the role last, so that roles which recall the same sources share a prefix.

        The longest source texts are truncated in the middle to fit `max_tokens`. The task is never truncated.
        """
        limit = self.settings.max_tokens
        task = self._encode_text(f"Now: {request.task}\n")
        role = self._encode_text(f"For: {request.profile}\n" if self.settings.role else "\n")
        if len(task) + len(role) > limit or len(request.task) + len(request.profile) > self._max_characters:
            raise TooLongError(f"The task exceeds composer.max_tokens ({limit}). Shorten the task or raise the limit.")
        self.check_similarities(request)

        line_end, budget = self._encode_text("\n"), limit - len(task) - len(role)
        sources = request.sources[: budget // _MIN_SOURCE_TOKENS]
        headers = [self._encode_text(f"Task: {s.task}\n{'Solved' if s.success else 'Failed'}:\n") for s in sources]
        replies = [self._encode_text(source.reply) for source in sources]
        max_length = _find_max_length([*map(len, headers), *map(len, replies)], budget - len(sources) * len(line_end))
        ids: list[int] = []
        spans = []
        for source, header, reply in zip(sources, headers, replies, strict=True):
            ids += _truncate_middle(header, max_length)
            start = len(ids)
            ids += _truncate_middle(reply, max_length)
            lexical_similarity = compute_lexical_similarity(
                request.task, _truncate_middle(source.task, self._max_characters)
            )
            spans.append(Span(start, len(ids), source.similarity, source.success, lexical_similarity))
            ids += line_end
        return ComposerInput((*ids, *task, *role), tuple(spans), len(ids) + len(task))

    @staticmethod
    def check_similarities(request: ComposerRequest) -> None:
        for source in request.sources:
            if not math.isfinite(source.similarity):
                raise InputError(f"A source's similarity is {source.similarity}. Give a finite number.")

    def _encode_text(self, text: str) -> list[int]:
        return self._encode_ids(_truncate_middle(text, self._max_characters))


def _find_max_length(lengths: Sequence[int], budget: int) -> int:
    """The largest truncation length that keeps the total of `lengths` within `budget`."""
    for index, length in enumerate(sorted(lengths)):
        if length > (share := budget // (len(lengths) - index)):
            return share
        budget -= length
    return max(lengths, default=0)


def _truncate_middle[T: (str, list[int])](text: T, max_length: int) -> T:
    return text if len(text) <= max_length else text[: max_length // 2] + text[len(text) - (max_length + 1) // 2 :]
