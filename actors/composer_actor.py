"""The composer behind async calls, batched across agents."""

import asyncio
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache

from ..memory_hierarchy.batching import Batcher
from ..memory_hierarchy.composer.settings import ComposerSettings
from ..memory_hierarchy.model_settings import ModelSettings
from ..protocols.changes import Vectors
from ..protocols.errors import InputError
from ..protocols.latents import ComposerRequest, ComposerVersion, Latents
from .checkpoints import Checkpoints, annotate_checkpoint_error, format_composer_filename
from .embedder_actor import EmbedderActor
from .runtime.cpu_allocation import ModelThread
from .runtime.malloc_tuning import trim_heap


class ComposerActor:
    """Each request names its weights by digest, so a restarted actor cannot serve a stale version."""

    def __init__(
        self,
        model: ModelSettings,
        settings: ComposerSettings,
        seed: int,
        checkpoints: Checkpoints,
        resident_version_count: int,
        embedder_arguments: tuple[str, str, int] | None,
    ) -> None:
        """With `embedder_arguments` it embeds too, which saves a process and its copy of torch."""
        self._thread = ModelThread()
        from ..memory_hierarchy.composer.composer import Composer

        self._embedder = embedder_arguments and EmbedderActor(*embedder_arguments, self._thread)
        self._resident_weights = LRUCache[str, Any](resident_version_count)
        self._composer = Composer(model, settings, seed)
        self._untrained_weights = self._composer.export()
        trim_heap()
        self._checkpoints = checkpoints
        self._weights_lock = asyncio.Lock()
        self._compose_batcher = Batcher(self._compose_batch, limit=256)

    async def get_busy_seconds(self) -> float:
        return self._thread.busy_seconds

    async def embed_texts(self, texts: list[str]) -> Vectors:
        assert self._embedder is not None
        return await self._embedder.embed_texts(texts)

    async def compose(self, request: ComposerRequest, version: ComposerVersion) -> Latents:
        return await self._compose_batcher((request, version.digest))

    async def find_nearest_tokens(self, latents: Latents, count: int) -> list[list[str]]:
        return await self._thread.run(self._composer.nearest_tokens, latents, count)

    async def load_checkpoint(self, digest: str | None) -> str:
        """Validates the weights of `digest`, or the untrained ones if None. Returns their digest in this dtype."""
        blob = await self._checkpoints.get(format_composer_filename(digest)) if digest else self._untrained_weights
        async with self._weights_lock:
            await self._load_weights(digest, blob)
            loaded_digest = self._composer.digest
        if loaded_digest != digest:
            await self._checkpoints.put(format_composer_filename(loaded_digest), blob)
        return loaded_digest

    async def _load_weights(self, digest: str | None, blob: bytes) -> None:
        with annotate_checkpoint_error(digest and format_composer_filename(digest)):
            await self._thread.run(self._composer.load, blob)
        self._resident_weights[self._composer.digest] = await self._thread.run(self._composer.copy_weights)

    async def _activate_version(self, digest: str) -> None:
        weights = self._resident_weights.get(digest)
        if weights is None:
            await self._load_weights(digest, await self._checkpoints.get(format_composer_filename(digest)))
        elif digest != self._composer.digest:
            await self._thread.run(self._composer.set_weights, weights, digest)

    async def _compose_batch(self, calls: list[tuple[ComposerRequest, str]]) -> list[Latents | Exception]:
        results: dict[tuple[ComposerRequest, str], Latents | Exception] = {}
        for digest in dict.fromkeys(digest for _, digest in calls):
            requests = [request for request, requested_digest in calls if requested_digest == digest]
            try:
                async with self._weights_lock:
                    await self._activate_version(digest)
                    batch_results = await self._thread.run(self._compose_requests, requests)
            except InputError as error:
                batch_results = [error] * len(requests)
            results.update(
                ((request, digest), latents) for request, latents in zip(requests, batch_results, strict=True)
            )
        return [results[call] for call in calls]

    def _compose_requests(self, requests: list[ComposerRequest]) -> Sequence[Latents | Exception]:
        try:
            return self._composer.compose(requests)
        except InputError as error:
            # Retry individually, so that one invalid request does not fail the rest of the batch.
            return [error] if len(requests) == 1 else [self._compose_requests([request])[0] for request in requests]
