"""Merges a directory whose files are spread over the nodes' local disks, under the same path on each node."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from ...memory_hierarchy.io.durable import write_durably
from ...protocols.errors import ServiceError
from .placement import pin_to_address

_NODES_FILE = "nodes.json"
_REMOTE_TIMEOUT_SECONDS = 120


@contextmanager
def record_nodes(directory: Path) -> Iterator[None]:
    """Records in `directory` the other nodes that may write to it during the block, to detect a missing node later."""
    directory.mkdir(parents=True, exist_ok=True)
    dead_node_ids = {node["NodeID"] for node in ray.nodes() if not node["Alive"]}

    def write_nodes_file() -> None:
        if other_addresses := _get_other_addresses(node for node in ray.nodes() if node["NodeID"] not in dead_node_ids):
            write_durably(directory / _NODES_FILE, json.dumps(sorted(other_addresses)).encode())

    write_nodes_file()
    try:
        yield
    finally:
        with suppress(ServiceError):
            write_nodes_file()


def gather_files(directory: Path) -> None:
    """Copies the other nodes' files into this node's `directory`."""
    live_addresses, nodes_file = _get_live_addresses(), directory / _NODES_FILE
    if missing_addresses := sorted(
        set(json.loads(nodes_file.read_bytes()) if nodes_file.exists() else ()) - live_addresses
    ):
        raise ServiceError(f"The node {missing_addresses[0]} has files of {directory}, but is down.")
    for address in live_addresses:
        for name, size in _run_on_node(address, _list_file_sizes, directory).items():
            # On a shared file system, the file already exists locally.
            if not (directory / name).exists() or (directory / name).stat().st_size < size:
                write_durably(directory / name, _run_on_node(address, Path.read_bytes, directory / name))


def remove_on_all_nodes(directory: Path) -> None:
    for address in _get_live_addresses():
        with suppress(ServiceError):
            _run_on_node(address, shutil.rmtree, directory, True)
    shutil.rmtree(directory, ignore_errors=True)


def _get_live_addresses() -> set[str]:
    return _get_other_addresses(node for node in ray.nodes() if node["Alive"]) if ray.is_initialized() else set()


def _get_other_addresses(nodes: Iterable[Any]) -> set[str]:
    return {node["NodeManagerAddress"] for node in nodes} - {ray.util.get_node_ip_address()}


def _list_file_sizes(directory: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in directory.glob("*")}


def _run_on_node(address: str, function: Callable[..., Any], *args: Any) -> Any:
    task: Any = ray.remote(num_cpus=0, **pin_to_address(address))(function)
    try:
        return ray.get(task.remote(*args), timeout=_REMOTE_TIMEOUT_SECONDS)
    except RayError as error:
        raise ServiceError(f"Accessing {args[0]} on the node {address} failed ({type(error).__name__}).") from None
