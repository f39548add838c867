"""Hosts a plain object with async methods in a Ray actor, and provides its RPC client.

A Ray call costs about 1 ms, so the calls of one event-loop iteration are batched, and results are returned as they
finish. Calls to a restarting actor are retried, so every hosted method must be idempotent.
A call times out only if its actor makes no progress for the timeout, so an overloaded actor is not reported as lost.
"""

import asyncio
import contextlib
import functools
import time
import traceback
import uuid
from collections.abc import Callable, Container, Coroutine
from typing import Any, cast

import ray
from ray import cloudpickle
from ray._private import auto_init_hook
from ray.exceptions import ActorUnavailableError, ObjectLostError, OutOfMemoryError, RayError

from ...memory_hierarchy.batching import resolve_future
from ...protocols.errors import HiveError, ServiceError
from .flush_pacing import FlushPacer
from .progress_clock import PROGRESS_CLOCK
from .serialization import deserialize_value, serialize_value

Call = tuple[str, tuple[Any, ...], dict[str, Any]]
PendingCalls = dict[int, tuple[Call, asyncio.Future[Any]]]
Results = dict[int, Any]

# Otherwise a call after Ray has stopped starts a new Ray, with defaults that contact other hosts. This is what
# RAY_ENABLE_AUTO_CONNECT=0 sets, but that variable is read only when Ray is first imported.
auto_init_hook.enable_auto_connect = False

_RETRY_DELAY_SECONDS = 0.2
_RESULT_TTL_SECONDS = 120
_PROBES_PER_TIMEOUT = 4
_MAX_RESULT_DELAY_SECONDS = 0.25
"""How long a result of one of a service's `deferrable_methods` waits for the rest of its batch."""
# Each partial result triggers new calls. Unless a busy client delays its flush, the batch size decays to 1.
_BUSY_BATCH_COUNT, _FLUSH_DELAY_SECONDS = 4, 0.005
_RESULT_GRACE_ITERATIONS = 6
"""Event-loop iterations for which results wait for the rest of their batch, which often saves a poll."""

_FLUSH_PACER = FlushPacer()


class LostError(ServiceError):
    """The actor died permanently or stalled. Unlike an error that it raised, a new actor may fix this."""


class _Batch:
    """The calls of one RPC, and the results that the client has not fetched yet."""

    def __init__(
        self, tasks: dict[int, asyncio.Task[Any]], deferrable_indices: Container[int], on_expired: Callable[[], None]
    ) -> None:
        self.tasks = tasks
        self.results: Results = {}
        self.changed = asyncio.Event()
        self.expiry: asyncio.TimerHandle | None = None
        self._deferrable_indices = deferrable_indices
        self._on_expired = on_expired
        self._start_time = time.monotonic()
        for index, task in tasks.items():
            task.add_done_callback(functools.partial(self._record_result, index))

    def _notify_client(self) -> None:
        if self.results:
            self.changed.set()

    def _record_result(self, index: int, task: asyncio.Task[Any]) -> None:
        del self.tasks[index]
        self.results[index] = ServiceError("The call was cancelled.") if task.cancelled() else task.result()
        PROGRESS_CLOCK.record_completed_call()
        if not self.tasks or index not in self._deferrable_indices:
            self.changed.set()
        elif len(self.results) == 1:
            delay = min(_MAX_RESULT_DELAY_SECONDS, time.monotonic() - self._start_time)
            asyncio.get_running_loop().call_later(delay, self._notify_client)
        if not self.tasks:
            # A client that died never fetches its results.
            self.expiry = asyncio.get_running_loop().call_later(_RESULT_TTL_SECONDS, self._on_expired)


class _ActorServer:
    """The server side. It stores unfinished calls by batch id."""

    def __init__(self, serialized_factory: bytes) -> None:
        self._serialized_factory = serialized_factory
        self._batches: dict[str, _Batch] = {}
        self._incarnation = uuid.uuid4().hex

    @functools.cached_property
    def _service(self) -> Any:
        # Built lazily, so that it is created on the actor's event loop and a constructor error reaches the caller.
        try:
            return cloudpickle.loads(self._serialized_factory)()
        except Exception as error:
            return _to_hive_error(error)

    async def submit_batch(self, batch_id: str, calls: bytes) -> tuple[bytes | None, float]:
        """Returns the first results, and the seconds that they took in this actor."""
        start_time = time.monotonic()
        calls_by_index: dict[int, Call] = deserialize_value(calls)
        tasks = {index: asyncio.create_task(self._invoke_method(*call)) for index, call in calls_by_index.items()}
        deferrable_methods = getattr(self._service, "deferrable_methods", ())
        deferrable_indices = {index for index, call in calls_by_index.items() if call[0] in deferrable_methods}
        self._batches[batch_id] = _Batch(tasks, deferrable_indices, functools.partial(self._drop_batch, batch_id))
        return await self.poll_results(batch_id), time.monotonic() - start_time

    async def poll_results(self, batch_id: str) -> bytes | None:
        """The next results of `batch_id`, or None if this actor has restarted since the batch began."""
        batch = self._batches.get(batch_id)
        if batch is None:
            return None
        await batch.changed.wait()
        for _ in range(_RESULT_GRACE_ITERATIONS):
            if batch.tasks:
                await asyncio.sleep(0)
        batch.changed.clear()
        results, batch.results = batch.results, {}
        if batch.expiry is not None:
            batch.expiry.cancel()
            self._drop_batch(batch_id)
        return serialize_value(results)

    async def get_progress(self) -> tuple[str, float]:
        return self._incarnation, PROGRESS_CLOCK.get_idle_seconds()

    async def cancel(self, batch_id: str, index: int) -> None:
        if (batch := self._batches.get(batch_id)) and (task := batch.tasks.get(index)):
            task.cancel()

    def _drop_batch(self, batch_id: str) -> None:
        self._batches.pop(batch_id, None)

    async def _invoke_method(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self._service, Exception):
            return self._service
        try:
            return await getattr(self._service, method)(*args, **kwargs) if method else None
        except Exception as error:
            return _to_hive_error(error)


def _to_hive_error(error: Exception) -> HiveError:
    if isinstance(error, HiveError):
        return error
    hive_error = ServiceError(f"{type(error).__name__}: {error}")
    hive_error.add_note("".join(traceback.format_exception(error)))
    return hive_error


class _StallMonitor:
    """Postpones a batch's timeout for as long as its actor makes progress."""

    def __init__(self, handle: Any, timeout_seconds: float) -> None:
        self._handle = handle
        self._timeout_seconds = timeout_seconds
        self._interval = timeout_seconds / _PROBES_PER_TIMEOUT
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def start(self, timeout: asyncio.Timeout) -> None:
        def start_probing() -> None:
            self._pending = asyncio.create_task(self._probe_periodically(timeout))

        self._pending = asyncio.get_running_loop().call_later(self._interval, start_probing)

    def stop(self) -> None:
        if self._pending:
            self._pending.cancel()

    async def _probe_periodically(self, timeout: asyncio.Timeout) -> None:
        previous_incarnation = None
        while True:
            with contextlib.suppress(RayError):
                incarnation, idle_seconds = await self._handle.get_progress.remote()
                deadline = asyncio.get_running_loop().time() + self._timeout_seconds - idle_seconds
                # An actor in a crash loop may complete other calls between restarts, and never this one.
                if incarnation == previous_incarnation and not timeout.expired() and deadline > (timeout.when() or 0):
                    timeout.reschedule(deadline)
                    PROGRESS_CLOCK.record_progress(idle_seconds)
                previous_incarnation = incarnation
            await asyncio.sleep(self._interval)


class ActorClient:
    """The client side: `await client.method(...)` runs that method of the hosted object."""

    def __init__(self, handle: Any, label: str, timeout: float) -> None:
        self.handle = handle
        self.label = label
        self.timeout = timeout
        self._queued_calls: list[tuple[Call, asyncio.Future[Any]]] = []
        self._send_tasks: set[asyncio.Task[None]] = set()
        self._last_flush_time = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorClient, (self.handle, self.label, self.timeout)

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self._call, method)

    async def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        loop = asyncio.get_running_loop()
        # The second case is a loop that ended before its flush.
        if not self._queued_calls or self._queued_calls[0][1].get_loop() is not loop:
            self._queued_calls = []
            if delay := self._get_flush_delay():
                loop.call_later(delay, self._flush_calls)
            else:
                loop.call_soon(self._flush_calls)
        future = loop.create_future()
        self._queued_calls.append(((method, args, kwargs), future))
        return await future

    def _get_flush_delay(self) -> float:
        busy_delay = _FLUSH_DELAY_SECONDS if len(self._send_tasks) >= _BUSY_BATCH_COUNT else 0.0
        return max(busy_delay, self._last_flush_time + _FLUSH_PACER.get_interval_seconds() - time.monotonic())

    def _flush_calls(self) -> None:
        self._last_flush_time = time.monotonic()
        pending_calls, self._queued_calls = dict(enumerate(self._queued_calls)), []
        send_task = asyncio.create_task(self._send_with_retries(pending_calls))
        self._send_tasks.add(send_task)
        send_task.add_done_callback(self._send_tasks.discard)

    async def _send_with_retries(self, pending_calls: PendingCalls) -> None:
        last_error, monitor = None, _StallMonitor(self.handle, self.timeout)
        try:
            async with asyncio.timeout(self.timeout) as timeout:
                monitor.start(timeout)
                while pending_calls := {index: entry for index, entry in pending_calls.items() if not entry[1].done()}:
                    last_error = await self._send_batch(pending_calls) or last_error
            return
        except TimeoutError:
            remedy = "Check that its node is up and has free memory, or raise cluster.deadline."
            cause = f" It was last unavailable: {_get_last_line(last_error)}" if last_error else ""
            hive_error = LostError(
                f"{self.label} gave no answer in {self.timeout:g} s without progress. {remedy}{cause}"
            )
        except RayError as error:
            hive_error = LostError(f"{self.label} is lost: {_get_last_line(error)}")
        except Exception as error:
            hive_error = _to_hive_error(error)
        finally:
            monitor.stop()
        for _, future in pending_calls.values():
            resolve_future(future, hive_error)

    async def _send_batch(self, pending_calls: PendingCalls) -> RayError | None:
        """Sends `pending_calls` and resolves their futures. Returns the RayError, if any, that requires a retry."""
        batch_id = uuid.uuid4().hex
        for index, (_, future) in pending_calls.items():
            future.add_done_callback(functools.partial(self._propagate_cancellation, batch_id, index))
        try:
            calls = serialize_value({index: call for index, (call, _) in pending_calls.items()})
            start_time = time.monotonic()
            results, service_seconds = await self.handle.submit_batch.remote(batch_id, calls)
            _FLUSH_PACER.record_batch(len(pending_calls), time.monotonic() - start_time - service_seconds)
            while results is not None:
                for index, result in deserialize_value(results).items():
                    resolve_future(pending_calls.pop(index)[1], result)
                results = await self.handle.poll_results.remote(batch_id) if pending_calls else None
        except (ActorUnavailableError, ObjectLostError, OutOfMemoryError) as error:
            # A large result stays on the actor's node until it is fetched, and is lost with that node.
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
            return error
        except asyncio.CancelledError:
            # After the timeout these results are unused, and computing them would delay later calls.
            for index, (_, future) in pending_calls.items():
                if not future.done():
                    self._cancel_call(batch_id, index)
            raise

    def _propagate_cancellation(self, batch_id: str, index: int, future: asyncio.Future[Any]) -> None:
        if future.cancelled():
            self._cancel_call(batch_id, index)

    def _cancel_call(self, batch_id: str, index: int) -> None:
        if ray.is_initialized():
            self.handle.cancel.remote(batch_id, index)


def _get_last_line(error: RayError) -> str:
    return str(error).strip().rpartition("\n")[2]


@functools.cache
def _create_actor_class(name: str) -> Any:
    return ray.remote(type(name, (_ActorServer,), {}))


def spawn_actor[T](service: Callable[..., T], *args: Any, label: str, timeout: float = 60.0, **options: Any) -> T:
    """Starts `service(*args)` in an actor that restarts when it dies. `options` are Ray actor options."""
    options = {"num_cpus": 0, "max_restarts": -1, "max_concurrency": 100_000, **options}
    # Serialized here, or Ray warns that actor handles among the arguments may be lost on a restart.
    serialized_factory = cloudpickle.dumps(functools.partial(service, *args))
    handle = _create_actor_class(service.__name__).options(**options).remote(serialized_factory)
    return cast(T, ActorClient(handle, label, timeout))


@functools.lru_cache(1 << 14)
def connect_actor(name: str, label: str, timeout: float) -> ActorClient:
    """The client of a named actor. Callers share it, and so share its batches."""
    try:
        return ActorClient(ray.get_actor(name), label, timeout)
    except ValueError:
        raise LostError(f"{label} is lost: no actor is named {name}.") from None


async def wait_until_ready(service: object) -> None:
    """Builds a spawned service now, and raises what its constructor raised."""
    await cast(ActorClient, service)._call("")


def stop_actor(service: object) -> None:
    if ray.is_initialized():
        ray.kill(cast(ActorClient, service).handle)
