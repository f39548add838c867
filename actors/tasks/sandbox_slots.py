"""Limits the sandboxes of all actors on a node. Oversubscribed cores would time out correct programs."""

import contextlib
import errno
import os
import socket
import sys
import threading
from collections.abc import Iterator

from ...protocols.errors import ServiceError

_POLL_SECONDS = 0.02


def count_slots(concurrency: int | None) -> int:
    return concurrency or os.process_cpu_count() or 1


@contextlib.contextmanager
def acquire_slot(concurrency: int | None, cancel_event: threading.Event) -> Iterator[None]:
    """A slot is a name in Linux's abstract socket namespace, which leaves no file and is freed if its holder dies."""
    with socket.socket(socket.AF_UNIX) as slot:
        # On other systems, the sandbox itself reports that it needs Linux.
        while sys.platform == "linux" and not any(_try_bind(slot, index) for index in range(count_slots(concurrency))):
            if cancel_event.wait(_POLL_SECONDS):
                raise ServiceError("Grading was cancelled while it waited for a sandbox.")
        yield


def _try_bind(slot: socket.socket, index: int) -> bool:
    try:
        slot.bind(f"\0latenthive-sandbox-{os.getuid()}-{index}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
