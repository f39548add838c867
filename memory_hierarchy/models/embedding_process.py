"""An embedder in a child process, for a process that holds FAISS: on macOS, FAISS and torch crash together."""

import contextlib
import multiprocessing
import signal
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from ...protocols.changes import Vectors
from ...protocols.errors import HiveError, ServiceError

_TIMEOUT_SECONDS = 3600  # The first call may download the model.


class EmbedderProcess:
    """The child starts on first use, so work that embeds nothing loads no model."""

    def __init__(self, name: str, version: int = 2) -> None:
        self.name = name
        self._version = version
        self._child: tuple[Any, Any] | None = None

    def _ensure_started(self) -> Connection:
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            parent_connection, child_connection = context.Pipe()
            process = context.Process(
                target=_serve_requests, args=(self.name, self._version, child_connection), daemon=True
            )
            process.start()
            child_connection.close()
            self._child = process, parent_connection
        return self._child[1]

    def embed_texts(self, texts: Sequence[str]) -> Vectors:
        connection = self._ensure_started()
        try:
            connection.send(list(texts))
            if not connection.poll(_TIMEOUT_SECONDS):
                raise ServiceError(
                    f"The embedder {self.name} timed out after {_TIMEOUT_SECONDS} s. Check the model hub."
                )
            reply = connection.recv()
        except EOFError, OSError:
            raise ServiceError(f"The process of the embedder {self.name} died. Check that it fits in memory.") from None
        if isinstance(reply, HiveError):
            raise reply
        return reply

    def close(self) -> None:
        if self._child is not None:
            process, connection = self._child
            connection.close()
            process.kill()
            process.join()
            self._child = None


def _serve_requests(name: str, version: int, connection: Connection) -> None:
    """Ends when the parent's end of the pipe closes, as it does when the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    from .embedding import Embedder

    with contextlib.suppress(EOFError, ConnectionError):
        try:
            embedder = Embedder(name, version=version)
        except HiveError as error:
            connection.recv()
            connection.send(error)
            return
        while True:
            connection.send(embedder.embed_texts(connection.recv()))
