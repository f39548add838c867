"""Single flight: concurrent callers with the same key await one future."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Hashable

from cachetools import LRUCache

from ..batching import await_shared_future


class SingleFlight[T]:
    """Caches `limit` results by key. A cancelled caller leaves the future running; failures are not cached."""

    def __init__(self, limit: int) -> None:
        self._pending_futures: dict[Hashable, asyncio.Future[T]] = {}
        self._results: LRUCache[Hashable, T] = LRUCache(limit)

    def is_pending(self, key: Hashable) -> bool:
        return key in self._pending_futures

    async def get(self, key: Hashable, start: Callable[[], Awaitable[T]]) -> T:
        if key in self._results:
            return self._results[key]
        if (future := self._pending_futures.get(key)) is None:
            future = self._pending_futures[key] = asyncio.ensure_future(start())
            future.add_done_callback(functools.partial(self._store_result, key))
        return await await_shared_future(future)

    def _store_result(self, key: Hashable, future: asyncio.Future[T]) -> None:
        del self._pending_futures[key]
        # Always retrieves the exception, which asyncio logs if every waiter has been cancelled.
        if not future.cancelled() and future.exception() is None and self._results.maxsize:
            self._results[key] = future.result()
