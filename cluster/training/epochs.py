"""The order in which training visits its items."""

import random
from collections.abc import Iterator, Sequence


def iterate_epochs[T](items: Sequence[T], seed: object, start_index: int = 0) -> Iterator[T]:
    """Yields `items` indefinitely, reshuffled each epoch. A resumed run continues the same stream at `start_index`."""
    epoch, offset = divmod(start_index, len(items))
    while True:
        yield from random.Random(repr((seed, epoch))).sample(items, len(items))[offset:]
        epoch, offset = epoch + 1, 0
