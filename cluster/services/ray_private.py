"""The services' only access to Ray's private interfaces. Check this file on every Ray upgrade.

Importing it imports Ray, which reads its environment variables at that point.
"""

import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services, state, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader  # pyright: ignore[reportAttributeAccessIssue]
from ray.job_config import JobConfig


def has_local_node() -> bool:
    return bool(services.find_node_ids())


def get_available_resources() -> Mapping[str, Mapping[str, float]]:
    """The unreserved resources of each node, by node id."""
    return state.available_resources_per_node()


def reset_token_cache() -> None:
    AuthenticationTokenLoader.instance().reset_cache()


def build_job_config(import_paths: list[str]) -> JobConfig:
    """Workers add `import_paths` to their `sys.path`."""
    return JobConfig(_py_driver_sys_path=import_paths)


def redirect_notices(on_notice: Callable[[str], None]) -> AbstractContextManager[object]:
    """Ray prints worker and node failures on standard output, regardless of `log_to_driver`."""
    return mock.patch.object(worker, "print_to_stdstream", lambda notice, **_: on_notice(" ".join(notice["lines"])))


def disable_failure_signal_handler() -> AbstractContextManager[object]:
    """Equivalent to RAY_DISABLE_FAILURE_SIGNAL_HANDLER=1, which Ray reads only on import."""
    return mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def restrict_to_loopback() -> AbstractContextManager[object]:
    """Equivalent to RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, which Ray reads only on import."""
    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


class _NodeWithoutApiServer(Node):
    def start_api_server(self, **_: Any) -> None:
        pass

    def start_ray_processes(self: Any) -> None:
        super().start_ray_processes()
        # Ray's own wait for node registration polls only once a second.
        node_ids = [ray.NodeID.from_hex(self.node_id)]
        while self.remaining_processes_alive() and not self.get_gcs_client().check_alive(node_ids)[0]:
            time.sleep(0.01)


class RayNode:
    """Starts a node without the API server, the autoscaler or the log monitor.

    Only the supervisor process of `ray_node.launch_node` may construct it: its environment holds the other safeguards.
    """

    def __init__(
        self,
        *,
        ip: str,
        port: int,
        head_address: str | None,
        cpus: int | None,
        gpus: int | None,
        metrics_port: int | None,
        object_store_bytes: int,
        directory: Path,
        home_directory: Path,
        system_config: dict[str, Any],
    ) -> None:
        """`port` and `system_config` apply only to a head node, which has no `head_address`."""
        parameters = RayParams(
            node_ip_address=ip,
            gcs_address=head_address,
            gcs_server_port=None if head_address else port,
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": 0},  # If unset, Ray detects TPUs by querying a metadata address.
            object_store_memory=object_store_bytes,
            temp_dir=str(directory),
            include_dashboard=False,
            include_log_monitor=False,  # pyright: ignore[reportArgumentType]
            no_monitor=True,
            metrics_export_port=metrics_port,
            dashboard_agent_listen_port=0,
            env_vars={"HOME": str(home_directory)},
            _system_config={} if head_address else system_config,
        )
        self._node: Any = _NodeWithoutApiServer(
            parameters, head=head_address is None, shutdown_at_exit=False, spawn_reaper=True
        )

    @property
    def gcs_address(self) -> str:
        return self._node.gcs_address

    def is_alive(self) -> bool:
        return self._node.remaining_processes_alive()

    def copy_logs(self, output_directory: Path) -> None:
        shutil.copytree(self._node.get_logs_dir_path(), output_directory / self._node.session_name, dirs_exist_ok=True)
