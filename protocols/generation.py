"""The engine's request and response records."""

from dataclasses import dataclass
from typing import Literal

from .latents import Latents

StopReason = Literal["stop", "length"]
type TokenSegment = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Message:
    speaker: Literal["system", "user", "assistant"]
    text: str


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: tuple[int, ...]
    """Text tokens only."""
    latents: Latents | None = None
    latents_at: int = 0
    """How many of the text tokens precede the latents."""

    @property
    def segments(self) -> tuple[TokenSegment | Latents, ...]:
        """The model's input in order: token ids and latents. No token segment is empty."""
        if self.latents is None:
            segments = (self.token_ids,)
        else:
            segments = self.token_ids[: self.latents_at], self.latents, self.token_ids[self.latents_at :]
        return tuple(segment for segment in segments if segment)


@dataclass(frozen=True, slots=True)
class Sampling:
    max_new_tokens: int | None
    """None: as many as the model's context and the KV memory hold."""
    temperature: float = 0.0
    """0 is greedy."""
    seed: int = 0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    ignore_stop_tokens: bool = False
    top_logprobs: int = 0


@dataclass(frozen=True, slots=True)
class Completion:
    prompt: Prompt
    text: str
    """Without the stop token or stop string."""
    reply_ids: tuple[int, ...]
    """Exactly the sampled tokens, the stop token included."""
    logprobs: tuple[float, ...]
    """At the sampling temperature; at 1 when greedy."""
    stop_reason: StopReason | None
    """None while the reply is still being generated."""
    alternatives: tuple[tuple[tuple[int, float], ...], ...] = ()
    """Per position, the `top_logprobs` likeliest tokens with their log-probabilities."""


@dataclass(frozen=True, slots=True)
class DetokenizedToken:
    text: str
    is_stop_token: bool
    """Whether the token ends a reply."""
