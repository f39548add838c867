"""The backend that steps this package's `Engine` on a thread, batching all concurrent requests."""

import asyncio
import functools
import gc
import itertools
import os
from typing import TYPE_CHECKING

from ...memory_hierarchy.batching import resolve_future
from ...memory_hierarchy.model_settings import ModelSettings
from ...protocols.errors import HiveError, ServiceError
from ...protocols.generation import Completion, Prompt, Sampling
from ..engine.settings import EngineSettings
from ..runtime.cpu_allocation import ModelThread
from ..runtime.malloc_tuning import trim_heap
from .base import ChatTokenizer, ProgressCallback

if TYPE_CHECKING:
    from ..engine.engine import Engine, EngineStats

_EXIT_DELAY_SECONDS = 0.5
"""Lets the callers' errors be sent before the process exits."""


class NativeBackend:
    def __init__(self, model: ModelSettings, settings: EngineSettings) -> None:
        self._thread = ModelThread()
        from ..engine.engine import Engine  # Imports torch, which must follow ModelThread's OpenMP settings.

        self._build = functools.partial(Engine, model, settings)
        self._instance: Engine | None = self._build()
        self.tokenizer: ChatTokenizer = self._instance.chat
        self.warning = self._instance.warning
        trim_heap()
        self._request_ids = itertools.count()
        self._pending_requests: dict[int, tuple[Prompt, Sampling, str]] = {}
        self._running_ids: set[int] = set()
        self._result_futures: dict[int, asyncio.Future[Completion]] = {}
        self._progress_callbacks: dict[int, ProgressCallback] = {}
        self._step_task: asyncio.Task[None] | None = None

    @property
    def _engine(self) -> Engine:
        if self._instance is None:
            raise ServiceError("The engine is restarting after a failure. Try again.")
        return self._instance

    async def generate_completion(
        self, prompt: Prompt, sampling: Sampling, cache_salt: str, on_progress: ProgressCallback | None = None
    ) -> Completion:
        request_id = next(self._request_ids)
        self._pending_requests[request_id] = prompt, sampling, cache_salt
        self._result_futures[request_id] = asyncio.get_running_loop().create_future()
        if on_progress:
            self._progress_callbacks[request_id] = on_progress
        if self._step_task is None or self._step_task.done():
            self._step_task = asyncio.create_task(self._step_while_busy())
        try:
            return await self._result_futures[request_id]
        finally:
            del self._result_futures[request_id]
            self._pending_requests.pop(request_id, None)
            self._progress_callbacks.pop(request_id, None)

    def get_stats(self) -> EngineStats:
        return self._engine.stats()

    async def _step_while_busy(self) -> None:
        # The engine is mutated only here, between steps.
        while self._update_requests():
            try:
                step_result = await self._thread.run(self._engine.step, self._thread.core_count, stay_busy=True)
            except Exception as error:
                # Only its text is kept: the traceback refers to the engine, which must be freed before it is rebuilt.
                step_result = f"{type(error).__name__}: {error}"
            if isinstance(step_result, str):
                await self._rebuild_engine(step_result)
                continue
            for request_id, completion in step_result:
                self._running_ids.remove(request_id)
                if request_id in self._result_futures:
                    resolve_future(self._result_futures[request_id], completion)
            self._report_progress()
        self._thread.release_cores()

    async def _rebuild_engine(self, cause: str) -> None:
        for request_id in self._running_ids & self._result_futures.keys():
            resolve_future(self._result_futures[request_id], ServiceError(f"The engine failed: {cause}"))
        self._running_ids.clear()
        self._instance = None
        gc.collect()
        try:
            self._instance = await self._thread.run(self._build)
        except Exception as error:
            # A CUDA error can leave the process unusable. Ray starts a new one.
            for future in self._result_futures.values():
                resolve_future(future, ServiceError(f"The engine failed ({cause}), and could not be rebuilt: {error}"))
            asyncio.get_running_loop().call_later(_EXIT_DELAY_SECONDS, os._exit, 1)

    def _report_progress(self) -> None:
        for request_id, on_progress in self._progress_callbacks.items():
            if request_id in self._running_ids and (partial_completion := self._engine.peek(request_id)).reply_ids:
                on_progress(partial_completion)

    def _update_requests(self) -> bool:
        """Cancels requests that have no caller and adds pending ones. Returns whether any request is running."""
        for request_id in self._running_ids - self._result_futures.keys():
            self._engine.cancel(request_id)
            self._running_ids.remove(request_id)
        for request_id, request in self._pending_requests.items():
            try:
                self._engine.add(request_id, *request)
                self._running_ids.add(request_id)
            except HiveError as error:
                resolve_future(self._result_futures[request_id], error)
        self._pending_requests.clear()
        return bool(self._running_ids)
