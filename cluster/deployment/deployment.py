"""Places, starts and stops a run's actors."""

import asyncio
import contextlib
import functools
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from ...actors.agent_actor import AgentActor
from ...actors.agent_host import MemoryDependencies
from ...actors.checkpoints import Checkpoints
from ...actors.composer_actor import ComposerActor
from ...actors.composer_pool import ComposerPool
from ...actors.embedder_actor import EmbedderActor
from ...actors.engine_actor import EngineActor, SimulatedEngine
from ...actors.episode_runner import AGENT_TIMEOUT_FACTOR
from ...actors.runtime.concurrency import gather_or_cancel
from ...actors.runtime.rpc import spawn_actor, stop_actor, wait_until_ready
from ...actors.shard_actor import shard_actor
from ...actors.simulated import EMBEDDER, SimulatedComposer
from ...memory_hierarchy.bank.admin import recover_bank
from ...memory_hierarchy.bank.client import Bank
from ...memory_hierarchy.bank.manifest import (
    MANIFEST_FILE,
    PROBE_TEXT,
    Manifest,
    create_shard,
    get_shard_directory,
    open_manifest,
    read_embedding_version,
    read_manifest,
)
from ...memory_hierarchy.memory import Memory
from ...protocols.changes import Vectors
from ...protocols.errors import HiveError
from ..config import Config
from ..services.placement import (
    ModelPlacements,
    Node,
    get_live_nodes,
    list_nodes,
    pin_to_node,
    place_added_engine,
    place_agent_actor,
    place_models,
    place_shards,
)
from ..services.remote_files import record_nodes
from ..services.start import Services
from ..storage.run_directory import RunDirectory
from .actor_pool import ActorPool

_BANK_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Deployment:
    config: Config
    name: str
    nodes: list[Node]
    placements: ModelPlacements
    checkpoints: Checkpoints
    composers: ComposerPool
    bank: Bank
    memory: Memory
    """The driver's client of the memory hierarchy."""
    engines: ActorPool[EngineActor]
    agents: ActorPool[AgentActor]

    def get_actor_name(self, kind: str, actor_id: int) -> str:
        return _format_actor_name(self.name, kind, actor_id)


@contextlib.asynccontextmanager
async def deploy_actors(
    config: Config,
    run_directory: RunDirectory,
    services: Services,
    *,
    bank_directory: Path,
    history_directory: Path | None,
) -> AsyncIterator[Deployment]:
    """Starts all actors except the learners and the agent actors, which Learners and Population start."""
    name, cluster = uuid.uuid4().hex[:8], config.cluster
    nodes = await asyncio.to_thread(get_live_nodes)
    use_gpu = None if config.model.device == "auto" else config.model.device != "cpu"
    placements = place_models(
        nodes, cluster.engines, cluster.learners, cluster.composers, cluster.embedders, gpu=use_gpu
    )
    engine_placements = dict(enumerate(placements.engines))
    await asyncio.to_thread(recover_bank, bank_directory)
    run_directory.check_bank_is_not_lost()

    async with contextlib.AsyncExitStack() as stack:

        def start_actor[T](service: Callable[..., T], *args: Any, **options: Any) -> T:
            actor = spawn_actor(service, *args, timeout=cluster.deadline, **options)
            stack.callback(stop_actor, actor)
            return actor

        def start_engine(engine_id: int) -> EngineActor:
            if engine_id >= len(placements.engines):
                live_engine_ids = {member.id for member in engines.list_live_members()}
                occupied_placements = [
                    placement for other_id, placement in engine_placements.items() if other_id in live_engine_ids
                ]
                engine_placements[engine_id] = place_added_engine(
                    list_nodes(),
                    [*occupied_placements, *placements.learners, *placements.composers, *placements.embedders],
                )
            options = engine_placements[engine_id].options | {"name": _format_actor_name(name, "engine", engine_id)}
            return spawn_actor(*engine_model, label="An engine", timeout=cluster.deadline, **options)

        checkpoints = start_actor(
            Checkpoints, run_directory.checkpoints, label="The checkpoint store", **pin_to_node(nodes[0])
        )
        engine_model, composer_model, embedder_model = _get_model_constructors(
            config, checkpoints, read_embedding_version(bank_directory)
        )
        composers = ComposerPool(
            tuple(
                start_actor(*composer_model, label="A composer", **placement.options)
                for placement in placements.composers
            ),
            tuple(
                start_actor(*embedder_model, label="An embedder", **placement.options)
                for placement in placements.embedders
            ),
        )
        engines = ActorPool(start_engine)
        stack.callback(engines.close)
        # Nothing is written until the models have loaded, so an invalid model name leaves no partial run directory.
        await gather_or_cancel(
            [*map(wait_until_ready, (*composers.composers, *composers.embedders)), engines.resize(cluster.engines)]
        )
        (probe,) = await composers.embed_texts([PROBE_TEXT])
        for warning in set(await gather_or_cancel(member.actor.get_warning() for member in engines.members)) - {""}:
            logging.getLogger(__name__).warning(warning)
        if not run_directory.exists:
            run_directory.save_config(config)
        if history_directory:
            stack.enter_context(record_nodes(history_directory))

        manifest, shard_nodes = await asyncio.to_thread(_open_bank_manifest, config, bank_directory, probe, nodes)
        bank = Bank(
            [
                start_actor(
                    shard_actor,
                    bank_directory,
                    index,
                    manifest,
                    config.bank,
                    label=f"Shard {index}",
                    **pin_to_node(node),
                )
                for index, node in enumerate(shard_nodes)
            ]
        )
        await gather_or_cancel(map(wait_until_ready, bank.shards))
        stack.push_async_callback(_close_bank, bank)

        cache_settings = config.consistency, config.cache, config.faults
        dependencies = MemoryDependencies(
            bank, composers, checkpoints, services.redis_url, *cache_settings, history_directory, cluster.deadline
        )
        memory = dependencies.create_memory()
        stack.push_async_callback(memory.close)
        if memory.recorder:
            stack.callback(memory.recorder.close)
            await bank.begin_history(memory.recorder)

        def start_agent_actor(actor_id: int) -> AgentActor:
            actor_name, timeout = _format_actor_name(name, "agent", actor_id), AGENT_TIMEOUT_FACTOR * cluster.deadline
            options = {"label": "An agent", "name": actor_name, **place_agent_actor(nodes, actor_id).options}
            return spawn_actor(AgentActor, dependencies.reseed_faults(actor_id), actor_name, timeout=timeout, **options)

        agents = ActorPool(start_agent_actor)
        stack.callback(agents.close)
        yield Deployment(config, name, nodes, placements, checkpoints, composers, bank, memory, engines, agents)


def _get_model_constructors(config: Config, checkpoints: Checkpoints, embedding_version: int) -> tuple[Any, Any, Any]:
    """The class and the arguments of an engine, a composer and an embedder."""
    if config.simulation.enabled:
        simulated_composer = SimulatedComposer, config.simulation
        return (SimulatedEngine, config.simulation), simulated_composer, simulated_composer
    embedder = config.memory.embedder, config.model.device, embedding_version
    # The samplers of the queued steps, the version under validation, and one more for other callers.
    resident_version_count = config.lmpo.max_lag + 3
    composer = config.model, config.composer, config.seed, checkpoints, resident_version_count
    colocated_embedder = None if config.cluster.embedders else embedder
    return (
        (EngineActor, config.model, config.engine),
        (ComposerActor, *composer, colocated_embedder),
        (EmbedderActor, *embedder),
    )


def _format_actor_name(deployment_name: str, kind: str, actor_id: int) -> str:
    return f"{kind}-{deployment_name}-{actor_id}"


def _open_bank_manifest(
    config: Config, bank_directory: Path, probe: Vectors, nodes: list[Node]
) -> tuple[Manifest, list[Node]]:
    """Returns the manifest and the node of each shard. A new bank's shards are distributed over `nodes`."""
    is_new = not (bank_directory / MANIFEST_FILE).exists()
    shard_directories = [
        get_shard_directory(bank_directory, index)
        for index in range(config.bank.shards if is_new else read_manifest(bank_directory).shards)
    ]
    # On a single node, the shard itself reports a missing directory, with a more specific error.
    shard_nodes = (
        place_shards(nodes, shard_directories, new=is_new) if len(nodes) > 1 else nodes * len(shard_directories)
    )
    create = functools.partial(_create_shard_on_node, shard_nodes, nodes[0])
    embedder = EMBEDDER if config.simulation.enabled else config.memory.embedder
    return open_manifest(bank_directory, embedder, len(probe), config.bank, create, probe), shard_nodes


def _create_shard_on_node(
    shard_nodes: list[Node], driver_node: Node, bank_directory: Path, index: int, manifest: Manifest
) -> None:
    if shard_nodes[index] == driver_node:
        create_shard(bank_directory, index, manifest)
    else:
        task: Any = ray.remote(num_cpus=0, max_calls=1, **pin_to_node(shard_nodes[index]))(create_shard)
        ray.get(task.remote(bank_directory, index, manifest), timeout=_BANK_TIMEOUT_SECONDS)


async def _close_bank(bank: Bank) -> None:
    # Closing only saves the indexes, which a shard can rebuild from its log.
    with contextlib.suppress(HiveError, TimeoutError):
        await asyncio.wait_for(bank.close(), _BANK_TIMEOUT_SECONDS)
