"""Starts a Ray node that contacts only hosts of its own cluster. All latenthive nodes start here.

`ray.init` and `ray start` both run Ray's API server, which queries cloud metadata addresses even with usage
statistics off. So the node is a `ray_private.RayNode`, which has no such server. This module runs as a supervisor
process, where the environment can be set before Ray is imported.
"""

import dataclasses
import importlib.util
import os
import secrets
import socket
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...protocols.errors import InputError, ServiceError
from .settings import split_address
from .supervisor import ProcessSupervisor, supervise_service

if TYPE_CHECKING:
    from .ray_private import RayNode

LOOPBACK = "127.0.0.1"
TOKEN_FILE = "token"
LOGS_VARIABLE = "LATENTHIVE_RAY_LOGS"
_CONNECT_TIMEOUT_SECONDS = 5

# Only the dashboard uses task events, and they add overhead to every call.
_NO_DASHBOARD_CONFIG = {"task_events_report_interval_ms": 0, "enable_timeline": False, "event_stats": False}
# A batch of latents is cheaper to send inline than through the object store.
_INLINE_OBJECT_CONFIG = {"max_direct_call_object_size": 8 << 20}
# A single node under load must not be marked dead. Its workers start on demand instead of one per core, and run at
# normal priority.
_SINGLE_NODE_CONFIG = {
    "health_check_failure_threshold": 1000,
    "worker_niceness": 0,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


@dataclass(frozen=True)
class NodeSpec:
    """The default is the private node of a local run."""

    ip: str = LOOPBACK
    port: int = 0
    head: str | None = None
    """The address to join. Unset, this node is the head."""
    private: bool = True
    """A private node generates a token if none is set, and no other node joins it."""
    metrics_port: int | None = None
    cpus: int | None = None
    gpus: int | None = None


def launch_node(spec: NodeSpec) -> ProcessSupervisor:
    if spec.metrics_port and not all(map(importlib.util.find_spec, ("prometheus_client", "opencensus", "aiohttp"))):
        raise InputError(
            "Exporting metrics requires Ray's extras. Run `pip install 'ray[default]'`, or unset the port."
        )
    if spec.metrics_port and spec.private and not {"RAY_AUTH_TOKEN", "RAY_AUTH_SKIP_METRICS"} & os.environ.keys():
        raise InputError(
            "Reading metrics requires Ray's token. Set RAY_AUTH_TOKEN to a secret that Prometheus will send."
        )
    # The first variable stops Ray from inferring its IP address, `spec.ip`, from the route to a public DNS server.
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    return ProcessSupervisor("Ray", __name__, dataclasses.asdict(spec), environment)


def check_reachable(address: str) -> None:
    """Fails fast: Ray itself would retry for many minutes."""
    try:
        socket.create_connection(split_address(address), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise ServiceError(
            f"Ray at {address} cannot be reached: {error.strerror or error}. "
            "Start its head with `latenthive node`, or correct the address."
        ) from None


def _run_node_service(directory: Path, **options: Any) -> Generator[str]:
    spec = NodeSpec(**options)
    home_directory = Path.home()
    if spec.private:
        (directory / TOKEN_FILE).write_text(os.environ.pop("RAY_AUTH_TOKEN", None) or secrets.token_hex(32))
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(directory / TOKEN_FILE)
    elif "RAY_AUTH_TOKEN" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(home_directory / ".ray" / "auth_token"))
    # A second safeguard: the API server skips metadata queries if this file is in HOME. Workers get the real HOME.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(directory)

    node = _start_node(spec, directory, home_directory)
    try:
        while node.is_alive():
            yield node.gcs_address
    finally:
        if log_directory := os.environ.get(LOGS_VARIABLE):
            node.copy_logs(Path(log_directory))


def _start_node(spec: NodeSpec, directory: Path, home_directory: Path) -> RayNode:
    from .ray_private import RayNode  # Imports Ray, so it must follow the changes to the environment.

    system_config: dict[str, Any] = (
        _NO_DASHBOARD_CONFIG | _INLINE_OBJECT_CONFIG | (_SINGLE_NODE_CONFIG if spec.private else {})
    )
    if spec.private and not spec.metrics_port:
        system_config["enable_metrics_collection"] = False
    return RayNode(
        ip=spec.ip,
        port=spec.port,
        head_address=spec.head,
        cpus=spec.cpus,
        gpus=spec.gpus,
        metrics_port=spec.metrics_port,
        object_store_bytes=(256 if spec.private else 1024) << 20,
        directory=directory,
        home_directory=home_directory,
        system_config=system_config,
    )


if __name__ == "__main__":
    supervise_service(_run_node_service)
