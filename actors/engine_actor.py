"""The engine actors: they tokenize messages, pass the prompts to a backend, and stream its partial replies."""

import asyncio
import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..memory_hierarchy.batching import resolve_future
from ..memory_hierarchy.model_settings import ModelSettings
from ..protocols.generation import Completion, DetokenizedToken, Message, Prompt, Sampling
from ..protocols.latents import Latents
from .backends.base import Backend
from .backends.native import NativeBackend
from .backends.simulated import SimulatedBackend
from .engine.settings import EngineSettings
from .simulation_settings import SimulationSettings

if TYPE_CHECKING:
    from .engine.engine import EngineStats


class BaseEngineActor:
    """Each backend has a subclass, which builds it inside the actor and gives the process its title."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tokenizer = backend.tokenizer
        self._stream_futures: dict[str, asyncio.Future[Completion]] = {}

    async def generate(
        self,
        messages: Sequence[Message],
        latents: Latents | None,
        sampling: Sampling,
        stream: str = "",
        cache_salt: str = "",
    ) -> Completion:
        """The result has `prompt.latents=None` and keeps `prompt.latents_at`: the caller already has the latents.

        `stream` is an id with which `wait_for_partial_completion` reads the reply during generation.
        """
        prompt = self._tokenizer.prompt(messages, latents)
        on_progress = functools.partial(self._notify_stream, stream) if stream else None
        completion = await self._backend.generate_completion(prompt, sampling, cache_salt, on_progress)
        return completion if prompt.latents is None else replace(completion, prompt=replace(prompt, latents=None))

    async def wait_for_partial_completion(self, stream: str) -> Completion:
        """The partial reply, without its prompt, after its next token. Cancel this once `generate` has returned."""
        self._stream_futures[stream] = asyncio.get_running_loop().create_future()
        try:
            return await self._stream_futures[stream]
        finally:
            self._stream_futures.pop(stream, None)

    async def detokenize_ids(self, token_ids: Collection[int]) -> dict[int, DetokenizedToken]:
        return self._tokenizer.detokenize_ids(token_ids)

    async def count_reply_tokens(self, texts: Sequence[str]) -> int:
        """The maximum token count of `texts`, each encoded as a reply."""
        return max(len(self._tokenizer.encode_reply(text)) for text in texts)

    async def get_warning(self) -> str:
        return self._backend.warning

    def _notify_stream(self, stream: str, partial_completion: Completion) -> None:
        if future := self._stream_futures.get(stream):
            resolve_future(future, replace(partial_completion, prompt=Prompt(())))


class EngineActor(BaseEngineActor):
    def __init__(self, model: ModelSettings, settings: EngineSettings) -> None:
        self._native_backend = NativeBackend(model, settings)
        super().__init__(self._native_backend)

    async def get_stats(self) -> EngineStats:
        return self._native_backend.get_stats()


class SimulatedEngine(BaseEngineActor):
    def __init__(self, settings: SimulationSettings) -> None:
        super().__init__(SimulatedBackend(settings))
