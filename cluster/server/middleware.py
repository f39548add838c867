"""Middleware that checks each request's API key, the server load and the body size, and cancels on disconnect."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...actors.runtime.concurrency import cancel_and_wait
from .errors import ApiError
from .keys import ApiKeyRegistry
from .settings import ServeSettings

BODY_TIMEOUT_SECONDS = 30


class ReplyLimiter:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.active_reply_count = 0

    @contextmanager
    def reserve_replies(self, reply_count: int) -> Iterator[None]:
        if self.active_reply_count + reply_count > self.limit:
            raise ApiError(429, "overloaded", f"The server has reached serve.max_replies={self.limit}. Retry later.")
        self.active_reply_count += reply_count
        try:
            yield
        finally:
            self.active_reply_count -= reply_count


class RequestMiddleware:
    """Puts `key`, `body` and `stack` in the request's state. `stack` is closed when the response ends."""

    def __init__(self, app: ASGIApp, keys: ApiKeyRegistry, limiter: ReplyLimiter, settings: ServeSettings) -> None:
        self._app = app
        self._keys = keys
        self._limiter = limiter
        self._max_bytes = settings.max_request_kb << 10

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        async with AsyncExitStack() as stack:
            try:
                key = self._keys.find_key(headers.get("authorization", ""))
                if key is None:
                    raise ApiError(401, "invalid_api_key", "Wrong or missing key. Send `Authorization: Bearer KEY`.")
                self._check_body_size(int(headers.get("content-length", 0)))
                stack.enter_context(self._limiter.reserve_replies(1))
                body = await self._read_body(receive)
            except ApiError as error:
                return await error.to_response()(scope, receive, send)
            if body is None:
                return
            scope["state"] = {"key": key, "body": body, "stack": stack}

            async def send_response(message: Message) -> None:
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    await stack.aclose()  # Release the slot first: the client may send its next request immediately.
                await send(message)

            # After the body is read, receive() returns only on disconnect or at the end of the response.
            response_task, disconnect_task = map(
                asyncio.ensure_future, (self._app(scope, _wait_forever, send_response), receive())
            )
            try:
                await asyncio.wait((response_task, disconnect_task), return_when=asyncio.FIRST_COMPLETED)
                if response_task.done():
                    response_task.result()
            finally:
                await cancel_and_wait((response_task, disconnect_task))

    async def _read_body(self, receive: Receive) -> bytes | None:
        """Returns None if the client disconnected."""
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_body_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise ApiError(
                408, "timeout", f"Reading the body timed out after {BODY_TIMEOUT_SECONDS} s. Retry the request."
            ) from None
        return None

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._max_bytes:
            limit = f"serve.max_request_kb={self._max_bytes >> 10}"
            raise ApiError(413, "request_too_large", f"The body is larger than {limit}. Shorten it.")


async def _wait_forever() -> Message:
    return await asyncio.get_running_loop().create_future()
