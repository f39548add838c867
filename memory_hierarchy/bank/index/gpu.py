"""Exact search on a GPU, working around the limits of FAISS's GPU indexes.

They cannot remove a row, ignore filters, return at most 2,048 results and are not thread-safe even for
reads. So removed rows are dropped from the shortlist on the host, a longer shortlist is searched on the host, one lock
covers the device, and a snapshot holds only the host's rows.
"""

import threading
from functools import cache
from typing import Any

import faiss
import numpy as np

from ....protocols.errors import InputError
from .accelerator import Accelerator
from .rows import Floats, Ids
from .settings import IndexSettings

_DEVICE_LOCK = threading.RLock()  # All the indexes of a process share one stream and one scratch buffer.
_SCRATCH_BYTES = 256 << 20


def uses_gpu(settings: IndexSettings) -> bool:
    if settings.device == "cpu":
        return False
    has_gpu = faiss.get_num_gpus() > 0
    if settings.device == "cuda" and not has_gpu:
        raise InputError(
            "bank.index.device is cuda, but FAISS finds no GPU. Install faiss-gpu in place of faiss-cpu, "
            "or set bank.index.device=auto."
        )
    return has_gpu


class GpuAccelerator(Accelerator):
    """A copy of the rows on the first visible GPU."""

    max_width = 2048

    def __init__(self, dimensions: int) -> None:
        super().__init__(_DEVICE_LOCK)
        self._ids = np.empty(0, np.int64)
        with self._lock:
            self._index: Any = _create_device_index(dimensions)

    def __del__(self) -> None:
        with self._lock:  # Freeing its memory also goes through the shared resources.
            self._index = None

    def __len__(self) -> int:
        return len(self._ids)

    def _add_vectors(self, ids: Ids, vectors: Floats) -> None:
        self._index.add(vectors)
        self._ids = np.concatenate([self._ids, ids])

    def _get_shortlist_width(self, k: int) -> int:
        return 2 * k + 16

    def _search_shortlist(self, queries: Floats, width: int, effort: int) -> Ids:
        positions = self._index.search(queries, width)[1]
        return np.where(positions >= 0, self._ids[positions], -1)


def _create_device_index(dimensions: int) -> Any:
    library: Any = faiss  # Only faiss-gpu has these names.
    return library.GpuIndexFlatIP(_get_gpu_resources(), dimensions)


@cache
def _get_gpu_resources() -> Any:
    library: Any = faiss
    resources = library.StandardGpuResources()
    resources.setTempMemory(_SCRATCH_BYTES)  # The default reserves gigabytes that the engine needs.
    return resources
