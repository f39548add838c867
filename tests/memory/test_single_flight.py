import asyncio
import functools

import pytest

from latenthive.memory_hierarchy.cache.single_flight import SingleFlight


async def test_failure_after_one_waiter_is_cancelled_reaches_the_other_and_is_not_logged():
    logged_contexts, release = [], asyncio.Event()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: logged_contexts.append(context))

    async def raise_after_release():
        await release.wait()
        raise ValueError("fill failed")

    single_flight = SingleFlight(4)
    cancelled, remaining = (asyncio.create_task(single_flight.get("key", raise_after_release)) for _ in range(2))
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    release.set()
    with pytest.raises(ValueError, match="fill failed"):
        await remaining
    assert not logged_contexts
    assert await single_flight.get("key", lambda: asyncio.sleep(0, "retried")) == "retried"


@pytest.mark.parametrize(("limit", "expected_keys"), [(0, "abacab"), (2, "abcb")])
async def test_concurrent_callers_share_a_call_and_limit_bounds_cached_results(limit, expected_keys):
    single_flight, started_keys = SingleFlight(limit), []

    async def compute_value(key):
        started_keys.append(key)
        return key.upper()

    for key in "abacab":
        start = functools.partial(compute_value, key)
        assert await asyncio.gather(single_flight.get(key, start), single_flight.get(key, start)) == [key.upper()] * 2
        assert not single_flight.is_pending(key)
    assert "".join(started_keys) == expected_keys
