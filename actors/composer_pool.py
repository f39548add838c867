"""Routes calls over the composer and embedder actors. It holds no state, so every process has its own copy."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from ..protocols.changes import Vectors
from ..protocols.latents import ComposerRequest, ComposerVersion, Latents
from .composer_actor import ComposerActor
from .embedder_actor import EmbedderActor
from .runtime.concurrency import gather_or_cancel


@dataclass(frozen=True)
class ComposerPool:
    composers: tuple[ComposerActor, ...]
    embedders: tuple[EmbedderActor, ...]
    """If empty, the composer actors embed."""

    async def embed_texts(self, texts: list[str]) -> Vectors:
        return await _select_by_hash(self.embedders or self.composers, texts[:1]).embed_texts(texts)

    async def compose(self, request: ComposerRequest, version: ComposerVersion) -> Latents:
        """Requests with the same sources go to the same composer, which has them encoded."""
        key = [source.task for source in request.sources] or [request.task]
        return await _select_by_hash(self.composers, key).compose(request, version)

    async def load_checkpoint(self, digest: str | None) -> str:
        return (await gather_or_cancel(composer.load_checkpoint(digest) for composer in self.composers))[0]

    async def find_nearest_tokens(self, latents: Latents, count: int) -> list[list[str]]:
        return await self.composers[0].find_nearest_tokens(latents, count)

    async def get_busy_seconds(self) -> float:
        return sum(await gather_or_cancel(actor.get_busy_seconds() for actor in (*self.composers, *self.embedders)))


def _select_by_hash[T](actors: Sequence[T], texts: Sequence[str]) -> T:
    return actors[zlib.crc32("\0".join(texts).encode(errors="replace")) % len(actors)]
