"""Connects this process to Ray, and restores its environment variables and signal handlers afterwards."""

import logging
import os
import signal
import site
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray.exceptions import AuthenticationError

from ...protocols.errors import ServiceError
from . import ray_private
from .ray_node import TOKEN_FILE, check_reachable
from .settings import split_address


@contextmanager
def connect_private_ray(address: str, directory: Path) -> Iterator[None]:
    with _open_connection(address, {"RAY_AUTH_TOKEN": (directory / TOKEN_FILE).read_text()}, loopback=True):
        yield


@contextmanager
def connect_ray_cluster(address: str) -> Iterator[None]:
    host, _ = split_address(address)
    check_reachable(address)
    if not ray_private.has_local_node():
        raise ServiceError(f"This machine runs no Ray node. Start one with `latenthive node IP --join {address}`.")
    with _open_connection(address, {}, loopback=host in ("127.0.0.1", "localhost")):
        yield


@contextmanager
def _open_connection(address: str, environment: Mapping[str, str], loopback: bool) -> Iterator[None]:
    with ExitStack() as connection:
        connection.enter_context(ray_private.redirect_notices(_log_notice))
        connection.callback(ray_private.reset_token_cache)
        connection.callback(ray.shutdown)
        with ExitStack() as temporary_changes:
            for name, value in {"RAY_USAGE_STATS_ENABLED": "0", **environment}.items():
                temporary_changes.callback(_set_environment_variable, name, os.environ.get(name))
                _set_environment_variable(name, value)
            # Ray sets it.
            temporary_changes.callback(
                _set_environment_variable, "PYTHONBREAKPOINT", os.environ.get("PYTHONBREAKPOINT")
            )
            temporary_changes.enter_context(ray_private.disable_failure_signal_handler())
            if loopback:
                temporary_changes.enter_context(ray_private.restrict_to_loopback())
            if threading.current_thread() is threading.main_thread():
                temporary_changes.callback(
                    signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
                )
            _init_ray(address)
        yield


def _set_environment_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _log_notice(notice: str) -> None:
    logging.getLogger(__name__).info("Ray: %s", notice)


def _init_ray(address: str) -> None:
    ray_private.reset_token_cache()
    try:
        ray.init(
            address,
            job_config=ray_private.build_job_config(_get_user_import_paths()),
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except AuthenticationError:
        raise ServiceError(
            f"Ray at {address} rejected the token. Set RAY_AUTH_TOKEN to the head node's token."
        ) from None
    except (ConnectionError, RuntimeError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ServiceError(
            f"Ray at {address} could not be joined: {cause} This machine must run a node of that cluster "
            "(`latenthive node --join`), with the same versions of Python and Ray."
        ) from None


def _get_user_import_paths() -> list[str]:
    """Returns the driver's `sys.path` entries outside the Python installation, which each node has locally."""
    installation_paths = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    return [
        path
        for path in map(os.path.abspath, sys.path)
        if os.path.exists(path) and not path.startswith(installation_paths)
    ]
