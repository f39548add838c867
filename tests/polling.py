"""Waits for a condition."""

import asyncio
import time


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)
    return result


async def async_wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)
