"""A supervisor process owns a service and its private directory, and removes both when its parent exits.

Exit handlers in the driver are not sufficient: they do not run after `kill -9`. The kernel's parent-death signal is
tied to the thread that started the process, so it would fire when a notebook's worker thread exits.
"""

import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from ...protocols.errors import ServiceError

_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 20
_POLL_INTERVAL_SECONDS = 0.25
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

Service = Callable[..., Generator[str]]
"""Takes the directory and the options, starts the service and yields its address. Each later step is a health check."""


class ProcessSupervisor:
    """The parent's handle. Runs `module`, which calls `supervise_service`, and terminates it when the block exits."""

    def __init__(self, label: str, module: str, options: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        self._label = label
        # A separate session, so that Ctrl-C reaches only the driver, which then shuts down in order.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(os.getpid()), json.dumps(options)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=os.environ | dict(environment),
            start_new_session=True,
        )

    def wait_until_started(self) -> tuple[str, Path]:
        """Waits for the service to start, and returns its address and its directory."""
        pipe = self.process.stdout
        assert pipe is not None
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        if not poll.poll(_START_TIMEOUT_SECONDS * 1000):
            raise ServiceError(f"{self._label} did not start in {_START_TIMEOUT_SECONDS} s. Check the machine's load.")
        match json.loads(pipe.readline() or "null"):
            case {"address": address, "directory": directory}:
                return address, Path(directory)
            case {"error": error}:
                raise ServiceError(f"{self._label} could not start: {error}")
            case _:
                raise ServiceError(f"{self._label} was killed during startup. Check the machine's free memory.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.process:
            self.process.terminate()
            try:
                self.process.wait(_STOP_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()


def supervise_service(service: Service) -> None:
    """The supervisor's entry point. Exits on SIGTERM, or when the parent or the service exits."""
    parent_pid, options = int(sys.argv[1]), json.loads(sys.argv[2])
    parent_pipe = os.fdopen(os.dup(1), "w")
    # As a subreaper, this process inherits orphaned descendants, so that it can kill all of them.
    _call_prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, _handle_sigterm)
    threading.Thread(target=_monitor_parent, args=(parent_pid,), daemon=True).start()
    directory = None
    try:
        directory = _create_private_directory()
        with open(directory / "supervisor.log", "w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        with closing(service(directory, **options)) as steps:
            print(json.dumps({"address": next(steps), "directory": str(directory)}), file=parent_pipe, flush=True)
            for _ in steps:
                time.sleep(_POLL_INTERVAL_SECONDS)
    except Exception as error:
        print(json.dumps({"error": str(error).strip().partition("\n")[0] or repr(error)}), file=parent_pipe, flush=True)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        if directory is not None:
            shutil.rmtree(directory, ignore_errors=True)
        # In a normal exit, Ray's client threads would block on the terminated server.
        os._exit(0)


def set_parent_death_signal() -> None:
    """Called in a supervisor's child, so that the child is killed if the supervisor is."""
    _call_prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _handle_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit


def _monitor_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_POLL_INTERVAL_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _create_private_directory() -> Path:
    # A Unix socket path is limited to about 104 bytes, and Ray appends 65.
    root = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="latenthive-", dir=root if len(os.fsencode(root)) <= 16 else "/tmp"))


def _kill_descendants() -> None:
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS / 2
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=_POLL_INTERVAL_SECONDS)


def _call_prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
