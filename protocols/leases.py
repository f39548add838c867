"""A shard's table of read leases. The shard and the cache each time a lease on their own clock.

The cache starts timing before its request and the shard at its response, so the lease expires in the cache first.
"""

import math

PendingAcks = dict[str, tuple[float, float]]
"""Per lease holder: the sequence number that it must acknowledge, and the expiry time of its lease."""


class Leases:
    def __init__(self, seconds: float, now: float, reopened: bool) -> None:
        self.barrier = 0
        self._lease_seconds = seconds
        self._expiry_times: dict[str, float] = {}
        self._acknowledged: dict[str, int] = {}
        self._next_cleanup_time = now
        # Leases granted before a restart are unknown, so wait one lease duration for them to expire.
        self._restart_acks: PendingAcks = {"": (math.inf, now + seconds)} if reopened else {}
        self._pending_acks: PendingAcks = {}

    def renew_lease(self, holder: str, applied: int, now: float) -> None:
        """Grants a lease to a cache that has applied the changes up to `applied`, and is being sent the rest."""
        if now >= self._next_cleanup_time:
            self._next_cleanup_time = now + self._lease_seconds
            self._expiry_times = {
                name: expiry_time for name, expiry_time in self._expiry_times.items() if expiry_time > now
            }
            self._acknowledged = {name: self._acknowledged[name] for name in self._expiry_times}
        self._expiry_times[holder] = now + self._lease_seconds
        self._acknowledged[holder] = max(applied, self._acknowledged.get(holder, -1))

    def set_barrier(self, seq: int) -> None:
        """Records a removal or revocation at `seq`, which every current lease holder must acknowledge."""
        self.barrier = seq
        self._pending_acks = {holder: (seq, expiry_time) for holder, expiry_time in self._expiry_times.items()}

    def get_pending_acks(self) -> PendingAcks:
        return self._restart_acks | self._pending_acks

    def get_wait_seconds(self, pending_acks: PendingAcks, now: float) -> float:
        """Seconds until the last lease in `pending_acks` expires whose holder has not acknowledged."""
        remaining_seconds = (
            expiry_time - now
            for holder, (seq, expiry_time) in pending_acks.items()
            if self._acknowledged.get(holder, -1) < seq
        )
        return max(0.0, max(remaining_seconds, default=0.0))
