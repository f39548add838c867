"""Prefix maximum queries: the greatest of the items whose order key is below a bound."""

import bisect
from collections.abc import Callable, Iterable

from .operations import Operation


class PrefixMaximum[Item]:
    def __init__(
        self, items: Iterable[Item], order_key: Callable[[Item], int], value_key: Callable[[Item], int]
    ) -> None:
        self._order_keys: list[int] = []
        self._maxima: list[Item] = []
        for item in sorted(items, key=order_key):
            if not self._maxima or value_key(item) > value_key(self._maxima[-1]):
                self._order_keys.append(order_key(item))
                self._maxima.append(item)

    def get_max_before(self, bound: int) -> Item | None:
        """The item with the greatest value of those whose order key is below `bound`."""
        index = bisect.bisect_left(self._order_keys, bound)
        return self._maxima[index - 1] if index else None


def build_last_end_index(operations: Iterable[Operation]) -> PrefixMaximum[Operation]:
    """Of those begun before a position, the one that can take effect latest."""
    return PrefixMaximum(operations, lambda op: op.start, lambda op: op.end)


def build_last_start_index(operations: Iterable[Operation]) -> PrefixMaximum[Operation]:
    """Of those acknowledged before a position, the one that must have taken effect latest."""
    return PrefixMaximum(operations, lambda op: op.end, lambda op: op.start)
