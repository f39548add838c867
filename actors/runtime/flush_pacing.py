"""Decides how often an RPC client may send a batch, so that an overloaded process sends fewer and larger ones."""

_SMOOTHING_FACTOR = 0.1
_IDLE_TRANSIT_SECONDS = 0.002
"""A Ray call between processes that are not waiting for a core takes less than this."""
_MAX_TRANSIT_SECONDS = 0.1
"""Bounds each sample, since a call to a starting actor takes seconds."""
_MAX_DELAY_FACTOR = 4
MAX_INTERVAL_SECONDS = 0.05


class FlushPacer:
    """Keeps moving averages over all the batches of a process."""

    def __init__(self) -> None:
        self._transit_seconds = 0.0
        self._call_count = 1.0

    def record_batch(self, call_count: int, transit_seconds: float) -> None:
        """`transit_seconds` is the round-trip time minus the service time, so a slow model does not raise it."""
        transit_seconds = min(transit_seconds, _MAX_TRANSIT_SECONDS)
        self._transit_seconds += _SMOOTHING_FACTOR * (transit_seconds - self._transit_seconds)
        self._call_count += _SMOOTHING_FACTOR * (call_count - self._call_count)

    def get_interval_seconds(self) -> float:
        """The minimum time between a client's batches. It is 0 if calls do not queue, or are made one at a time."""
        queueing_seconds = max(0.0, self._transit_seconds - _IDLE_TRANSIT_SECONDS)
        return min(MAX_INTERVAL_SECONDS, min(_MAX_DELAY_FACTOR, self._call_count - 1) * queueing_seconds)
