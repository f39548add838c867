"""A radix tree from prompt prefixes to KV cache slots. A slot holds one token's keys and values."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

NO_INDICES: Indices = np.empty(0, np.int64)

MAX_IDLE_FRACTION = 1 / 8
"""The fraction of the KV cache that unreferenced prefixes may occupy. Most are never reused, so this bounds memory."""


@dataclass(eq=False, slots=True)
class PrefixNode:
    """A token sequence that is shared by the same set of prompts."""

    parent: PrefixNode | None
    start: int
    """The position of the first token in its prompts."""
    symbols: Indices
    slots: Indices
    computed_count: int = 0
    """How many of the slots have been filled."""
    reference_count: int = 0
    children: dict[int, PrefixNode] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.start + len(self.symbols)

    def get_path(self) -> list[PrefixNode]:
        """The nodes from the root (exclusive) to this node (inclusive)."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.root = PrefixNode(None, 0, NO_INDICES, NO_INDICES)
        self.free_slot_count = capacity
        self.idle_slot_count = 0
        # A stack, so that the same pages are reused and the rest are never touched.
        self._free_stack = np.arange(capacity, dtype=np.int64)[::-1].copy()
        # Least recently used first. A node always follows its children, so the first is a leaf.
        self._idle_nodes: OrderedDict[PrefixNode, None] = OrderedDict()

    def acquire(self, symbols: Indices, private_count: int, headroom: int = 0) -> tuple[PrefixNode, Indices] | None:
        """Pins the prefix `symbols`, inserting its uncached suffix, and allocates `private_count` more slots.

        Returns None if that would leave fewer than `headroom` slots free or evictable.
        """
        node = self._match_longest_prefix(symbols)
        path = node.get_path()
        missing_count = len(symbols) - node.end
        evictable_count = self.idle_slot_count - sum(
            len(path_node.slots) for path_node in path if path_node.reference_count == 0
        )
        if missing_count + private_count + headroom > self.free_slot_count + evictable_count:
            return None
        for path_node in path:
            if path_node.reference_count == 0:
                del self._idle_nodes[path_node]
                self.idle_slot_count -= len(path_node.slots)
            path_node.reference_count += 1
        if missing_count:
            leaf = PrefixNode(
                node, node.end, symbols[node.end :].copy(), self._pop_slots(missing_count), reference_count=1
            )
            node.children[int(leaf.symbols[0])] = leaf
            node = leaf
        return node, self._pop_slots(private_count)

    def allocate_slots(self, count: int) -> Indices | None:
        """Allocates `count` more private slots, or returns None if the KV cache is full."""
        return self._pop_slots(count) if count <= self.free_slot_count + self.idle_slot_count else None

    def release(self, node: PrefixNode, private_slots: Indices) -> None:
        self._push_slots(private_slots)
        for path_node in reversed(node.get_path()):
            path_node.reference_count -= 1
            if path_node.reference_count == 0:
                self._idle_nodes[path_node] = None
                self.idle_slot_count += len(path_node.slots)
        while self.idle_slot_count > self.capacity * MAX_IDLE_FRACTION:
            self._evict_leaf()

    def _match_longest_prefix(self, symbols: Indices) -> PrefixNode:
        node = self.root
        while node.end < len(symbols) and (child := node.children.get(int(symbols[node.end]))):
            requested_symbols = symbols[child.start : child.end]
            differences = np.flatnonzero(requested_symbols != child.symbols[: len(requested_symbols)])
            common_length = int(differences[0]) if len(differences) else len(requested_symbols)
            if common_length < len(child.symbols):
                return self._split_node(node, child, common_length)
            node = child
        return node

    def _split_node(self, parent: PrefixNode, node: PrefixNode, length: int) -> PrefixNode:
        """Returns the new parent of `node`. `node.end` is unchanged, since requests reference `node`."""
        new_parent = PrefixNode(
            parent,
            node.start,
            node.symbols[:length].copy(),
            node.slots[:length].copy(),
            reference_count=node.reference_count,
        )
        new_parent.computed_count = min(node.computed_count, length)
        node.parent = new_parent
        node.start = new_parent.end
        node.computed_count = node.computed_count - new_parent.computed_count
        node.symbols, node.slots = node.symbols[length:], node.slots[length:]
        new_parent.children[int(node.symbols[0])] = node
        parent.children[int(new_parent.symbols[0])] = new_parent
        if new_parent.reference_count == 0:
            for path_node in reversed(new_parent.get_path()):
                if path_node.reference_count == 0:
                    self._idle_nodes[path_node] = None
                    self._idle_nodes.move_to_end(path_node)
        return new_parent

    def _pop_slots(self, count: int) -> Indices:
        while self.free_slot_count < count:
            self._evict_leaf()
        self.free_slot_count -= count
        return np.sort(self._free_stack[self.free_slot_count : self.free_slot_count + count])

    def _push_slots(self, slots: Indices) -> None:
        self._free_stack[self.free_slot_count : self.free_slot_count + len(slots)] = slots[::-1]
        self.free_slot_count += len(slots)

    def _evict_leaf(self) -> None:
        leaf, _ = self._idle_nodes.popitem(last=False)
        assert leaf.parent is not None and not leaf.children
        del leaf.parent.children[int(leaf.symbols[0])]
        self.idle_slot_count -= len(leaf.slots)
        self._push_slots(leaf.slots)
