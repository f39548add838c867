"""Splits a step's attention into query-by-key blocks, so that a shared prefix is read once for all its queries."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .prefix_tree import NO_INDICES, Indices, PrefixNode
from .scheduler import Chunk

MIN_SHARED_KEYS = 12
"""A shorter shared prefix costs more to merge than to read again."""
CAUSAL_TILE = 128
"""Long chunks are tiled, so that most of the masked half is never computed."""
CALL_COST = 2000
"""What one more kernel call costs, in query-key pairs of padding."""


@dataclass(slots=True)
class Span:
    rows: Sequence[int]
    """The queries, as rows of the step."""
    slots: Indices
    """The keys."""
    causal: bool = False
    """The queries are the last keys, and each attends only up to its own position."""


def find_spans(chunks: Sequence[Chunk]) -> list[Span]:
    """Each query-key pair is in exactly one span. Rows are numbered through the chunks in order."""
    members, row = [], 0
    for chunk in chunks:
        members.append((chunk, range(row, row + chunk.length)))
        row += chunk.length

    spans: list[Span] = []
    pending = [(members, 0, NO_INDICES)]  # Chunks that share `depth` nodes, and their slots not yet in a span.
    while pending:
        members, depth, pending_slots = pending.pop()
        branches: defaultdict[PrefixNode | None, list[tuple[Chunk, range]]] = defaultdict(list)
        for member in members:
            context = member[0].context
            branches[context[depth] if depth < len(context) else None].append(member)
        is_branch_point = len(branches) > 1 or None in branches
        if is_branch_point and len(members) > 1 and len(pending_slots) >= MIN_SHARED_KEYS:
            spans.append(Span([row for _, rows in members for row in rows], pending_slots))
            pending_slots = NO_INDICES
        for node, branch in branches.items():
            if node is not None and len(branch) > 1:
                pending.append((branch, depth + 1, np.concatenate((pending_slots, node.slots))))
                continue
            for chunk, rows in branch:
                unshared_slots = (context_node.slots for context_node in chunk.context[depth:])
                spans += _split_causal_spans(rows, np.concatenate((pending_slots, *unshared_slots, chunk.slots)))
    return spans


def _split_causal_spans(rows: range, slots: Indices) -> Iterator[Span]:
    for start in range(0, len(rows), CAUSAL_TILE):
        tile = rows[start : start + CAUSAL_TILE]
        yield Span(tile, slots[: len(slots) - (rows.stop - tile.stop)], causal=len(tile) > 1)


def batch_spans(spans: Sequence[Span]) -> list[list[Span]]:
    """Groups spans of similar shape, each group to be padded to one kernel call. The longest of each comes first."""
    batches: list[list[Span]] = []
    bucket, height, width, padding = None, 0, 0, 0
    for span in sorted(spans, key=lambda span: (_get_bucket(span), len(span.slots)), reverse=True):
        row_count, key_count = len(span.rows), len(span.slots)
        if _get_bucket(span) == bucket:
            span_count = len(batches[-1])
            new_height = max(height, row_count)
            padding += (span_count * (new_height - height) + new_height) * width - row_count * key_count
            if padding <= CALL_COST:
                batches[-1].append(span)
                height = new_height
                continue
        batches.append([span])
        bucket, height, width, padding = _get_bucket(span), row_count, key_count, 0
    return batches


def _get_bucket(span: Span) -> tuple[bool, int]:
    return span.causal, (len(span.rows) - 1).bit_length()
