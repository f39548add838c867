import asyncio
import contextlib
import importlib
import os
import signal
import subprocess
import sys

import pytest

from latenthive.actors.runtime import rpc
from latenthive.actors.runtime.flush_pacing import FlushPacer
from latenthive.protocols.errors import InputError, ServiceError


def spawn_test_actor(*arguments, **options):
    # A local class is pickled by value, which is required because a worker cannot import a test module.
    class ExampleActor:
        def __init__(self, constructor_error=None):
            if constructor_error:
                raise constructor_error
            self.events = {}
            self.cancelled = []

        async def echo(self, value, *, times=1):
            return value * times

        async def raise_error(self, error):
            raise error

        async def raise_cancelled(self):
            raise asyncio.CancelledError

        async def wait_for_event(self, name):
            try:
                await self.events.setdefault(name, asyncio.Event()).wait()
            except asyncio.CancelledError:
                self.cancelled.append(name)
                raise
            return name

        async def set_event(self, name):
            self.events.setdefault(name, asyncio.Event()).set()

        async def wait_until_contains(self, attribute, name):
            while name not in getattr(self, attribute):
                await asyncio.sleep(0.01)

        async def run_serially(self, seconds):
            async with self.events.setdefault("lock", asyncio.Lock()):
                await asyncio.sleep(seconds)

        async def forward_serial_calls(self, other, count, seconds):
            await asyncio.gather(*(other.run_serially(seconds) for _ in range(count)))

        async def get_pid(self):
            return os.getpid()

        async def wait_for_restart(self, pid):
            self.events["wait_for_restart"] = None
            while os.getpid() == pid:
                await asyncio.sleep(0.01)
            return os.getpid()

        async def forward_echo(self, other, value):
            return await other.echo(value)

    return rpc.spawn_actor(ExampleActor, *arguments, label="The actor", **options)


@pytest.fixture(scope="module")
def actor(ray_cluster):
    client = spawn_test_actor()
    asyncio.run(rpc.wait_until_ready(client))
    yield client
    rpc.stop_actor(client)


class CountingHandle:
    def __init__(self, handle):
        self.handle, self.accessed_names = handle, []

    def __getattr__(self, name):
        self.accessed_names.append(name)
        return getattr(self.handle, name)


async def test_calls_in_one_loop_iteration_share_one_round_trip(actor):
    handle = CountingHandle(actor.handle)
    client = rpc.ActorClient(handle, "The actor", 60)
    assert await asyncio.gather(*(client.echo(n, times=2) for n in range(500))) == list(range(0, 1000, 2))
    assert handle.accessed_names == ["submit_batch"]


async def test_slow_call_does_not_block_its_batch(actor):
    first_slow_call, second_slow_call, fast_call = map(
        asyncio.ensure_future, (actor.wait_for_event("a"), actor.wait_for_event("b"), actor.echo(1))
    )
    assert await fast_call == 1
    await actor.set_event("a")
    assert await first_slow_call == "a"
    assert not second_slow_call.done()
    await actor.set_event("b")
    assert await second_slow_call == "b"


async def test_error_fails_only_its_call(actor):
    calls = (
        actor.raise_error(InputError("bad")),
        actor.raise_error(KeyError("k")),
        actor.raise_cancelled(),
        actor.echo(3),
    )
    input_error, key_error, cancellation_error, echo_result = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(input_error), str(input_error)) == (InputError, "bad")
    assert (type(key_error), str(key_error)) == (ServiceError, "KeyError: 'k'")
    assert "in raise_error" in key_error.__notes__[0]
    assert isinstance(cancellation_error, ServiceError)
    assert echo_result == 3


async def test_cancellation_stops_only_the_cancelled_call(actor):
    cancelled_call, other_call = map(
        asyncio.ensure_future, (actor.wait_for_event("target"), actor.wait_for_event("other"))
    )
    await actor.wait_until_contains("events", "target")
    cancelled_call.cancel()
    await actor.wait_until_contains("cancelled", "target")
    await actor.set_event("other")
    assert await other_call == "other"


async def test_call_cancelled_before_flush_is_not_sent(actor):
    handle = CountingHandle(actor.handle)
    call = asyncio.ensure_future(rpc.ActorClient(handle, "The actor", 60).echo(1))
    await asyncio.sleep(0)
    call.cancel()
    await actor.echo(1)
    assert handle.accessed_names == []


async def test_timeout_names_actor_and_cancels_call(actor):
    with pytest.raises(ServiceError, match=r"The actor gave no answer in 0\.5 s"):
        await rpc.ActorClient(actor.handle, "The actor", 0.5).wait_for_event("late")
    await actor.wait_until_contains("cancelled", "late")


async def test_client_can_be_passed_to_actor(actor):
    assert await actor.forward_echo(actor, "x") == "x"


def test_client_works_after_loop_closes_with_unsent_calls(actor):
    async def queue_call():
        asyncio.current_task().pending_call = asyncio.ensure_future(actor.echo(1))

    asyncio.run(queue_call())
    assert asyncio.run(asyncio.wait_for(actor.echo(2), 30)) == 2


async def test_calls_are_retried_after_actor_restart(actor):
    first_pid = await actor.get_pid()
    pending_call = asyncio.ensure_future(actor.wait_for_restart(first_pid))
    await actor.wait_until_contains("events", "wait_for_restart")
    os.kill(first_pid, signal.SIGKILL)
    assert await actor.echo(5) == 5
    assert await pending_call == await actor.get_pid() != first_pid


async def test_constructor_error_reaches_all_callers_and_stopped_actor_is_lost(ray_cluster):
    failed_actor = spawn_test_actor(InputError("No such model."))
    for call in (rpc.wait_until_ready(failed_actor), failed_actor.echo(1)):
        with pytest.raises(InputError, match="No such model"):
            await call
    rpc.stop_actor(failed_actor)
    with pytest.raises(ServiceError, match="The actor is lost"):
        while True:
            with contextlib.suppress(InputError):
                await failed_actor.echo(1)


async def test_unimportable_argument_error_names_module(ray_cluster):
    class Unimportable:
        def __reduce__(self):
            return importlib.import_module, ("a_module_only_the_driver_has",)

    with pytest.raises(ServiceError, match="a_module_only_the_driver_has"):
        await rpc.wait_until_ready(spawn_test_actor(Unimportable()))


async def test_busy_client_batches_calls_across_loop_iterations(actor, monkeypatch):
    monkeypatch.setattr(rpc, "_FLUSH_DELAY_SECONDS", 0.2)
    monkeypatch.setattr(rpc, "_FLUSH_PACER", FlushPacer())  # Earlier tests may have raised its interval.
    handle = CountingHandle(actor.handle)
    busy_client, calls = rpc.ActorClient(handle, "The actor", 60), []
    for _ in range(rpc._BUSY_BATCH_COUNT + 10):
        calls.append(asyncio.ensure_future(busy_client.wait_for_event("gathered")))
        for _ in range(3):
            await asyncio.sleep(0)
    await actor.set_event("gathered")
    assert set(await asyncio.gather(*calls)) == {"gathered"}
    assert handle.accessed_names.count("submit_batch") == rpc._BUSY_BATCH_COUNT + 1


def test_call_after_ray_has_stopped_starts_no_new_ray():
    program = """
import ray
from latenthive.actors.runtime import rpc
ray.init = lambda *args, **options: exit("Ray was started")
rpc.stop_actor(rpc.ActorClient(None, "An actor", 1))
try:
    ray.nodes()
except ray.exceptions.RaySystemError:
    pass
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True, timeout=120)


async def test_overloaded_actor_and_its_callers_are_not_lost_but_a_stalled_one_is(actor):
    caller = spawn_test_actor()
    try:
        await rpc.wait_until_ready(caller)
        short_actor, short_caller = (
            rpc.ActorClient(client.handle, "The actor", seconds) for client, seconds in ((actor, 1.5), (caller, 3))
        )
        await short_caller.forward_serial_calls(short_actor, 50, 0.1)
        with pytest.raises(rpc.LostError, match="without progress"):
            await short_caller.forward_serial_calls(short_actor, 1, 600)
    finally:
        rpc.stop_actor(caller)
