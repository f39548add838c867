"""`Hive`: a running latenthive, as a context manager for scripts, notebooks and async code."""

import asyncio
import functools
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Concatenate, Protocol, Self

from ..actors.runtime.concurrency import cancel_and_wait
from ..memory_hierarchy.io.failures import require_open_files
from ..protocols.errors import InputError
from .agent import AsyncAgent
from .async_hive import AsyncHive, open_hive
from .config import Config, Overrides, load_config
from .services.start import start_services
from .storage.metrics_log import StatusCallback, ignore_status
from .storage.run_directory import RunDirectory

_MIN_OPEN_FILES = 256
"""With a lower limit, Ray hangs without reporting an error."""


class _BlockingWrapper[Wrapped](Protocol):
    @property
    def running(self) -> Wrapped: ...

    def wait[T](self, job: Coroutine[Any, Any, T]) -> T: ...


def _make_blocking[Wrapped, **P, T](
    method: Callable[Concatenate[Wrapped, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_BlockingWrapper[Wrapped], P], T]:
    @functools.wraps(method)
    def call_blocking(wrapper: _BlockingWrapper[Wrapped], *args: P.args, **kwargs: P.kwargs) -> T:
        return wrapper.wait(method(wrapper.running, *args, **kwargs))

    return call_blocking


class Agent:
    """An `AsyncAgent` with blocking methods."""

    def __init__(self, hive: Hive, index: int) -> None:
        self.running = hive.running.get_agent(index)
        self.index, self.principal, self.role = index, self.running.principal, self.running.role
        self._hive = hive

    remember = _make_blocking(AsyncAgent.remember)
    search = _make_blocking(AsyncAgent.search)
    recall = _make_blocking(AsyncAgent.recall)
    generate = _make_blocking(AsyncAgent.generate)
    get_token = _make_blocking(AsyncAgent.get_token)
    receive = _make_blocking(AsyncAgent.receive)

    def send(self, receiver: Agent, text: str = "") -> None:
        """Once this returns, the receiver's causal reads reflect all that this agent had written, read or received."""
        self.wait(self.running.send(receiver.running if isinstance(receiver, Agent) else receiver, text))

    def wait[T](self, job: Coroutine[Any, Any, T]) -> T:
        return self._hive.wait(job)


class Hive:
    """`with Hive(...) as hive` has blocking methods; `async with Hive(...) as hive` gives an `AsyncHive`.

    `folder` is a new or existing run directory; if None, a temporary one is used. `config` is a `Config`, a TOML file
    or a preset name. With `history`, the block's memory operations are written to the directory's `history.jsonl`.
    """

    def __init__(
        self,
        folder: Path | str | None = None,
        config: Config | Path | str | None = None,
        overrides: Overrides = (),
        *,
        watch: StatusCallback = ignore_status,
        history: bool = False,
        bank: Path | None = None,
    ) -> None:
        self._run_directory = RunDirectory(folder) if folder else None
        load_hive_config = self._run_directory.load_config if self._run_directory else load_config
        self.config = (
            config.override(overrides)
            if isinstance(config, Config)
            else load_hive_config(path=config, overrides=overrides)
        )
        self.config.check_plugins()
        self._on_status, self._records_history, self._bank_directory = watch, history, bank
        self._service_stack, self._actor_stack = ExitStack(), AsyncExitStack()
        self._running: AsyncHive | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    remember = _make_blocking(AsyncHive.remember)
    forget = _make_blocking(AsyncHive.forget)
    search = _make_blocking(AsyncHive.search)
    recall = _make_blocking(AsyncHive.recall)
    brief = _make_blocking(AsyncHive.brief)
    generate = _make_blocking(AsyncHive.generate)
    train = _make_blocking(AsyncHive.train)
    evaluate = _make_blocking(AsyncHive.evaluate)
    evaluate_neighbours = _make_blocking(AsyncHive.evaluate_neighbours)
    collect = _make_blocking(AsyncHive.collect)
    scale = _make_blocking(AsyncHive.scale)
    replay = _make_blocking(AsyncHive.replay)

    def get_agent(self, index: int) -> Agent:
        """Agent `index` has role number `index` modulo the role count."""
        return Agent(self, index)

    @contextmanager
    def serve(self, key: str, port: int = 0, host: str = "127.0.0.1") -> Iterator[str]:
        """Runs the OpenAI-compatible endpoint during a block, and yields its base URL. Port 0 selects a free port."""
        server_stack = AsyncExitStack()
        try:
            yield self.wait(server_stack.enter_async_context(self.running.serve(key, port, host)))
        finally:
            self.wait(server_stack.aclose())

    @property
    def running(self) -> AsyncHive:
        if self._running is None:
            raise InputError("The hive is not open. Use it inside `with Hive(...) as hive:`.")
        return self._running

    def wait[T](self, job: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine that uses `running` on the hive's event loop, and returns its result."""
        if self._loop is None:
            raise InputError("Blocking calls need `with Hive(...)`. Under `async with`, await the AsyncHive's methods.")
        future = asyncio.run_coroutine_threadsafe(job, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # Stops the coroutine after Ctrl-C.

    def __enter__(self) -> Self:
        try:
            hive_context = self._start_services()
            # A dedicated loop also works in a notebook, whose main thread already runs one.
            self._loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self._loop.run_forever, name="latenthive", daemon=True)
            thread.start()
            self._service_stack.callback(self._stop_loop, self._loop, thread)
            self._running = self.wait(self._actor_stack.enter_async_context(hive_context))
        except BaseException:
            self._service_stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._service_stack.close()

    async def __aenter__(self) -> AsyncHive:
        start_future = asyncio.ensure_future(asyncio.to_thread(self._start_services))
        try:
            self._running = await self._actor_stack.enter_async_context(await asyncio.shield(start_future))
        except BaseException:
            await asyncio.wait([start_future])  # A thread cannot be cancelled, and what it starts must be stopped.
            await self.__aexit__()
            raise
        return self.running

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._close_actors()
        finally:
            await asyncio.to_thread(self._service_stack.close)

    def _start_services(self) -> Any:
        require_open_files(_MIN_OPEN_FILES, "Running Ray")
        enter_context = self._service_stack.enter_context
        run_directory = self._run_directory or RunDirectory(
            enter_context(tempfile.TemporaryDirectory(prefix="latenthive-"))
        )
        enter_context(run_directory.hold_lock())
        services = enter_context(start_services(self.config.cluster))
        parts_directory = enter_context(run_directory.record_history()) if self._records_history else None
        return open_hive(
            run_directory,
            self.config,
            services,
            self._on_status,
            self._bank_directory or run_directory.bank,
            parts_directory,
        )

    async def _close_actors(self) -> None:
        self._running = None
        await self._actor_stack.aclose()

    def _stop_loop(self, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
        async def shut_down() -> None:
            try:
                await self._close_actors()
            finally:
                await cancel_and_wait(asyncio.all_tasks() - {asyncio.current_task()})
                await loop.shutdown_asyncgens()

        try:
            self.wait(shut_down())
        finally:
            self._loop = None
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
