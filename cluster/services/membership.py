"""Runs this machine as a node of a multi-node cluster, and rejoins after a disconnection."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ...protocols.errors import InputError, ServiceError
from .ray_node import NodeSpec, check_reachable, launch_node
from .settings import split_address
from .start import exit_on_sigterm

_REJOIN_TIMEOUT_SECONDS = 3600
_REJOIN_INTERVAL_SECONDS = 2


def run_node(spec: NodeSpec, notify: Callable[[str], None]) -> NoReturn:
    """Runs a node until interrupted. Ray removes a node after a long partition, so a worker node then rejoins."""
    _validate_node_spec(spec)
    rejoin_deadline = time.monotonic()
    with exit_on_sigterm():
        while True:
            try:
                if spec.head:
                    check_reachable(spec.head)
                with launch_node(spec) as supervisor:
                    address, _ = supervisor.wait_until_started()
                    notify(f'Node {spec.ip} is up. Use cluster.ray_address = "{address}". Ctrl-C stops it.')
                    supervisor.process.wait()
            except ServiceError:
                if time.monotonic() >= rejoin_deadline:
                    raise
                time.sleep(_REJOIN_INTERVAL_SECONDS)
                continue
            if spec.head is None:
                raise ServiceError("The head node has died. Start it again, then resume the runs that used it.")
            notify(f"Node {spec.ip} has lost the cluster, and is joining it again.")
            rejoin_deadline = time.monotonic() + _REJOIN_TIMEOUT_SECONDS


def _validate_node_spec(spec: NodeSpec) -> None:
    try:
        ip = ipaddress.ip_address(spec.ip)
        if ip.is_unspecified:
            raise ValueError("it is a wildcard address")
        family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
        socket.create_server((spec.ip, 0 if spec.head else spec.port), family=family).close()
    except (ValueError, OSError) as error:
        raise InputError(
            f"Cannot listen on {spec.ip}: {error}. Give an IP address of this machine and a free --port."
        ) from None
    try:
        if spec.head:
            split_address(spec.head)
    except ValueError as error:
        raise InputError(f"--join {spec.head}: {error}.") from None
    token_file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if not os.environ.get("RAY_AUTH_TOKEN") and not token_file.is_file():
        raise InputError(
            "A cluster needs a secret token. Generate one with `openssl rand -hex 32`, and set RAY_AUTH_TOKEN to it on "
            "every node and for every run."
        )
