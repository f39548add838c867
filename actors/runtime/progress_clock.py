"""When this process last made progress. Callers read it to tell an overloaded actor from a stalled one."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class ProgressClock:
    def __init__(self) -> None:
        self._last_progress_time = -math.inf
        self._is_model_running = False

    def get_idle_seconds(self) -> float:
        return time.monotonic() - self._last_progress_time

    def record_progress(self, age_seconds: float = 0.0) -> None:
        """An actor that waits for another passes on that one's `age_seconds`, so a cycle of waits cannot sustain it."""
        self._last_progress_time = max(self._last_progress_time, time.monotonic() - age_seconds)

    def record_completed_call(self) -> None:
        """Ignored during a model call, or status queries would hide a stall of the model."""
        if not self._is_model_running:
            self._last_progress_time = time.monotonic()

    @contextmanager
    def track_model_call(self) -> Iterator[None]:
        self._is_model_running = True
        try:
            yield
        finally:
            self._is_model_running = False
            self.record_progress()


PROGRESS_CLOCK = ProgressClock()
