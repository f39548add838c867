"""Runs coroutines concurrently. When one fails, the others are cancelled and its exception is raised unwrapped."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any

_LOOKAHEAD = 4


async def gather_or_cancel(awaitables: Iterable[Awaitable[Any]]) -> list[Any]:
    if len(jobs := list(awaitables)) == 1:
        return [await jobs[0]]  # Saves a task and two iterations of the event loop.
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel_and_wait(tasks)
        raise


async def map_ordered[Item, Result](
    job: Callable[[Item], Awaitable[Result]], items: Iterable[Item], max_concurrency: int
) -> AsyncGenerator[Result]:
    """Yields results in the order of `items`. At most `_LOOKAHEAD * max_concurrency` are pending, to bound memory."""
    semaphore = asyncio.Semaphore(max_concurrency)
    pending_tasks: deque[asyncio.Task[Result]] = deque()

    async def run_job(item: Item) -> Result:
        async with semaphore:
            return await job(item)

    try:
        for item in items:
            pending_tasks.append(asyncio.create_task(run_job(item)))
            if len(pending_tasks) >= _LOOKAHEAD * max_concurrency:
                yield await pending_tasks.popleft()
        while pending_tasks:
            yield await pending_tasks.popleft()
    finally:
        await cancel_and_wait(pending_tasks)


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
