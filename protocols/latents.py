"""The composer's input and output records."""

from dataclasses import dataclass, field
from typing import Literal

Placement = Literal["user", "assistant"]
"""Latents close the user's turn, or follow the assistant's header as in the paper."""


@dataclass(frozen=True, slots=True)
class Source:
    """A retrieved trajectory, as input to the composer."""

    task: str
    reply: str
    similarity: float
    success: bool = True
    support: float = 1.0
    """Set by the drafting composer: the weighted count of the request's sources whose reply has this form."""


@dataclass(frozen=True, slots=True)
class ComposerRequest:
    task: str
    profile: str
    sources: tuple[Source, ...]
    cache_salt: str = ""
    """Only requests with the same salt share encoded text."""
    max_sources: int | None = None
    """How many of the sources the drafting composer selects. None: all."""
    seed: int | None = None
    """The drafting composer samples its draft with this seed. None: it writes the likeliest words."""


@dataclass(frozen=True, slots=True)
class Span:
    """The token range of one source's reply in a composer input."""

    start: int
    end: int
    similarity: float
    success: bool
    wording: float = 0.0
    """The lexical similarity of the source's task and the current task, from 0 to 1."""


@dataclass(frozen=True, slots=True)
class Draft:
    """The drafting composer's discrete choices. It is empty if the composer does not use memory."""

    text: str = ""
    token_ids: tuple[int, ...] = ()
    """The tokens of `text` that fit in the latents."""
    logprobs: tuple[float, ...] = field(default=(), compare=False)
    """Of each word of `text` with the whitespace before it, and of its end. Their rounding depends on the batch."""
    source_indices: tuple[int, ...] = ()
    """The request's sources that the composer read."""
    is_hint: bool = False
    """Whether it is unlikely to be the right reply, so that the agent is not trained to repeat it."""


@dataclass(frozen=True, slots=True)
class ComposerInput:
    """A tokenized request. Rollouts record it, so that training never retrieves or tokenizes again."""

    token_ids: tuple[int, ...]
    replies: tuple[Span, ...]
    role_at: int = 0
    """How many tokens precede the role's profile. Every role that recalls the same sources shares them."""
    draft: Draft | None = None


@dataclass(frozen=True, slots=True)
class ComposerVersion:
    number: int
    """Increases with every publication, including a rollback."""
    digest: str
    """Hash of the model's name, the dtype, the composer's settings and its weights."""


@dataclass(frozen=True, slots=True)
class Latents:
    data: bytes
    """count x hidden size, little-endian float32."""
    count: int
    placement: Placement
    composer_input: ComposerInput
