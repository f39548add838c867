"""One request: its validated input and its partial reply."""

import math
import random
import secrets
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...protocols.errors import InputError
from ...protocols.generation import Completion, Prompt, Sampling, StopReason
from ...protocols.latents import Latents
from .chat import ChatFormat
from .prefix_tree import Indices

MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256

_HASH_KEY = secrets.token_bytes(16)  # Secret, so that clients cannot search for colliding latents.


class SampledToken(NamedTuple):
    id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...]


class Request:
    def __init__(
        self, prompt: Prompt, sampling: Sampling, vocabulary_size: int, hidden_size: int, cache_salt: str = ""
    ) -> None:
        """`sampling.max_new_tokens` must be set."""
        _check_sampling(sampling)
        self.max_new_tokens: int = sampling.max_new_tokens or 0
        self._cache_salt = cache_salt
        self.prompt = prompt
        self.sampling = sampling
        self._rng = random.Random(str(sampling.seed))  # As an int, seed -1 would give the same stream as seed 1.
        self._uniform_samples: list[tuple[float, float]] = []
        self.latents = _read_latents(prompt, hidden_size)
        self.symbols = _build_symbols(prompt, self.latents, vocabulary_size)
        """Per position of the prompt, the token's id, or a negative hash of the latent."""
        self._draft_ids = _read_draft_ids(prompt, vocabulary_size)
        """The reply that the composer expects. Empty once the reply has departed from it."""
        self.stop_reason: StopReason | None = None
        self.prefilled_count = 0
        """Positions computed for this request, rather than found in the prefix tree."""
        self.reply_ids: list[int] = []
        self.logprobs: list[float] = []
        self.alternatives: list[tuple[tuple[int, float], ...]] = []
        # A token is at least a byte, so a stop string that has just ended lies within this many tokens.
        self._stop_window = max((4 * len(stop) + 1 for stop in sampling.stop), default=0)

    @property
    def remaining_draft_length(self) -> int:
        return max(0, len(self._draft_ids) - len(self.reply_ids))

    def slice_symbols(self, start: int, end: int) -> Sequence[int]:
        """A range of the prompt, the reply and the rest of the draft, as one sequence."""
        prompt_length, reply_ids = len(self.symbols), self._draft_ids or self.reply_ids
        if start >= prompt_length:
            return reply_ids[start - prompt_length : end - prompt_length]
        return self.symbols[start:end].tolist() + reply_ids[: max(0, end - prompt_length)]

    def get_uniform_samples(self, reply_index: int) -> tuple[float, float]:
        """The draws for one token. They depend on its index alone, so discarding a speculation has no effect."""
        while len(self._uniform_samples) <= reply_index:
            self._uniform_samples.append((self._rng.random(), self._rng.random()))
        return self._uniform_samples[reply_index]

    def append_token(self, token: SampledToken, chat: ChatFormat) -> bool:
        """Returns whether the reply goes on and equals the draft so far, so that the next speculated token is valid."""
        index = len(self.reply_ids)
        self.reply_ids.append(token.id)
        self.logprobs.append(token.logprob)
        if self.sampling.top_logprobs:
            self.alternatives.append(token.alternatives)
        if self._draft_ids[index : index + 1] != [token.id]:
            self._draft_ids = []
        self.stop_reason = self._find_stop_reason(chat)
        return bool(self._draft_ids) and self.stop_reason is None

    def build_prefix_key(self) -> Indices:
        """The prefix tree's key for every position but the last. Keys with different salts differ in the first."""
        key = np.concatenate((self.symbols, np.array(self.reply_ids, np.int64)))[:-1]
        if self._cache_salt and len(key):
            key[0] = _hash_to_symbol(key[:1].tobytes() + self._cache_salt.encode(errors="surrogatepass"))
        return key

    def _find_stop_reason(self, chat: ChatFormat) -> StopReason | None:
        if self._ends_in_stop_token(chat):
            return "stop"
        if self._stop_window:
            tail = chat.decode(self.reply_ids[-self._stop_window :])
            if self._find_stop(tail) is not None and self._find_stop(chat.decode(self.reply_ids)) is not None:
                return "stop"
        return "length" if len(self.reply_ids) >= self.max_new_tokens else None

    def build_completion(self, chat: ChatFormat, stop_reason: StopReason | None) -> Completion:
        text = chat.decode(self.reply_ids[:-1] if self._ends_in_stop_token(chat) else self.reply_ids)
        text = text[: self._find_stop(text)]
        if stop_reason is None:
            text = self._strip_unstable_suffix(text)
        return Completion(
            self.prompt, text, tuple(self.reply_ids), tuple(self.logprobs), stop_reason, tuple(self.alternatives)
        )

    def _ends_in_stop_token(self, chat: ChatFormat) -> bool:
        return bool(self.reply_ids) and not self.sampling.ignore_stop_tokens and self.reply_ids[-1] in chat.stop_ids

    def _find_stop(self, text: str) -> int | None:
        return min((offset for stop in self.sampling.stop if (offset := text.find(stop)) >= 0), default=None)

    def _strip_unstable_suffix(self, text: str) -> str:
        """Removes the suffix that later tokens may change: an incomplete character, or a stop string's prefix."""
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        for start in range(max(0, len(text) - self._stop_window // 4), len(text)):
            if any(stop.startswith(text[start:]) for stop in self.sampling.stop):
                return text[:start]
        return text


def _check_sampling(sampling: Sampling) -> None:
    if sampling.max_new_tokens is None or sampling.max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1, got {sampling.max_new_tokens}.")
    if not 0 <= sampling.temperature < math.inf:
        raise InputError(f"temperature is {sampling.temperature}. Use 0 for greedy replies, or a positive number.")
    if not 0 <= sampling.top_p <= 1:
        raise InputError(f"top_p is {sampling.top_p}. Use a number from 0 to 1.")
    if not 0 <= sampling.top_logprobs <= MAX_TOP_LOGPROBS:
        raise InputError(f"top_logprobs is {sampling.top_logprobs}. Ask for 0 to {MAX_TOP_LOGPROBS}.")
    if len(sampling.stop) > MAX_STOP_STRINGS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in sampling.stop):
        raise InputError(f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters each.")


def _read_latents(prompt: Prompt, hidden_size: int) -> NDArray[np.float32]:
    if prompt.latents is None:
        return np.empty((0, hidden_size), np.float32)
    byte_count, expected_byte_count = len(prompt.latents.data), 4 * prompt.latents.count * hidden_size
    if byte_count != expected_byte_count:
        raise InputError(
            f"latents.data has {byte_count} bytes, expected {expected_byte_count} for hidden_size={hidden_size}. "
            "Compose with the same model.name."
        )
    if not 0 <= prompt.latents_at <= len(prompt.token_ids):
        raise InputError(f"latents_at is {prompt.latents_at}, outside the prompt. Build prompts with ChatFormat.")
    latents = np.frombuffer(prompt.latents.data, "<f4").reshape(-1, hidden_size)
    if not np.isfinite(latents).all():
        raise InputError("latents.data contains NaN or infinity: the composer has diverged. Lower its learning rate.")
    return latents


def _read_draft_ids(prompt: Prompt, vocabulary_size: int) -> list[int]:
    draft = prompt.latents and prompt.latents.composer_input.draft
    if not draft or draft.is_hint or not all(0 <= id < vocabulary_size for id in draft.token_ids):
        return []
    return list(draft.token_ids)


def _build_symbols(prompt: Prompt, latents: NDArray[np.float32], vocabulary_size: int) -> Indices:
    ids = prompt.token_ids
    if not ids and not len(latents):
        raise InputError("The prompt is empty. Send at least one token.")
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary_size:
        raise InputError(f"The prompt has token ids outside 0 to {vocabulary_size - 1}. Use the model's own tokenizer.")
    symbols: list[int] = []
    for segment in prompt.segments:
        symbols += [_hash_to_symbol(row.tobytes()) for row in latents] if isinstance(segment, Latents) else segment
    return np.array(symbols, np.int64)


def _hash_to_symbol(data: bytes) -> int:
    """Negative, so that it equals no token id."""
    return ~(int.from_bytes(blake2b(data, digest_size=8, key=_HASH_KEY).digest()) >> 1)
