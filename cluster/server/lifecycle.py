"""Runs the endpoint on a hive's own event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

import uvicorn

from ...actors.runtime.concurrency import cancel_and_wait
from ...protocols.errors import InputError
from ..run_context import RunContext
from ..training.learners import Learners
from ..training.loop import run_training_loop
from .endpoint import Endpoint
from .episodes import EpisodeRegistry
from .keys import ApiKeyRegistry
from .middleware import ReplyLimiter, RequestMiddleware
from .served_queue import ServedGroupQueue

DRAIN_TIMEOUT_SECONDS = 10
"""How long in-flight requests may take to finish when the server stops."""
_KEEP_ALIVE_SECONDS = 75  # Exceeds clients' idle timeouts, so a connection is not closed while being reused.


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The program that opened the hive handles signals.


@contextlib.contextmanager
def open_listener(host: str, port: int) -> Iterator[socket.socket]:
    """Connections queue in the listen backlog until the endpoint starts."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host} port {port}: {error}. Choose another host or port.") from None
    with listener:
        # Connections inherit this. Without it, a reply's body waits 40 ms for the acknowledgement of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield listener


@contextlib.asynccontextmanager
async def run_server(context: RunContext, key: str, host: str, port: int) -> AsyncIterator[str]:
    keys = ApiKeyRegistry(context.config, key)
    with open_listener(host, port) as listener:
        async with serve_on_listener(context, keys, listener) as url:
            yield url


@contextlib.asynccontextmanager
async def serve_on_listener(context: RunContext, keys: ApiKeyRegistry, listener: socket.socket) -> AsyncIterator[str]:
    """Yields the base URL. Episodes without a reward at shutdown are dropped."""
    config = context.config
    await keys.sync_grants(context.deployment.bank)
    async with contextlib.AsyncExitStack() as stack:
        is_training_enabled = config.serve.train and config.trains_composer and not config.simulation.enabled
        group_queue, limiter = ServedGroupQueue(context, is_training_enabled), ReplyLimiter(config.serve.max_replies)
        stack.callback(group_queue.close)
        endpoint = Endpoint(context, group_queue, limiter)
        stack.callback(endpoint.episodes.close)
        background_coroutines = []
        if is_training_enabled:
            group_queue.load_groups()
            # Serving has no final step, so a decaying schedule would end at a learning rate of 0.
            deployment = replace(context.deployment, config=config.override({"lmpo.schedule": "constant"}))
            learners = stack.enter_context(Learners(deployment, context.versions))
            background_coroutines.append(run_training_loop(context, learners, group_queue))
        background_coroutines.append(
            _expire_periodically(endpoint.episodes, min(1.0, config.serve.episode_seconds / 4))
        )
        stack.push_async_callback(cancel_and_wait, list(map(asyncio.create_task, background_coroutines)))

        server = _Server(
            uvicorn.Config(
                RequestMiddleware(endpoint.app, keys, limiter, config.serve),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS,
            )
        )
        host, port = listener.getsockname()[:2]
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            while not (server.started or server_task.done()):
                await asyncio.sleep(0.01)
            if server.started:
                yield f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        finally:
            server.should_exit = True
            await server_task


async def _expire_periodically(episodes: EpisodeRegistry, interval_seconds: float) -> None:
    while True:
        await asyncio.sleep(interval_seconds)
        episodes.expire_idle_items()
