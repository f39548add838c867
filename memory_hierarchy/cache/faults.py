"""Seeded fault injection, for studies and tests. No fault may violate a consistency level's guarantee."""

import asyncio
import contextlib
import random
from collections.abc import Callable

from .client import create_redis_client
from .redis_tier import KEY_PREFIX
from .settings import FaultSettings

_REORDER_TIMEOUT_SECONDS = 1.0
"""The longest that a reordered invalidation is deferred if no later one is delivered."""


class FaultInjector:
    """Injects one process's faults. Processes with the same seed get the same fault sequence."""

    def __init__(self, settings: FaultSettings) -> None:
        self._settings = settings
        self._message_rng = random.Random(f"messages {settings.seed}")
        self._fill_rng = random.Random(f"fills {settings.seed}")
        self._deferred_callbacks: list[Callable[[], None]] = []

    def deliver_invalidation(self, callback: Callable[[], None]) -> None:
        """Calls the invalidation's `callback` zero, one or two times, possibly delayed or out of order."""
        settings, rng = self._settings, self._message_rng
        if rng.random() < settings.drop:
            return
        for _ in range(1 + (rng.random() < settings.duplicate)):
            delay = settings.delay_seconds + settings.jitter_seconds * rng.random()
            dispatch = self._defer_callback if rng.random() < settings.reorder else self._run_callback
            if delay:
                asyncio.get_running_loop().call_later(delay, dispatch, callback)
            else:
                dispatch(callback)

    def _defer_callback(self, callback: Callable[[], None]) -> None:
        self._deferred_callbacks.append(callback)
        asyncio.get_running_loop().call_later(_REORDER_TIMEOUT_SECONDS, self._flush_deferred)

    def _run_callback(self, callback: Callable[[], None]) -> None:
        callback()
        self._flush_deferred()

    def _flush_deferred(self) -> None:
        while self._deferred_callbacks:
            self._deferred_callbacks.pop()()

    async def pause_fill(self) -> None:
        if self._settings.pause_fills and self._fill_rng.random() < self._settings.pause_fills:
            await asyncio.sleep(self._settings.pause_seconds)


RedisContents = dict[bytes, bytes]


async def save_redis(url: str) -> RedisContents:
    """Returns a snapshot of latenthive's keys, for `roll_back_redis`."""
    async with contextlib.aclosing(create_redis_client(url)) as client:
        keys = [key async for key in client.scan_iter(f"{KEY_PREFIX}:*", count=1000) if b":lease" not in key]
        pipeline = client.pipeline(transaction=False)
        for key in keys:
            pipeline.dump(key)
        return {key: dump for key, dump in zip(keys, await pipeline.execute(), strict=True) if dump is not None}


async def roll_back_redis(url: str, saved: RedisContents, keep_seconds: float = 900.0) -> None:
    """Restores latenthive's keys from `saved`, like a failover to a lagging replica. Other keys are unchanged."""
    async with contextlib.aclosing(create_redis_client(url)) as client:
        pipeline = client.pipeline(transaction=False)
        async for key in client.scan_iter(f"{KEY_PREFIX}:*", count=1000):
            pipeline.execute_command("UNLINK", key)
        for key, dump in saved.items():
            pipeline.restore(key, round(keep_seconds * 1000), dump, replace=True)
        await pipeline.execute()


async def flush_redis(url: str) -> None:
    await roll_back_redis(url, {})
