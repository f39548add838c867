"""Nearest-neighbour search by inner product: exact while small, then through an accelerator built in the background."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import faiss
import numpy as np

from .accelerator import Accelerator
from .gpu import GpuAccelerator, uses_gpu
from .installation import check_faiss
from .inverted import InvertedLists
from .rows import Floats, Ids, VectorRows
from .settings import IndexSettings
from .snapshot import IndexSnapshot, read_snapshot, write_snapshot

_CHUNK_ROWS = 1024  # Rows added to the accelerator per batch. A smaller remainder is scanned exactly.
_MIN_GPU_ROWS = 2048  # Below this, a copy to the device and back costs more than the scan.

logger = logging.getLogger(__name__)


class _BuildCancelled(Exception):
    pass


@contextlib.contextmanager
def _use_single_thread() -> Iterator[None]:
    """Limits the calling thread. Shards provide the parallelism; OpenMP threads spin, and stall on a busy machine."""
    thread_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(thread_count)


class VectorIndex:
    """Unit vectors with ascending ids. Thread-safe; it runs a worker thread only while building."""

    def __init__(self, dimensions: int, settings: IndexSettings) -> None:
        check_faiss()
        self.dimensions = dimensions
        self._settings = settings
        self._uses_gpu = uses_gpu(settings)
        self._exact_limit = min(settings.exact_limit, _MIN_GPU_ROWS) if self._uses_gpu else settings.exact_limit
        self._lock = threading.Lock()
        self._save_lock = threading.Lock()
        self._rows = VectorRows(dimensions)
        self._last_id = -1
        self._accelerator: Accelerator | None = None
        self._worker: threading.Thread | None = None
        self._is_closed = False
        self._retry_row_count = 0

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def is_accelerated(self) -> bool:
        """Whether searches go through the approximate index or the GPU."""
        return self._accelerator is not None

    def add(self, ids: Ids, vectors: Floats) -> None:
        """Each id must be higher than every id added before it."""
        ids = np.asarray(ids, np.int64)
        if not len(ids):
            return
        vectors = self._validate_vectors(vectors)
        with self._lock:
            if len(ids) != len(vectors) or ids[0] <= self._last_id or (ids[1:] <= ids[:-1]).any():
                raise ValueError(f"An index needs one id per vector, strictly ascending and above {self._last_id}.")
            self._rows.append(ids, vectors)
            self._last_id = int(ids[-1])
            self._start_worker_if_needed()

    def remove(self, ids: Ids) -> None:
        """Ids that are not in the index are ignored."""
        with self._lock:
            self._rows.remove(np.asarray(ids, np.int64))
            if len(self._rows) <= self._exact_limit // 2:
                self._accelerator = None
            self._start_worker_if_needed()

    def search(self, queries: Floats, k: int) -> tuple[Floats, Ids]:
        """Scores and ids, [queries, k], best first and newest first among equals, padded with -inf and -1."""
        queries = self._validate_vectors(queries)
        with self._lock, _use_single_thread():
            if self._accelerator is None or k < 1:
                return self._rows.select_top_k(queries, self._rows.scan_candidates(queries, k), k)
            return self._rows.select_top_k(queries, self._accelerator.find_candidates(self._rows, queries, k), k)

    def wait_until_built(self, timeout: float = 600.0) -> bool:
        """Waits for background work. False if it is still running after `timeout` seconds."""
        if worker := self._worker:
            worker.join(timeout)
        return worker is None or not worker.is_alive()

    def close(self) -> None:
        """Cancels background work. The index can still be searched and saved."""
        self._is_closed = True

    def save(self, path: Path, upto_seq: int) -> None:
        """Saves the index as it is now. Other threads wait only while the accelerator is copied."""
        with self._save_lock:
            with self._lock:
                rows = self._rows.make_view()
                accelerator = b"" if self._accelerator is None else self._accelerator.to_bytes(rows)
            write_snapshot(Path(path), self.dimensions, IndexSnapshot(upto_seq, rows, accelerator))

    @classmethod
    def open(cls, path: Path, dimensions: int, settings: IndexSettings) -> tuple[VectorIndex, int] | None:
        """The saved index and its `upto_seq`; None if the file is missing or damaged."""
        snapshot = read_snapshot(Path(path), dimensions)
        if snapshot is None:
            return None
        index = cls(dimensions, settings)
        index._rows = rows = snapshot.rows
        if snapshot.accelerator and not index._uses_gpu and len(rows) > index._exact_limit:
            index._accelerator = InvertedLists.from_bytes(snapshot.accelerator, rows, settings.recall)
        last_accelerated_id = -1 if index._accelerator is None else index._accelerator.last_id
        index._last_id = int(rows.ids.max(initial=last_accelerated_id))
        with index._lock:
            index._start_worker_if_needed()
        return index, snapshot.upto_seq

    def _validate_vectors(self, vectors: Floats) -> Floats:
        vectors = np.ascontiguousarray(vectors, np.float32)
        if vectors.shape[1:] != (self.dimensions,) or not np.isfinite(vectors).all():
            raise ValueError(f"An index needs finite vectors of shape [n, {self.dimensions}], not {vectors.shape}.")
        return vectors

    def _start_worker_if_needed(self) -> None:
        if self._worker is None and self._get_next_job():
            # Not a daemon: killed inside FAISS, it could crash the exit. It stops once the main thread has ended.
            worker = threading.Thread(target=self._run_jobs, name="index-builder", daemon=False)
            worker.start()
            self._worker = worker

    def _get_next_job(self) -> Callable[[], None] | None:
        accelerator, rows = self._accelerator, self._rows
        if self._is_closed or len(rows) < self._retry_row_count:
            return None
        if accelerator is None:
            return self._build_accelerator if len(rows) > self._exact_limit else None
        if accelerator.needs_rebuild() or len(accelerator) > 1.25 * len(rows):
            return self._build_accelerator
        if rows.count_rows_after(accelerator.last_id) >= _CHUNK_ROWS:
            return lambda: self._extend_accelerator(accelerator)
        if accelerator.needs_tuning():
            return lambda: accelerator.tune_parameters(self._make_rows_view(), self._check_cancelled)
        return None

    def _run_jobs(self) -> None:
        while True:
            with self._lock:
                job = self._get_next_job()
                if job is None:
                    self._worker = None
                    return
            try:
                with _use_single_thread():
                    job()
            except _BuildCancelled:
                self._is_closed = True
            except Exception:  # Such as GPU out-of-memory. Searches stay correct without the accelerator.
                logger.exception("The index of %d entries could not be built, and is searched exactly.", len(self))
                with self._lock:
                    self._accelerator, self._retry_row_count = None, 2 * len(self)

    def _build_accelerator(self) -> None:
        """Builds a new accelerator while the old one continues to serve searches."""
        rows = self._make_rows_view()
        accelerator = None
        if len(rows) > self._exact_limit // 2:
            if self._uses_gpu:
                accelerator = GpuAccelerator(self.dimensions)
            else:
                accelerator = InvertedLists.train(rows, self._settings.recall, self._check_cancelled)
            for ids, vectors in rows.iter_chunks(4 * _CHUNK_ROWS):
                self._check_cancelled()
                accelerator.extend(ids, vectors)
        del rows  # It may be the last reference to arrays that have since been reallocated.
        with self._lock:
            self._accelerator = accelerator

    def _extend_accelerator(self, accelerator: Accelerator) -> None:
        self._check_cancelled()
        with self._lock:
            chunk = next(self._rows.iter_chunks(_CHUNK_ROWS, accelerator.last_id), None)
        if chunk:
            accelerator.extend(*chunk)

    def _make_rows_view(self) -> VectorRows:
        with self._lock:
            return self._rows.make_view()

    def _check_cancelled(self) -> None:
        if self._is_closed or not threading.main_thread().is_alive():
            raise _BuildCancelled
