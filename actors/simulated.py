"""Simulated composer and embedder for scale runs. They model latency and capacity, and compute nothing."""

import asyncio
import contextlib
import hashlib

import numpy as np

from ..protocols.changes import Vectors
from ..protocols.latents import ComposerInput, ComposerRequest, ComposerVersion, Latents
from .simulation_settings import SimulationSettings

EMBEDDER = "simulated"
"""The embedder name stored in the bank's manifest, so that the bank rejects real embeddings."""

# The default models' sizes, so that Redis, the bank and Ray carry as many bytes as in a real run.
_DIMENSIONS, _LATENT_COUNT, _LATENT_BYTES = 384, 8, 8 * 576 * 4


class SimulatedServer:
    """Serves up to `capacity` concurrent calls, each for `latency_seconds`, and queues the rest."""

    def __init__(self, latency_seconds: float, capacity: int | None) -> None:
        self._latency_seconds = latency_seconds
        self._semaphore = asyncio.Semaphore(capacity) if capacity else contextlib.nullcontext()

    async def serve_call(self) -> None:
        if self._latency_seconds:
            async with self._semaphore:
                await asyncio.sleep(self._latency_seconds)


class SimulatedComposer:
    def __init__(self, settings: SimulationSettings) -> None:
        self._composer = SimulatedServer(settings.compose_seconds, settings.composer_capacity)
        self._embedder = SimulatedServer(settings.embed_seconds, settings.composer_capacity)

    async def embed_texts(self, texts: list[str]) -> Vectors:
        """A deterministic pseudorandom unit vector for each text."""
        await self._embedder.serve_call()
        noise = np.frombuffer(b"".join(_hash_to_bytes(text, _DIMENSIONS) for text in texts), np.uint8)
        vectors = noise.reshape(len(texts), _DIMENSIONS).astype(np.float32) - 127.5
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    async def compose(self, request: ComposerRequest, version: ComposerVersion) -> Latents:
        """The latents are a hash of `request` and `version.digest`."""
        await self._composer.serve_call()
        data = _hash_to_bytes(repr((request, version.digest)), 32) * (_LATENT_BYTES // 32)
        return Latents(data, _LATENT_COUNT, "user", ComposerInput((), ()))

    async def load_checkpoint(self, digest: str | None) -> str:
        return digest or EMBEDDER


def _hash_to_bytes(text: str, byte_count: int) -> bytes:
    return hashlib.shake_128(text.encode()).digest(byte_count)
