"""Redis as an optional cache: no method raises, and a failed command counts as a miss."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from redis.asyncio import RedisCluster
from redis.exceptions import ResponseError

from ..batching import Batcher
from .client import REDIS_ERRORS, create_redis_client, subscribe_to_channels
from .local import BackgroundTasks
from .settings import CacheSettings

KEY_PREFIX = "latenthive:3"
"""The number is the format version of keys and values. The rest of a key is a digest, never user text."""

_RETRY_SECONDS = 0.25
_ADD_TO_INDEXES = """
for _, index_key in ipairs(KEYS) do
    redis.call('SADD', index_key, ARGV[1])
    redis.call('PEXPIRE', index_key, ARGV[2])
end"""

Command = tuple[Any, ...]


class RedisTier:
    """Batches concurrent reads and commands. After a failure, Redis is skipped until a ping succeeds.

    A command costs the client more CPU than it costs the server, so reads share one MGET and fills use scripts.
    """

    def __init__(self, url: str | None, settings: CacheSettings, background: BackgroundTasks) -> None:
        self.is_available = url is not None
        self.failure_count = 0
        self.ttl_ms = round(settings.redis_seconds * 1000)
        self.client: Any = None if url is None else create_redis_client(url, settings.redis_timeout_seconds)
        self._background = background
        self._batcher = Batcher(self._send_batch, limit=256)
        self._read_batcher = Batcher(self._read_batch, limit=256)
        self._pending_read_count = 0
        self._is_cluster = isinstance(self.client, RedisCluster)

    async def get(self, key: str) -> bytes | None:
        if not self.is_available:
            return None
        self._pending_read_count += 1
        try:
            # A single read bypasses the batcher, whose task and future cost a third as much as the read itself.
            if self._pending_read_count == 1:
                return await self.execute_unbatched("GET", key)
            return await self._read_batcher(key)
        finally:
            self._pending_read_count -= 1

    async def execute_commands(self, *commands: Command) -> Sequence[Any]:
        """One reply per command, in order: None for a command that failed."""
        return await self._batcher(commands) if self.is_available else [None] * len(commands)

    async def execute_unbatched(self, *command: Any) -> Any:
        try:
            return await self.client.execute_command(*command) if self.is_available else None
        except REDIS_ERRORS as error:
            return self._handle_failure(error)

    def make_index_commands(self, key: str, ids: Sequence[str]) -> list[Command]:
        """Returns the commands that index `key` by the `ids` of its source entries, for `purge_derived_keys`."""
        index_keys = self._make_index_keys(ids, 0)
        # In a cluster, the keys of a script must share a hash slot.
        key_groups = [[index_key] for index_key in index_keys] if self._is_cluster else [index_keys]
        return [("EVAL", _ADD_TO_INDEXES, len(group), *group, key, self.ttl_ms) for group in key_groups]

    async def purge_derived_keys(self, ids: Sequence[str]) -> None:
        """Deletes the values derived from `ids`. Cleanup only: the leases already prevent serving them."""
        index_keys = [key for periods_ago in (-1, 0, 1) for key in self._make_index_keys(ids, periods_ago)]
        derived_key_sets = await self.execute_commands(*[("SMEMBERS", index_key) for index_key in index_keys])
        await self.execute_commands(
            *[("UNLINK", key) for keys in (*derived_key_sets, index_keys) for key in keys or ()]
        )

    def _make_index_keys(self, ids: Sequence[str], periods_ago: int) -> list[str]:
        # One set per TTL period; otherwise the set of a frequently read entry would never expire.
        period = int(time.time() * 1000 // self.ttl_ms) - periods_ago
        return [f"{KEY_PREFIX}:from:{id}:{period}" for id in ids]

    async def listen_to_channel(
        self, channel: str, on_message: Callable[[bytes], None], subscribed_event: asyncio.Event
    ) -> None:
        """Runs until it is cancelled. Messages sent while it reconnects are lost."""
        while True:
            try:
                subscription = await subscribe_to_channels(self.client, channel)
                subscribed_event.set()
                try:
                    while True:
                        message = await subscription.get_message(timeout=30.0)
                        if message is not None:
                            on_message(message["data"])
                finally:
                    await subscription.aclose()
            except REDIS_ERRORS:
                subscribed_event.set()
                await asyncio.sleep(_RETRY_SECONDS)

    async def close(self) -> None:
        self.is_available = False
        if self.client is not None:
            await self.client.aclose()

    async def _read_batch(self, keys: list[str]) -> list[bytes | None]:
        if self.is_available:
            try:
                return await (self.client.mget_nonatomic(keys) if self._is_cluster else self.client.mget(keys))
            except REDIS_ERRORS as error:
                self._handle_failure(error)
        return [None] * len(keys)

    async def _send_batch(self, groups: list[Sequence[Command]]) -> list[Sequence[Any]]:
        commands = [command for group in groups for command in group]
        replies: list[Any] = [None] * len(commands)
        if self.is_available:
            try:
                pipeline = self.client.pipeline(transaction=False)
                for command in commands:
                    pipeline.execute_command(*command)
                replies = await pipeline.execute(raise_on_error=False)
            except REDIS_ERRORS as error:
                self._handle_failure(error)
        reply_iterator = iter(
            [self._handle_failure(reply) if isinstance(reply, Exception) else reply for reply in replies]
        )
        return [[next(reply_iterator) for _ in group] for group in groups]

    def _handle_failure(self, error: Exception) -> None:
        self.failure_count += 1
        # A server that rejects one command, e.g. when out of memory, still serves others.
        if self.is_available and not isinstance(error, ResponseError):
            self.is_available = False
            self._background.start_task(self._wait_for_recovery())

    async def _wait_for_recovery(self) -> None:
        # Ping every primary; otherwise reads would keep timing out on a cluster node that is still down.
        ping_options = {"target_nodes": RedisCluster.PRIMARIES} if self._is_cluster else {}
        while not self.is_available:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                await self.client.ping(**ping_options)
            except REDIS_ERRORS:
                continue
            self.is_available = True
