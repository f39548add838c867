"""The in-process LRU cache, and the set of background tasks."""

import asyncio
import operator
from collections.abc import Coroutine, Hashable
from typing import Any

from cachetools import LRUCache

_OVERHEAD_BYTES = 400
"""The per-item overhead in bytes: the key, the wrapper objects and the hash table slot."""


class LocalCache:
    """An LRU cache of at most `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._items: LRUCache[Hashable, tuple[Any, int]] = LRUCache(capacity, getsizeof=operator.itemgetter(1))

    @property
    def size_bytes(self) -> int:
        return int(self._items.currsize)

    def get(self, key: Hashable) -> Any:
        try:  # `LRUCache.get` would hash the key once more.
            return self._items[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: Any, size: int) -> None:
        size += _OVERHEAD_BYTES
        if size <= self._items.maxsize:
            self._items[key] = value, size
        else:
            self._items.pop(key, None)

    def clear(self) -> None:
        self._items.clear()


class BackgroundTasks:
    """Tasks that outlive the caller that started them. An exception is raised only to a caller that awaits the task."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._discard_task)
        return task

    def _discard_task(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()

    async def close(self) -> None:
        # Repeated, since redis-py can swallow a cancellation that coincides with a reply.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.1)
