"""A bank whose shards all run in this process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from ..client import Bank
from ..manifest import read_manifest
from ..settings import BankSettings
from ..shard import Shard
from .logs import require_shard_files
from .staging import recover_bank


@contextlib.asynccontextmanager
async def open_local_bank(directory: Path, settings: BankSettings) -> AsyncIterator[Bank]:
    recover_bank(directory)
    manifest = read_manifest(directory)
    require_shard_files(manifest.shards)
    async with contextlib.AsyncExitStack() as stack:
        shards = []
        for index in range(manifest.shards):
            shards.append(Shard(directory, index, manifest, settings))
            stack.push_async_callback(shards[-1].close)
        yield Bank(shards)


async def build_indexes(bank: Bank, settings: BankSettings) -> None:
    """Waits for the approximate indexes of an idle local bank and saves them, so the next start need not build them."""
    parts = [
        (shard.searcher, part, shard.searcher.get_index(part))
        for shard in bank.shards
        for part in shard.log.parts.values()
        if shard.log.count_entries(part) > settings.index.exact_limit
    ]
    for searcher, part, index in parts:
        for _ in range(3600):  # Short timeouts keep Ctrl-C responsive.
            if await asyncio.to_thread(index.wait_until_built, 1.0):
                break
        await searcher.save_snapshot(part)
