"""Deterministic fakes of the models, and a complete memory hierarchy in one process.

async with fake_memory(tmp_path) as memory:
    session = memory.session(Principal("ada", "solver"))
"""

import asyncio
import contextlib
import functools
import hashlib
import re

import numpy as np

from latenthive.memory_hierarchy.bank.client import Bank
from latenthive.memory_hierarchy.bank.manifest import open_manifest
from latenthive.memory_hierarchy.bank.settings import BankSettings
from latenthive.memory_hierarchy.memory import Memory
from latenthive.protocols.access import EVERYONE
from latenthive.protocols.latents import ComposerInput, ComposerVersion, Latents

DIMENSIONS = 64
COMPOSER = ComposerVersion(0, "fake-0")


def _make_rng(text):
    return np.random.default_rng(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()))


@functools.lru_cache(100_000)
def _embed_word(word, dimensions):
    return _make_rng(word).standard_normal(dimensions)


def embed_texts(texts, dimensions=DIMENSIONS):
    """The normalised sum of a random vector per word, so that texts that share words are near each other."""
    sums = [sum(_embed_word(word, dimensions) for word in re.findall(r"\w+", text.lower()) or [""]) for text in texts]
    vectors = np.array(sums).reshape(len(texts), dimensions)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


class FakeEmbedder:
    def __init__(self, dimensions=DIMENSIONS):
        self.dimensions = dimensions
        self.texts = []

    async def __call__(self, texts):
        self.texts += texts
        return embed_texts(texts, self.dimensions)


def make_fake_latents(request, version, latent_count=8, hidden_size=16):
    """Differs whenever the request or the composer's weights do."""
    values = _make_rng(repr((request, version.digest))).standard_normal((latent_count, hidden_size), np.float32)
    return Latents(values.tobytes(), latent_count, "user", ComposerInput(tuple(request.task.encode()[:64]), ()))


class FakeComposer:
    """Clear `unblocked` to block its calls."""

    def __init__(self, latent_count=8, hidden_size=16):
        self.shape = latent_count, hidden_size
        self.calls = []
        self.unblocked = asyncio.Event()
        self.unblocked.set()

    async def __call__(self, request, version):
        self.calls.append((request, version))
        await self.unblocked.wait()
        return make_fake_latents(request, version, *self.shape)


def open_bank(directory, dimensions=DIMENSIONS, **settings):
    """Opens in-process shards, creating them if needed. `settings` are the fields of `BankSettings`."""
    from latenthive.memory_hierarchy.bank.shard import Shard

    settings = BankSettings(**{"lease_seconds": 0.2, **settings})
    manifest = open_manifest(directory, "fake", dimensions, settings)
    return Bank([Shard(directory, index, manifest, settings) for index in range(manifest.shards)])


@contextlib.asynccontextmanager
async def open_fake_memory(directory, redis_url=None, *, embed=None, composer=None, bank=None, **options):
    """A Memory over a bank in `directory`, with `COMPOSER` published and the default namespace granted to everyone.

    `bank` is a dict of bank settings; `options` are Memory's.
    """
    embed = embed or FakeEmbedder()
    opened_bank = open_bank(directory, getattr(embed, "dimensions", DIMENSIONS), **(bank or {}))
    memory = Memory(opened_bank, embed, composer or FakeComposer(), redis_url, **options)
    try:
        if options.get("recorder"):
            await opened_bank.begin_history(options["recorder"])
        await opened_bank.grant(EVERYONE)
        if await opened_bank.get_composer_version() is None:
            await opened_bank.publish_composer(COMPOSER)
        yield memory
    finally:
        await memory.close()
        await opened_bank.close()
