"""The trainer behind async calls. Each step names its starting checkpoint, so steps are idempotent."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

import psutil
import ray

from ..memory_hierarchy.composer.settings import ComposerSettings
from ..memory_hierarchy.model_settings import ModelSettings
from ..protocols.rollouts import Example, Group
from .checkpoints import (
    Checkpoints,
    annotate_checkpoint_error,
    format_composer_filename,
    format_learner_filename,
    is_composer_file,
)
from .group_outbox import GroupReference
from .lmpo.metrics import StepMetrics
from .lmpo.settings import LmpoSettings, WarmStartSettings
from .runtime.concurrency import gather_or_cancel
from .runtime.cpu_allocation import ModelThread
from .runtime.malloc_tuning import trim_heap
from .runtime.rpc import LostError, connect_actor


@dataclass(frozen=True, slots=True)
class TrainStepResult:
    digest: str
    checkpoint: str
    metrics: tuple[StepMetrics, ...]
    """One per optimizer step."""


class LearnerActor:
    def __init__(
        self,
        model: ModelSettings,
        composer: ComposerSettings,
        warm_start: WarmStartSettings,
        lmpo: LmpoSettings,
        seed: int,
        checkpoints: Checkpoints,
        rank: int,
        agent_timeout: float,
    ) -> None:
        self._thread = ModelThread()
        from .lmpo.trainer import Trainer

        self._trainer = Trainer(model, composer, warm_start, lmpo, seed, self._thread.update_thread_count)
        self._checkpoints = checkpoints
        self._rank = rank
        self._untrained_checkpoint = self._trainer.checkpoint()
        trim_heap()
        self._loaded_checkpoint: str | None = None
        """The checkpoint that matches the trainer's state: None when untrained, and "" when none matches."""
        self._step_lock = asyncio.Lock()
        self._last_call: tuple[str, TrainStepResult] | None = None
        self._lmpo_call_id = ""
        self._group_indices: set[int] = set()
        self._agent_timeout = agent_timeout
        self._replies: Sequence[str] = ()
        self._listener: socket.socket | None = None

    async def open_rendezvous(self) -> tuple[str, int]:
        """Opens the learners' rendezvous socket, bound only to this node's IP address."""
        self._listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        return self._listener.getsockname()[:2]

    async def join_process_group(self, address: tuple[str, int], world_size: int, timeout: float) -> None:
        await self._thread.run(self._init_process_group, address, world_size, timedelta(seconds=timeout))

    async def run_warm_start_steps(
        self,
        call_id: str,
        start_checkpoint: str | None,
        batches: Sequence[Sequence[Example]],
        first_step: int,
        replies: Sequence[str] = (),
    ) -> TrainStepResult:
        """`replies` holds the source replies of all warm-start examples."""
        self._replies = replies

        async def train() -> list[StepMetrics]:
            await self._prepare_trainer(start_checkpoint)
            self._loaded_checkpoint, train_step = "", self._trainer.run_warm_start_step
            return [await self._thread.run(train_step, batch, step) for step, batch in enumerate(batches, first_step)]

        return await self._train_once(call_id, train, first_step + len(batches))

    async def run_drafter_steps(
        self,
        call_id: str,
        start_checkpoint: str | None,
        batches: Sequence[Sequence[Example]],
        first_step: int,
        step_count: int,
    ) -> TrainStepResult:
        """`step_count` is the length of the whole phase, which sets the learning rate."""

        async def train() -> list[StepMetrics]:
            await self._prepare_trainer(start_checkpoint)
            self._loaded_checkpoint, train_step = "", self._trainer.run_drafter_step
            numbered_batches = enumerate(batches, first_step)
            return [await self._thread.run(train_step, batch, step, step_count) for step, batch in numbered_batches]

        return await self._train_once(call_id, train, first_step + len(batches))

    async def add_groups(
        self, call_id: str, start_checkpoint: str | None, groups: Mapping[int, Group | GroupReference]
    ) -> int | None:
        """Accumulates each group's gradient once, by its index in the step `call_id`, in the given order.

        Stops at a group that its actor has lost, and returns that index.
        """
        fetched_groups = await gather_or_cancel(map(self._fetch_group, groups.values()))
        async with self._step_lock:
            await self._begin_lmpo_step(call_id, start_checkpoint)
            for index, group in zip(groups, fetched_groups, strict=True):
                if index in self._group_indices:
                    continue
                if group is None:
                    return index
                self._group_indices.add(index)
                await self._thread.run(self._trainer.accumulate_group, group)
        return None

    async def finish_lmpo_step(self, call_id: str, start_checkpoint: str | None, step: int) -> TrainStepResult:
        async def train() -> list[StepMetrics]:
            await self._begin_lmpo_step(call_id, start_checkpoint)  # This rank may have had no group.
            self._loaded_checkpoint = ""
            return [await self._thread.run(self._trainer.finish_lmpo_step, step)]

        return await self._train_once(call_id, train, step + 1)

    async def _fetch_group(self, reference: Group | GroupReference) -> Group | None:
        if isinstance(reference, Group):
            return reference
        try:
            return await connect_actor(reference.actor_name, "An agent", self._agent_timeout).get_group(reference)
        except LostError:  # `scale` removed the actor.
            return None

    async def _begin_lmpo_step(self, call_id: str, start_checkpoint: str | None) -> None:
        if call_id != self._lmpo_call_id:
            await self._prepare_trainer(start_checkpoint)
            await self._thread.run(self._trainer.begin_lmpo_step)
            self._lmpo_call_id, self._group_indices = call_id, set()

    async def _prepare_trainer(self, start_checkpoint: str | None) -> None:
        if start_checkpoint != self._loaded_checkpoint:
            self._loaded_checkpoint = ""
            await self._restore_checkpoint(start_checkpoint)
            self._loaded_checkpoint = start_checkpoint

    async def _train_once(
        self, call_id: str, train: Callable[[], Awaitable[list[StepMetrics]]], step_count: int
    ) -> TrainStepResult:
        # A retried call may overlap the original, and may reach only this rank, so it returns the cached result.
        async with self._step_lock:
            if self._last_call is None or self._last_call[0] != call_id:
                metrics, digest = await train(), self._trainer.composer.digest
                name = format_learner_filename(digest, step_count)
                if self._rank == 0:
                    await self._checkpoints.put(format_composer_filename(digest), self._trainer.composer.export())
                    await self._checkpoints.put(name, self._trainer.checkpoint())
                self._loaded_checkpoint = name
                self._last_call = call_id, TrainStepResult(digest, name, tuple(metrics))
            return self._last_call[1]

    async def _restore_checkpoint(self, start_checkpoint: str | None) -> None:
        """`start_checkpoint` names a learner checkpoint, or a composer checkpoint to train with a new optimizer."""
        blob = await self._checkpoints.get(start_checkpoint) if start_checkpoint else self._untrained_checkpoint
        with annotate_checkpoint_error(start_checkpoint):
            if start_checkpoint and is_composer_file(start_checkpoint):
                await self._thread.run(self._trainer.restore_checkpoint, self._untrained_checkpoint)
                await self._thread.run(self._trainer.composer.load, blob)
            else:
                await self._thread.run(self._trainer.restore_checkpoint, blob)
        self._trainer.add_replies(self._replies)

    def _init_process_group(self, address: tuple[str, int], world_size: int, timeout: timedelta) -> None:
        import torch.distributed as distributed

        # By default, gloo listens on whichever address the hostname resolves to.
        node_ip = ray.util.get_node_ip_address()
        interfaces = psutil.net_if_addrs().items()
        os.environ["GLOO_SOCKET_IFNAME"] = next(
            name for name, addresses in interfaces if node_ip in (entry.address for entry in addresses)
        )
        listener = self._listener.detach() if self._listener else None
        store = distributed.TCPStore(*address, world_size, self._rank == 0, timeout, master_listen_fd=listener)
        distributed.init_process_group("gloo", store=store, rank=self._rank, world_size=world_size, timeout=timeout)
