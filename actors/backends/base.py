"""The interface between an engine actor and the backend that generates its replies."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from ...protocols.generation import Completion, DetokenizedToken, Message, Prompt, Sampling
from ...protocols.latents import Latents

type ProgressCallback = Callable[[Completion], None]


class ChatTokenizer(Protocol):
    """The methods of `ChatFormat` that an engine actor calls."""

    def prompt(self, messages: Sequence[Message], latents: Latents | None = None) -> Prompt: ...

    def encode_reply(self, text: str) -> tuple[int, ...]: ...

    def detokenize_ids(self, token_ids: Collection[int]) -> dict[int, DetokenizedToken]: ...


class Backend(Protocol):
    tokenizer: ChatTokenizer
    warning: str
    """A start-up warning for the user, or empty."""

    async def generate_completion(
        self, prompt: Prompt, sampling: Sampling, cache_salt: str, on_progress: ProgressCallback | None = None
    ) -> Completion:
        """Cancelling this call cancels the request.

        `on_progress` receives partial replies on the event loop, each with at least one token. It must not raise.
        """
        ...
