"""Notifies every process of new bank versions. Invalidations are hints: no guarantee depends on their delivery."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable

import msgspec

from ...protocols import codec
from ...protocols.versions import Version
from .faults import FaultInjector
from .local import BackgroundTasks
from .redis_tier import KEY_PREFIX, RedisTier


class _Invalidation(msgspec.Struct):
    sender_id: str
    incarnation: str
    version: Version
    withdrawal: bool


_INVALIDATION_DECODER = msgspec.msgpack.Decoder(_Invalidation)


class InvalidationChannel:
    def __init__(
        self,
        redis: RedisTier,
        faults: FaultInjector,
        background: BackgroundTasks,
        on_invalidation: Callable[[Version, bool], None],
    ) -> None:
        self.subscribed_event = asyncio.Event()
        self._redis = redis
        self._faults = faults
        self._background = background
        self._on_invalidation = on_invalidation
        self._sender_id = uuid.uuid4().hex
        self._channel = ""
        self._incarnation = ""

    def subscribe_to_bank(self, bank_id: str, incarnation: str) -> None:
        self._incarnation = incarnation
        if not self._channel:
            self._channel = f"{KEY_PREFIX}:changes:{bank_id}"
            if self._redis.client is None:
                self.subscribed_event.set()
            else:
                self._background.start_task(
                    self._redis.listen_to_channel(self._channel, self._handle_message, self.subscribed_event)
                )

    async def broadcast_version(self, version: Version, withdrawal: bool = False) -> None:
        self._faults.deliver_invalidation(lambda: self._on_invalidation(version, withdrawal))
        message = codec.pack_cached_value(_Invalidation(self._sender_id, self._incarnation, version, withdrawal))
        await self._redis.execute_unbatched("PUBLISH", self._channel, message)

    def _handle_message(self, data: bytes) -> None:
        with contextlib.suppress(*codec.DECODE_ERRORS):
            message = _INVALIDATION_DECODER.decode(data)
            if message.sender_id != self._sender_id and message.incarnation == self._incarnation:
                self._faults.deliver_invalidation(lambda: self._on_invalidation(message.version, message.withdrawal))
