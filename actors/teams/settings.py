"""The `team` section of the config."""

import graphlib
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ...protocols.settings import Settings

MAX_NODES = 16

Topology = Literal["paper", "chain", "star", "mesh", "random"]
Edge = tuple[int, int]
_Name = Annotated[str, Field(min_length=1, max_length=200)]
_Node = Annotated[int, Field(ge=1, le=MAX_NODES)]


class TeamSettings(Settings):
    name: _Name = "autogen"
    """`solo`, `autogen`, `macnet`, `camel`, `dylan`, or an import path such as `package.module:team`."""
    also: tuple[_Name, ...] = Field(default=(), max_length=16)
    """Further teams that the same composer trains on."""
    instructions: dict[_Name, Annotated[str, Field(max_length=20_000)]] = Field(default={}, max_length=256)
    """System prompts by role name, in place of the built-in ones; `critic` also covers `critic_1_3`."""
    topology: Topology = "paper"
    """MacNet's graph. In `paper`, every other node feeds the last one."""
    size: int = Field(default=3, ge=2, le=MAX_NODES)
    """MacNet's nodes. Each edge adds a critic."""
    edges: tuple[tuple[_Node, _Node], ...] = Field(default=(), max_length=MAX_NODES**2)
    """MacNet's own graph, as pairs of node numbers from 1, in place of `topology` and `size`."""
    debaters: int = Field(default=4, ge=2, le=MAX_NODES)
    """DyLAN's debaters."""
    rounds: int = Field(default=3, ge=1, le=16)
    """DyLAN's rounds at most."""

    @field_validator("edges")
    @classmethod
    def _reject_cycles(cls, edges: tuple[Edge, ...]) -> tuple[Edge, ...]:
        graph = graphlib.TopologicalSorter()
        for source, target in edges:
            graph.add(target, source)
        try:
            graph.prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(map(str, error.args[1]))
            raise ValueError(f"the edges form the cycle {cycle}; remove one of them") from None
        return edges
