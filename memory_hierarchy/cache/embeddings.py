"""Embeds each text once, in batches."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from ...protocols.changes import Vectors
from ..batching import Batcher
from .local import LocalCache

EmbedFunction = Callable[[list[str]], Awaitable[Vectors]]


class EmbeddingCache:
    def __init__(self, embed: EmbedFunction, local: LocalCache) -> None:
        self.embedded_text_count = 0
        self._embed = embed
        self._local_cache = local
        self._batcher = Batcher(self._embed_batch, limit=512)

    async def embed_text(self, text: str, tenant: str = "") -> Vectors:
        vector = self._local_cache.get((tenant, text))
        return await self._batcher((tenant, text)) if vector is None else vector

    async def embed_texts(self, texts: Sequence[str], tenant: str = "") -> Vectors:
        return np.stack(await asyncio.gather(*(self._batcher((tenant, text)) for text in texts)))

    async def _embed_batch(self, keys: list[tuple[str, str]]) -> list[Vectors]:
        """Each key is a (tenant, text) pair."""
        vectors = {key: self._local_cache.get(key) for key in keys}
        if missing_keys := [key for key, vector in vectors.items() if vector is None]:
            self.embedded_text_count += len(missing_keys)
            for key, vector in zip(missing_keys, await self._embed([text for _, text in missing_keys]), strict=True):
                # A copy, since a view would keep its whole batch alive.
                vectors[key] = np.array(vector, np.float32)
                self._local_cache.put(key, vectors[key], vector.nbytes + len(key[1]))
        return [vectors[key] for key in keys]
