"""Decides which tokens each step computes. Holds no tensors.

All of a prompt but its last position is stored in the prefix tree. That position is the request's first decode step,
so equal prompts fork with no special case, and prefill never needs logits.

Reply slots are allocated on demand. When none is free, the newest request is preempted: it waits at the head of the
queue, and its reply so far is later prefilled as part of its prompt.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from .prefix_tree import Indices, PrefixNode, PrefixTree
from .request import Request

REPLY_BLOCK_SLOTS = 32


@dataclass(slots=True)
class Chunk:
    """Consecutive positions of one request, computed in one step."""

    request: Request
    start: int
    length: int
    context: list[PrefixNode]
    """The shared nodes that precede `slots`."""
    slots: Indices
    """The remaining slots that the chunk attends to. It writes the last `length` of them."""

    @property
    def reply_index(self) -> int:
        """The index in the reply of the token that a decode chunk predicts."""
        return self.start + 1 - len(self.request.symbols)


@dataclass(slots=True)
class _RunningRequest:
    request: Request
    prefix: PrefixNode
    private_slots: Indices
    first_reply_index: int
    """The length of the reply on admission, which is 0 unless the request was preempted."""

    def get_next_block_size(self) -> int:
        return min(REPLY_BLOCK_SLOTS, self.request.max_new_tokens - self.first_reply_index - len(self.private_slots))


class Scheduler:
    def __init__(self, capacity: int, max_batch: int, prefill_budget: int) -> None:
        self.tree = PrefixTree(capacity)
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, _RunningRequest] = {}
        self._max_batch = max_batch
        self._prefill_budget = prefill_budget

    def add(self, request_id: int, request: Request) -> None:
        self.waiting[request_id] = request

    def find_request(self, request_id: int) -> Request | None:
        state = self.running.get(request_id)
        return state.request if state else self.waiting.get(request_id)

    def remove(self, request_id: int) -> None:
        self.waiting.pop(request_id, None)
        if state := self.running.pop(request_id, None):
            self.tree.release(state.prefix, state.private_slots)

    def schedule_step(self) -> tuple[dict[int, Chunk], list[Chunk]]:
        """The step's decode chunks, by request id, and its prefill chunks, which are marked as computed."""
        self._allocate_reply_slots()
        self._admit_requests()
        decodes: dict[int, Chunk] = {}
        prefills: list[Chunk] = []
        budget = self._prefill_budget
        for request_id, state in self.running.items():
            request, path = state.request, state.prefix.get_path()
            # A layer stores all of a step's keys before it attends, so a node may run in the same step as its parent.
            for depth, node in enumerate(path):
                if length := min(len(node.slots) - node.computed_count, budget):
                    start = node.start + node.computed_count
                    node.computed_count += length
                    budget -= length
                    request.prefilled_count += length
                    prefills.append(Chunk(request, start, length, path[:depth], node.slots[: node.computed_count]))
            if state.prefix.computed_count == len(state.prefix.slots):
                decoded_count = len(request.reply_ids) - state.first_reply_index
                decodes[request_id] = Chunk(
                    request, state.prefix.end + decoded_count, 1, path, state.private_slots[: decoded_count + 1]
                )
        return decodes, prefills

    def schedule_speculations(self, decodes: dict[int, Chunk]) -> list[Chunk]:
        """Decode chunks for the draft tokens that follow `decodes`, in the rows of `max_batch` that are free.

        They use slots that the request already has, so a discarded one costs only its row.
        """
        speculations: list[Chunk] = []
        for request_id, chunk in decodes.items():
            slots, free_row_count = self.running[request_id].private_slots, self._max_batch - len(decodes)
            count = min(
                chunk.request.remaining_draft_length, len(slots) - len(chunk.slots), free_row_count - len(speculations)
            )
            speculations += [
                Chunk(chunk.request, chunk.start + offset, 1, chunk.context, slots[: len(chunk.slots) + offset])
                for offset in range(1, count + 1)
            ]
        return speculations

    def _allocate_reply_slots(self) -> None:
        """Allocates a slot for each running request's next token. The oldest always gets one, since it fits alone."""
        for request_id, state in list(self.running.items()):
            if len(state.request.reply_ids) - state.first_reply_index < len(state.private_slots):
                continue
            while request_id in self.running:
                if (slots := self.tree.allocate_slots(state.get_next_block_size())) is not None:
                    state.private_slots = np.concatenate((state.private_slots, slots))
                    break
                self._preempt_newest()

    def _preempt_newest(self) -> None:
        request_id, state = self.running.popitem()
        self.tree.release(state.prefix, state.private_slots)
        self.waiting[request_id] = state.request
        self.waiting.move_to_end(request_id, last=False)

    def _admit_requests(self) -> None:
        """In order of arrival. Each running request's next block stays free, so that preemption is rare."""
        if not self.waiting or len(self.running) >= self._max_batch:
            return
        headroom = sum(state.get_next_block_size() for state in self.running.values())
        while self.waiting and len(self.running) < self._max_batch:
            request_id, request = next(iter(self.waiting.items()))
            reply_length = len(request.reply_ids)
            block_size = min(REPLY_BLOCK_SLOTS, request.max_new_tokens - reply_length)
            allocation = self.tree.acquire(request.build_prefix_key(), block_size, headroom)
            if allocation is None:
                return
            del self.waiting[request_id]
            self.running[request_id] = state = _RunningRequest(request, *allocation, reply_length)
            headroom += state.get_next_block_size()
