"""Splits a step into one partition per core, when that is faster than intra-op parallelism.

A step is thousands of small operations. With intra-op parallelism each ends in a barrier, many are too small to
parallelize, and one descheduled thread stalls the rest. Partitions synchronize once, at the end of the step.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import torch

from .scheduler import Chunk

MAX_PARTITIONS = 4
"""Partitions contend for the GIL between operations, and each reads all the weights."""
MIN_COST = 32
"""Per partition, in prefilled positions. Below it, weight reads dominate and intra-op parallelism is faster."""
DECODE_COST = 1.6
"""Of one decoded token, which needs logits and attends to more keys."""
MAX_IMBALANCE = 1.6
"""The largest partition cost divided by the mean."""


@dataclass(slots=True)
class BatchPartition:
    decodes: list[Chunk] = field(default_factory=list)
    prefills: list[Chunk] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return DECODE_COST * len(self.decodes) + sum(chunk.length for chunk in self.prefills)


def partition_batch(batch: BatchPartition, partition_count: int) -> list[BatchPartition]:
    """Up to `partition_count` balanced partitions, none reading a slot that another writes; otherwise `[batch]`."""
    mean_cost = batch.cost / partition_count
    if not 1 < partition_count <= MAX_PARTITIONS or mean_cost < MIN_COST:
        return [batch]
    partitions, assigned_cost = [BatchPartition() for _ in range(partition_count)], 0.0
    for group in _group_dependent_chunks(batch):
        partition = partitions[int((assigned_cost + group.cost / 2) / mean_cost)]
        partition.decodes += group.decodes
        partition.prefills += group.prefills
        assigned_cost += group.cost
    if max(partition.cost for partition in partitions) > MAX_IMBALANCE * mean_cost:
        return [batch]
    return [partition for partition in partitions if partition.cost]


def _group_dependent_chunks(batch: BatchPartition) -> list[BatchPartition]:
    """Groups the chunks under each node that this step computes. Groups with a common prefix are adjacent."""
    prefill_node_ids = {int(chunk.slots[0]) for chunk in batch.prefills}
    groups = defaultdict[tuple[int, ...], BatchPartition](BatchPartition)

    def get_group(chunk: Chunk) -> BatchPartition:
        path = [*(int(node.slots[0]) for node in chunk.context), int(chunk.slots[0])]  # First slots are node ids.
        depth = next((depth for depth, node in enumerate(path, 1) if node in prefill_node_ids), None)
        return groups[tuple(path[:depth])]

    for chunk in batch.decodes:
        get_group(chunk).decodes.append(chunk)
    for chunk in batch.prefills:
        get_group(chunk).prefills.append(chunk)
    return [groups[path] for path in sorted(groups)]


class PartitionExecutor:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(MAX_PARTITIONS, "partition")

    def run_partitions(self, function: Callable[[BatchPartition], None], partitions: Sequence[BatchPartition]) -> None:
        if len(partitions) == 1:
            return function(partitions[0])
        thread_count = torch.get_num_threads()
        futures = [self._pool.submit(_run_single_threaded, function, partition) for partition in partitions]
        wait(futures)
        thread_count_changed = [future.result() for future in futures]
        if any(thread_count_changed):
            torch.set_num_threads(thread_count)  # The last count that any thread set is the default for new threads.


def _run_single_threaded(function: Callable[[BatchPartition], None], partition: BatchPartition) -> bool:
    """Returns whether this thread had to change torch's thread count."""
    if thread_count_changed := torch.get_num_threads() != 1:
        torch.set_num_threads(1)
    function(partition)
    return thread_count_changed
