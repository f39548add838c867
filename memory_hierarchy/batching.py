"""Coalesces concurrent calls into batches."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence


class Batcher[Item, Result]:
    """Runs one batch at a time. An item never joins a batch that has already started.

    `run_batch` returns one result per item. An exception returned as a result fails only that item.
    """

    def __init__(
        self, run_batch: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]], limit: int = 1024
    ) -> None:
        self._run_batch = run_batch
        self._max_batch_size = limit
        self._pending_items: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker_task: asyncio.Task[None] | None = None

    def __call__(self, item: Item) -> asyncio.Future[Result]:
        future = asyncio.get_running_loop().create_future()
        self._pending_items.append((item, future))
        if self._worker_task is None or self._worker_task.done():
            self._worker_task = asyncio.create_task(self._drain_queue())
        return future

    async def _drain_queue(self) -> None:
        while self._pending_items:
            batch = self._pending_items[: self._max_batch_size]
            self._pending_items = self._pending_items[self._max_batch_size :]
            try:
                results = await self._run_batch([item for item, _ in batch])
            except Exception as error:
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                resolve_future(future, result)


async def await_shared_future[Result](future: asyncio.Future[Result]) -> Result:
    """Awaits a future that has other waiters: cancelling this caller does not cancel it.

    `asyncio.shield` would log the future's exception after one waiter is cancelled, even if another handles it.
    """
    if not future.done():
        await asyncio.wait([future])
    return future.result()


def resolve_future[Result](future: asyncio.Future[Result], result: Result | Exception) -> None:
    """Sets the result or exception of `future`, unless it is already done or cancelled."""
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)
