"""Reaches a bank's shards on the other nodes of a Ray cluster, whether or not a driver is using them."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...actors.runtime.concurrency import gather_or_cancel
from ...actors.runtime.rpc import spawn_actor, stop_actor, wait_until_ready
from ...actors.shard_actor import shard_actor
from ...memory_hierarchy.bank.admin.node_disk import NodeDisk
from ...memory_hierarchy.bank.admin.nodes import OtherNodes
from ...memory_hierarchy.bank.client import Bank
from ...memory_hierarchy.bank.manifest import Manifest
from ...protocols.errors import HiveError, ServiceError
from ..config import Config
from ..services.placement import pin_to_address
from ..services.ray_driver import connect_ray_cluster
from ..services.start import exit_on_sigterm


class _DiskClient:
    """Calls the methods of a `NodeDisk` actor. It is never restarted, since it would have lost its locks."""

    def __init__(self, node_id: str, address: str, timeout: float) -> None:
        options: dict[str, Any] = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}
        actor_class: Any = ray.remote(num_cpus=0, **options)(NodeDisk)
        self.actor = actor_class.remote()
        self._address, self._timeout = address, timeout
        self._failure_name: str | None = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def _call(self, method: str, *args: Any) -> Any:
        if self._failure_name is None:  # After a failure, cleanup must not wait for another timeout.
            try:
                return ray.get(getattr(self.actor, method).remote(*args), timeout=self._timeout)
            except RayTaskError as error:
                if isinstance(error.cause, HiveError):
                    raise error.cause from None
                raise ServiceError(f"{method} failed on the node {self._address}: {error.cause!r}") from None
            except RayError as error:
                self._failure_name = type(error).__name__
        raise ServiceError(
            f"The node {self._address} does not answer ({self._failure_name}). "
            "Check that it is up and has this version of latenthive, and run the command again."
        )


@contextlib.contextmanager
def connect_other_nodes(ray_address: str, timeout: float) -> Iterator[OtherNodes]:
    """Starts a `NodeDisk` on each other node. Ray stops them, and so releases their locks, if this process dies."""
    with exit_on_sigterm(), contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(connect_ray_cluster(ray_address))
        nodes = [node for node in ray.nodes() if node["NodeManagerAddress"] != ray.util.get_node_ip_address()]
        clients = {}
        for node in nodes:
            if node["Alive"]:
                address = node["NodeManagerAddress"]
                clients[address] = _DiskClient(node["NodeID"], address, timeout)
                stack.callback(ray.kill, clients[address].actor)
        disks = {}
        for address, client in clients.items():
            with contextlib.suppress(ServiceError):  # Ray lists a node as alive for a while after it dies.
                client.has_file(Path())
                disks[address] = cast(NodeDisk, client)
        yield OtherNodes(disks, sorted({node["NodeManagerAddress"] for node in nodes} - disks.keys()))


@contextlib.asynccontextmanager
async def open_cluster_bank(
    directory: Path, manifest: Manifest, remote_addresses: Mapping[int, str], config: Config
) -> AsyncIterator[Bank]:
    """Runs each shard of a stopped bank in an actor on its node."""
    async with contextlib.AsyncExitStack() as stack:
        shards = []
        for index in range(manifest.shards):
            options = pin_to_address(remote_addresses.get(index) or ray.util.get_node_ip_address())
            options |= {"label": f"Shard {index}", "timeout": config.cluster.deadline}
            shards.append(spawn_actor(shard_actor, directory, index, manifest, config.bank, **options))
            stack.callback(stop_actor, shards[-1])
        await gather_or_cancel(map(wait_until_ready, shards))
        bank = Bank(shards)
        # Closing rewrites the index snapshots that contain a forgotten entry's vector.
        stack.push_async_callback(bank.close)
        yield bank
