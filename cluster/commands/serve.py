"""`latenthive serve`."""

import asyncio
import logging
import os
import signal
import sys
import threading
from contextlib import AbstractAsyncContextManager
from typing import Annotated

import typer

from .output import DirectoryArgument, JsonFlag, SetOption, print_result


def serve_endpoint(
    directory: DirectoryArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no TLS.")] = "127.0.0.1",
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve a run's memory behind an OpenAI-compatible endpoint. The key is in LATENTHIVE_API_KEY."""
    from ..server.keys import API_KEY_VARIABLE, ApiKeyRegistry
    from ..storage.run_directory import RunDirectory

    run_directory = RunDirectory(directory).require_exists()
    config = run_directory.load_config(overrides)
    # Removed from the environment, so that the hive's processes do not inherit them.
    secrets = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(API_KEY_VARIABLE)}
    keys = ApiKeyRegistry(config, secrets.get(API_KEY_VARIABLE, ""), secrets)

    from ..hive import Hive
    from ..server.errors import log
    from ..server.lifecycle import open_listener, serve_on_listener

    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    with open_listener(host, port) as listener, Hive(run_directory.path, config) as hive:
        stop_event = threading.Event()
        stop_signals = signal.SIGINT, signal.SIGTERM
        previous_handlers = [
            signal.signal(signal_number, lambda *_: stop_event.set()) for signal_number in stop_signals
        ]
        try:
            hive.wait(
                _serve_until_stopped(
                    stop_event, serve_on_listener(hive.running, keys, listener), hive.running.choose_design(), as_json
                )
            )
        finally:
            for signal_number, handler in zip(stop_signals, previous_handlers, strict=True):
                signal.signal(signal_number, handler)


async def _serve_until_stopped(
    stop_event: threading.Event, server_context: AbstractAsyncContextManager[str], design: str, as_json: bool
) -> None:
    async with server_context as url:
        print_result(as_json, {"url": url, "memory": design}, lambda: f"Serving at {url}. Ctrl-C stops it.")
        sys.stdout.flush()
        while not stop_event.is_set():
            await asyncio.sleep(0.1)
