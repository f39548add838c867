"""MacNet: an actor on each node of an acyclic graph, and a critic on each edge."""

import itertools
import random
from collections.abc import Callable
from dataclasses import replace

from ...protocols.trajectories import Role
from .base import Team
from .graph import graph_team
from .roles import ACTOR, CRITIC, SUMMARISER, make_peer_role
from .settings import Edge, TeamSettings, Topology


def _make_mesh_edges(size: int) -> list[Edge]:
    return list(itertools.combinations(range(1, size + 1), 2))


def _make_random_edges(size: int, seed: int) -> list[Edge]:
    """A random tree keeps the graph connected; each other forward edge joins it with probability one half."""
    rng = random.Random(seed)
    tree = [(rng.randrange(1, node), node) for node in range(2, size + 1)]
    return tree + [edge for edge in _make_mesh_edges(size) if rng.random() < 0.5]


TOPOLOGIES: dict[Topology, Callable[[int, int], list[Edge]]] = {
    "paper": lambda size, seed: [(node, size) for node in range(1, size)],
    "chain": lambda size, seed: [(node, node + 1) for node in range(1, size)],
    "star": lambda size, seed: [(1, node) for node in range(2, size + 1)],
    "mesh": lambda size, seed: _make_mesh_edges(size),
    "random": _make_random_edges,
}


def make_macnet_team(settings: TeamSettings, seed: int) -> Team:
    edges = sorted(set(settings.edges or TOPOLOGIES[settings.topology](settings.size, seed)))
    sources, targets = {source for source, _ in edges}, {target for _, target in edges}
    sinks = sorted(targets - sources)

    def get_node_role(node: int) -> Role:
        if sinks == [node]:
            return SUMMARISER
        return replace(ACTOR, name=f"actor_{node}") if node in targets else make_peer_role("actor", node)

    reads: dict[Role, list[Role]] = {get_node_role(node): [] for node in sorted(sources | targets)}
    for source, target in edges:
        critic = replace(CRITIC, name=f"critic_{source}_{target}")
        reads[critic] = [get_node_role(source)]
        reads[get_node_role(target)] += [get_node_role(source), critic]
    # The summariser runs last. It is the graph's only sink, or else an extra agent that reads every sink.
    reads[SUMMARISER] = reads.pop(SUMMARISER, None) or [get_node_role(node) for node in sinks]
    return graph_team(reads)
