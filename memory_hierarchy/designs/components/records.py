"""State that the designs of several actors share through the bank.

Records hold ids and numbers, never text: `forget` removes notes, but not records. Their keys carry a format number.
"""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

from ....protocols.errors import ServiceError
from ...memory import Session

_TIMEOUT_SECONDS = 60.0


async def update_record(session: Session, key: str, change: Callable[[Any], Any]) -> Any:
    """Replaces a record's value by `change(value)` atomically, and returns the value that it replaced."""
    deadline, backoff_seconds = time.monotonic() + _TIMEOUT_SECONDS, 0.001
    while time.monotonic() < deadline:
        old_value = await session.get(key)
        new_value = change(old_value)
        if new_value == old_value or await session.compare_and_set(key, old_value, new_value):
            return old_value
        await asyncio.sleep(random.uniform(0, backoff_seconds))
        backoff_seconds = min(2 * backoff_seconds, 0.5)
    raise ServiceError(
        f"Updating record {key} timed out after {_TIMEOUT_SECONDS:g} s of contention. Lower cluster.agents."
    )
