"""Decides which node each actor runs on. The results are Ray options for `spawn_actor`."""

import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...protocols.errors import InputError, ServiceError
from .ray_private import get_available_resources

ActorOptions = dict[str, Any]
DirectoryListing = tuple[tuple[str, int], ...]

_RESOURCE_SCALE = 10_000  # Ray counts resources in ten-thousandths.
_GPU_RELEASE_TIMEOUT_SECONDS = 3
_LISTING_TIMEOUT_SECONDS = 60
_MIN_GPU_FRACTION = 0.01


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    cpus: int
    gpus: int = 0
    free_gpus: int = 0


@dataclass(frozen=True)
class ActorPlacement:
    """The node and GPU fraction of one model replica."""

    node: Node
    gpu_fraction: float
    """The fraction of one GPU; 0 on the CPU."""

    @property
    def options(self) -> ActorOptions:
        # Soft, so that the actor restarts elsewhere when its node is lost.
        return {
            "num_gpus": self.gpu_fraction,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node.id, soft=True),
        }


@dataclass(frozen=True)
class ModelPlacements:
    engines: tuple[ActorPlacement, ...]
    learners: tuple[ActorPlacement, ...]
    composers: tuple[ActorPlacement, ...]
    embedders: tuple[ActorPlacement, ...]


def get_live_nodes() -> list[Node]:
    """Returns the live nodes, the local node first."""
    deadline = time.monotonic() + _GPU_RELEASE_TIMEOUT_SECONDS
    while True:
        nodes = list_nodes()
        # Ray reports the GPUs of recently stopped actors as free only after a delay.
        if all(node.free_gpus == node.gpus for node in nodes) or time.monotonic() > deadline:
            local_node_id = ray.get_runtime_context().get_node_id()
            return sorted(nodes, key=lambda node: (node.id != local_node_id, node.ip))
        time.sleep(0.1)


def list_nodes() -> list[Node]:
    available_resources = get_available_resources()
    return [
        Node(
            id=node["NodeID"],
            ip=node["NodeManagerAddress"],
            cpus=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
            free_gpus=int(available_resources.get(node["NodeID"], node["Resources"]).get("GPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def place_models(
    nodes: Sequence[Node],
    engine_count: int,
    learner_count: int,
    composer_count: int = 1,
    embedder_count: int = 0,
    *,
    gpu: bool | None = None,
) -> ModelPlacements:
    """Spreads the models over the free GPUs, or over the nodes if there are no GPUs. `gpu` overrides the choice."""
    if gpu is None:
        gpu = any(node.gpus for node in nodes)
    counts = engine_count, learner_count, composer_count, embedder_count
    placements = iter(_place_on_gpus(nodes, sum(counts)) if gpu else _place_on_cpus(nodes, sum(counts)))
    return ModelPlacements(*(tuple(itertools.islice(placements, count)) for count in counts))


def place_agent_actor(nodes: Sequence[Node], actor_id: int) -> ActorPlacement:
    """Round-robin over the nodes that offer a CPU."""
    placements = _place_on_cpus(nodes, sum(bool(node.cpus) for node in nodes))
    return placements[actor_id % len(placements)]


def place_added_engine(nodes: Sequence[Node], occupied: Sequence[ActorPlacement]) -> ActorPlacement:
    """Picks a free GPU if the `occupied` placements use GPUs, and otherwise the node with the fewest models."""
    model_counts = Counter(placement.node.id for placement in occupied)
    if not any(placement.gpu_fraction for placement in occupied):
        return min(_place_on_cpus(nodes, len(nodes)), key=lambda placement: model_counts[placement.node.id])
    # Computed from `occupied`, since Ray reports a learner's GPU as free until training starts.
    reserved_gpus = {
        node: sum(placement.gpu_fraction for placement in occupied if placement.node.id == node.id) for node in nodes
    }
    node = max(nodes, key=lambda node: node.gpus - reserved_gpus[node])
    if (gpu_fraction := min(1.0, node.gpus - reserved_gpus[node])) < _MIN_GPU_FRACTION:
        raise ServiceError(
            "Every GPU of the Ray cluster is reserved. Add a node, or open the hive with more cluster.engines."
        )
    return ActorPlacement(node, math.floor(gpu_fraction * _RESOURCE_SCALE) / _RESOURCE_SCALE)


def _place_on_cpus(nodes: Sequence[Node], model_count: int) -> list[ActorPlacement]:
    cpu_nodes = [node for node in nodes if node.cpus]
    if not cpu_nodes:
        raise ServiceError("No node of the Ray cluster offers a CPU. Add one with `latenthive node --join`.")
    return [ActorPlacement(cpu_nodes[index % len(cpu_nodes)], 0) for index in range(model_count)]


def _place_on_gpus(nodes: Sequence[Node], model_count: int) -> list[ActorPlacement]:
    devices = [node for node in nodes for _ in range(node.free_gpus)]
    if not any(node.gpus for node in nodes):
        raise InputError("A GPU was requested, but no node of the Ray cluster has one. Add one, or run on the CPU.")
    if not devices:
        raise ServiceError(
            "Other jobs hold every GPU of the Ray cluster. Wait for them, add a node, or run on the CPU."
        )
    # Ray packs fractions onto as few devices as possible. The first models get whole devices, so that none is idle.
    dedicated_count = min(model_count, max(0, 2 * len(devices) - model_count))
    shared_devices = devices[dedicated_count:]
    shared_model_nodes = [shared_devices[index % len(shared_devices)] for index in range(model_count - dedicated_count)]
    model_counts, device_counts = Counter(shared_model_nodes), Counter(shared_devices)
    # Equal fractions on a node fit in any actor start order.
    gpu_fractions = {
        node: _RESOURCE_SCALE // math.ceil(model_counts[node] / device_counts[node]) / _RESOURCE_SCALE
        for node in model_counts
    }
    return [ActorPlacement(node, 1) for node in devices[:dedicated_count]] + [
        ActorPlacement(node, gpu_fractions[node]) for node in shared_model_nodes
    ]


def pin_to_node(node: Node) -> ActorOptions:
    """Pins an actor to a node by IP address, since a machine that rejoins has a new node id."""
    return pin_to_address(node.ip)


def pin_to_address(address: str) -> ActorOptions:
    return {"resources": {f"node:{address}": 1 / _RESOURCE_SCALE}}


def place_shards(nodes: Sequence[Node], directories: Sequence[Path], *, new: bool) -> list[Node]:
    """Returns for each shard the node that has its directory. The shards of a `new` bank are assigned round-robin."""
    listings = _list_on_all_nodes(nodes, [os.path.abspath(directory) for directory in directories])
    shard_nodes = []
    for index, directory in enumerate(directories):
        nodes_with_shard = [node for node in nodes if listings[node][index]]
        if len({listings[node][index] for node in nodes_with_shard}) > 1:
            addresses = " and ".join(node.ip for node in nodes_with_shard)
            raise InputError(
                f"The nodes {addresses} hold different copies of {directory}. Move the stale copy elsewhere."
            )
        if not nodes_with_shard and not new:
            raise ServiceError(
                f"No node of the Ray cluster holds {directory}. Start the node that does, or restore it."
            )
        # Several nodes with identical listings share a file system.
        candidate_nodes = nodes_with_shard or nodes
        shard_nodes.append(candidate_nodes[index % len(candidate_nodes)])
    return shard_nodes


def _list_on_all_nodes(nodes: Sequence[Node], directories: list[str]) -> dict[Node, list[DirectoryListing]]:
    local_node_id = ray.get_runtime_context().get_node_id()
    remote_nodes = [node for node in nodes if node.id != local_node_id]
    task = ray.remote(num_cpus=0, max_calls=1)(_list_directories)
    listing_refs = [task.options(**pin_to_node(node)).remote(directories) for node in remote_nodes]
    listings = {node: _list_directories(directories) for node in nodes if node.id == local_node_id}
    for node, listing_ref in zip(remote_nodes, listing_refs, strict=True):
        try:
            listings[node] = ray.get(listing_ref, timeout=_LISTING_TIMEOUT_SECONDS)
        except RayError as error:
            raise ServiceError(
                f"Listing the shards on the node {node.ip} failed ({type(error).__name__}). "
                "Check that it is up and has this version of latenthive."
            ) from None
    return listings


def _list_directories(directories: list[str]) -> list[DirectoryListing]:
    return [
        tuple(sorted((file.name, file.stat().st_size) for file in Path(directory).glob("*")))
        for directory in directories
    ]
