"""Divides a node's cores between the actors that run models, to avoid both idle cores and oversubscription."""

import asyncio
import fcntl
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import ray

from .malloc_tuning import configure_malloc, trim_heap
from .progress_clock import PROGRESS_CLOCK

_WINDOW_SECONDS = 0.2
_TRIM_DELAY_SECONDS = 0.25
"""After this idle time, activation memory is released, so that the actors' peak usage does not add up."""


class CoreAllocator:
    """Each busy process locks one byte of a file, so the locks count busy processes. Exiting releases the lock."""

    def __init__(self, path: Path, core_count: int) -> None:
        self._core_count = core_count
        self._file_descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._slot: int | None = None

    def acquire(self) -> int:
        """Marks this process busy, and returns how many threads it may use now."""
        other_process_count = 0
        for slot in range(self._core_count):
            if slot == self._slot:
                continue
            try:
                fcntl.lockf(self._file_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
            except BlockingIOError, PermissionError:
                other_process_count += 1
                continue
            if self._slot is None:
                self._slot = slot
            else:
                fcntl.lockf(self._file_descriptor, fcntl.LOCK_UN, 1, slot)
        return max(1, self._core_count // (other_process_count + 1))

    def release(self) -> None:
        if self._slot is not None:
            fcntl.lockf(self._file_descriptor, fcntl.LOCK_UN, 1, self._slot)
            self._slot = None


class IdleCoreMonitor:
    """Counts the cores that other processes recently left idle. Oversubscribed threads run many times slower."""

    def __init__(self) -> None:
        self._last_sample = self._sample_cpu_time()
        self._free_count = psutil.cpu_count() or 1

    def count_idle_cores(self) -> int:
        if time.monotonic() - self._last_sample[0] >= _WINDOW_SECONDS:
            (start_time, start_cpu_seconds), self._last_sample = self._last_sample, self._sample_cpu_time()
            end_time, end_cpu_seconds = self._last_sample
            self._free_count = max(1, round((end_cpu_seconds - start_cpu_seconds) / (end_time - start_time)))
        return self._free_count

    @staticmethod
    def _sample_cpu_time() -> tuple[float, float]:
        """The monotonic time, and the cumulative CPU seconds that were idle or used by this process."""
        times = psutil.cpu_times()
        return time.monotonic(), times.idle + getattr(times, "iowait", 0.0) + time.process_time()


class ModelThread:
    """Runs an actor's torch calls one at a time, off its event loop, on its share of the cores.

    Construct it before importing torch, which reads OpenMP's settings once.
    """

    def __init__(self) -> None:
        # Threads must spin between operations, because waking a sleeping thread is slow on a virtual machine.
        # OpenMP's default spin count is 3x this, which costs more when another process occupies a worker's core.
        os.environ.setdefault("GOMP_SPINCOUNT", "100000")
        configure_malloc()
        context = ray.get_runtime_context()
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        # Ray's count honours a container's quota, and hyperthreads do not speed up matrix products.
        self.core_count = max(1, min(int(node["Resources"].get("CPU", 1)), psutil.cpu_count(logical=False) or 1))
        self._share = CoreAllocator(Path(context.get_temp_dir()) / "latenthive-cores", self.core_count)
        self._free_cores = IdleCoreMonitor()
        self._executor = ThreadPoolExecutor(1)
        self.busy_seconds = 0.0
        self._call_count = 0
        self._trim_timer: asyncio.TimerHandle | None = None

    async def run[T](self, function: Callable[..., T], *args: Any, stay_busy: bool = False) -> T:
        loop = asyncio.get_running_loop()
        if self._trim_timer:
            self._trim_timer.cancel()
        self._call_count += 1
        try:
            return await loop.run_in_executor(self._executor, self._run_in_thread, function, args, stay_busy)
        finally:
            self._call_count -= 1
            if not self._call_count:
                self._trim_timer = loop.call_later(_TRIM_DELAY_SECONDS, self._executor.submit, trim_heap)

    def release_cores(self) -> None:
        """Releases the cores after calls with `stay_busy`."""
        self._executor.submit(self._share.release)

    def update_thread_count(self) -> None:
        """Updates torch's thread count. Long-running calls invoke this periodically, which counts as progress."""
        import torch

        PROGRESS_CLOCK.record_progress()
        if (thread_count := min(self._share.acquire(), self._free_cores.count_idle_cores())) != torch.get_num_threads():
            torch.set_num_threads(thread_count)

    def _run_in_thread[T](self, function: Callable[..., T], args: tuple[Any, ...], stay_busy: bool) -> T:
        self.update_thread_count()
        start_time = time.perf_counter()
        try:
            with PROGRESS_CLOCK.track_model_call():
                return function(*args)
        finally:
            self.busy_seconds += time.perf_counter() - start_time
            if not stay_busy:
                self._share.release()
