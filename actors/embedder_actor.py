"""The embedder behind async calls, batched across agents."""

import itertools

import numpy as np

from ..memory_hierarchy.batching import Batcher
from ..protocols.changes import Vectors
from .runtime.cpu_allocation import ModelThread


class EmbedderActor:
    def __init__(self, name: str, device: str, embedding_version: int, thread: ModelThread | None = None) -> None:
        """`thread` is given when it runs inside a composer actor."""
        self._thread = thread or ModelThread()
        from ..memory_hierarchy.models.embedding import Embedder

        self._embedder = Embedder(name, device, embedding_version)
        self._batcher = Batcher(self._embed_batch)

    async def embed_texts(self, texts: list[str]) -> Vectors:
        return await self._batcher(texts)

    async def get_busy_seconds(self) -> float:
        return self._thread.busy_seconds

    async def _embed_batch(self, calls: list[list[str]]) -> list[Vectors]:
        vectors = await self._thread.run(self._embedder.embed_texts, [text for texts in calls for text in texts])
        return np.split(vectors, list(itertools.accumulate(map(len, calls[:-1]))))
