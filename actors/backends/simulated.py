"""The backend for scale runs. It models an engine's latency and capacity, and computes nothing."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from ...protocols.generation import Completion, DetokenizedToken, Message, Prompt, Sampling
from ...protocols.latents import Latents
from ..simulated import SimulatedServer
from ..simulation_settings import SimulationSettings
from .base import ChatTokenizer, ProgressCallback

_CHARACTERS_PER_TOKEN = 4
_REPLY_TOKENS = 32


class SimulatedTokenizer:
    """Every token id is 0. Prompts omit the latents, which `SimulatedBackend` never reads."""

    def prompt(self, messages: Sequence[Message], latents: Latents | None = None) -> Prompt:
        return _build_prompt(sum([len(message.text) for message in messages]) // _CHARACTERS_PER_TOKEN)

    def encode_reply(self, text: str) -> tuple[int, ...]:
        return (0,) * (len(text) // _CHARACTERS_PER_TOKEN)

    def detokenize_ids(self, token_ids: Collection[int]) -> dict[int, DetokenizedToken]:
        return dict.fromkeys(token_ids, DetokenizedToken("", False))


class SimulatedBackend:
    def __init__(self, settings: SimulationSettings) -> None:
        self.tokenizer: ChatTokenizer = SimulatedTokenizer()
        self.warning = ""
        self._server = SimulatedServer(settings.turn_seconds, settings.engine_capacity)

    async def generate_completion(
        self, prompt: Prompt, sampling: Sampling, cache_salt: str, on_progress: ProgressCallback | None = None
    ) -> Completion:
        """A simulated reply has no partial results, so `on_progress` is never called."""
        await self._server.serve_call()
        reply_length = sampling.max_new_tokens or _REPLY_TOKENS
        return Completion(prompt, "simulated", (0,) * reply_length, (0.0,) * reply_length, "length")


@lru_cache(maxsize=1024)
def _build_prompt(token_count: int) -> Prompt:
    return Prompt((0,) * token_count, None, token_count)
