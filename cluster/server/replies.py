"""Generates a request's choices on an engine, and formats them as a chat completion or a stream of chunks."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from ...actors.engine_actor import EngineActor
from ...actors.runtime.concurrency import cancel_and_wait, gather_or_cancel
from ...actors.turn_executor import Briefing, complete_turn
from ...protocols.episode_records import Spoken
from ...protocols.errors import HiveError, ServiceError
from ...protocols.generation import Completion, Sampling
from .errors import to_api_error
from .requests import ChatRequest

_MIN_LOGPROB = -9999.0
"""JSON cannot represent negative infinity."""

Json = dict[str, Any]


class ResponseBuilder:
    """All choices start immediately. `close` cancels the unfinished ones, which frees their engine slots."""

    def __init__(
        self,
        request: ChatRequest,
        engine: EngineActor,
        briefing: Briefing,
        samplings: Sequence[Sampling],
        fingerprint: str,
        on_finished: Callable[[Spoken], None],
    ) -> None:
        self._request = request
        self._engine = engine
        self._on_finished = on_finished
        self._id = f"chatcmpl-{uuid.uuid4().hex}"
        self._common_fields = {
            "id": self._id,
            "created": int(time.time()),
            "model": request.model,
            "system_fingerprint": fingerprint,
        }
        self._stream_ids = [f"{self._id}-{index}" if request.stream else "" for index in range(len(samplings))]
        self._choice_futures = [
            asyncio.ensure_future(complete_turn(engine, briefing, sampling, stream_id))
            for sampling, stream_id in zip(samplings, self._stream_ids, strict=True)
        ]
        self._progress_futures: dict[int, asyncio.Future[Completion]] = {}

    async def close(self) -> None:
        await cancel_and_wait((*self._choice_futures, *self._progress_futures.values()))

    async def build_response(self) -> Json:
        completions = [result.completion for result in await asyncio.gather(*self._choice_futures)]
        logprobs = await gather_or_cancel(self._build_logprobs(completion, 0) for completion in completions)
        choices = []
        for index, completion in enumerate(completions):
            self._on_finished(self._choice_futures[index].result())
            message = {"role": "assistant", "content": completion.text, "refusal": None}
            choices.append(_build_choice(index, logprobs[index], completion.stop_reason, message=message))
        return self._common_fields | {"object": "chat.completion", "choices": choices, "usage": self._build_usage()}

    async def start_stream(self) -> AsyncIterator[str]:
        """Waits for the first token, so that a request that the engine rejects still gets an HTTP error status."""
        self._progress_futures = {index: self._watch_progress(index) for index in range(len(self._choice_futures))}
        return self._generate_events(await self._wait_for_updates())

    async def _generate_events(self, updates: dict[int, Completion]) -> AsyncIterator[str]:
        sent_completions: dict[int, Completion] = {}
        try:
            while updates:
                chunks = []
                for index, completion in updates.items():
                    chunks += await self._build_chunks(index, sent_completions.get(index), completion)
                    sent_completions[index] = completion
                    if completion.stop_reason:
                        self._on_finished(self._choice_futures[index].result())
                yield "".join(map(_format_event, chunks))
                updates = await self._wait_for_updates()
            if self._request.stream_options.include_usage:
                yield _format_event(self._build_chunk() | {"usage": self._build_usage()})
        except HiveError as error:
            yield _format_event(to_api_error(error).to_json())
        yield "data: [DONE]\n\n"

    async def _wait_for_updates(self) -> dict[int, Completion]:
        """Returns the choices that advanced or finished. A slow client gets fewer, longer chunks, with no backlog."""
        if not self._progress_futures:
            return {}
        futures = (*self._progress_futures.values(), *(self._choice_futures[index] for index in self._progress_futures))
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        updates = {}
        for index, progress_future in list(self._progress_futures.items()):
            if self._choice_futures[index].done():
                updates[index] = self._choice_futures[index].result().completion
                self._progress_futures.pop(index).cancel()
            elif progress_future.done():
                updates[index] = progress_future.result()
                self._progress_futures[index] = self._watch_progress(index)
        return updates

    def _watch_progress(self, index: int) -> asyncio.Future[Completion]:
        return asyncio.ensure_future(self._engine.wait_for_partial_completion(self._stream_ids[index]))

    async def _build_chunks(self, index: int, previous: Completion | None, current: Completion) -> list[Json]:
        sent_text, sent_token_count = (previous.text, len(previous.reply_ids)) if previous else ("", 0)
        if not current.text.startswith(sent_text) or len(current.reply_ids) < sent_token_count:
            raise ServiceError("The engine restarted during this reply. Send the request again.")
        choices = [] if previous else [_build_choice(index, delta={"role": "assistant", "content": ""})]
        logprobs = await self._build_logprobs(current, sent_token_count)
        if len(current.text) > len(sent_text) or logprobs:
            choices.append(_build_choice(index, logprobs, delta={"content": current.text[len(sent_text) :]}))
        if current.stop_reason:
            choices.append(_build_choice(index, None, current.stop_reason, delta={}))
        return [self._build_chunk(choice) for choice in choices]

    def _build_chunk(self, *choices: Json) -> Json:
        return self._common_fields | {"object": "chat.completion.chunk", "choices": choices}

    async def _build_logprobs(self, completion: Completion, start: int) -> Json | None:
        """Returns the log-probabilities of the tokens from `start` on, excluding the stop token."""
        if not self._request.logprobs:
            return None
        ids = completion.reply_ids[start:]
        alternatives = completion.alternatives[start:] or [()] * len(ids)
        decoded_tokens = await self._engine.detokenize_ids(
            {*ids, *(id for top_tokens in alternatives for id, _ in top_tokens)}
        )

        def build_entry(id: int, logprob: float) -> Json:
            text = decoded_tokens[id].text
            is_valid_utf8 = "\N{REPLACEMENT CHARACTER}" not in text
            return {
                "token": text,
                "logprob": max(logprob, _MIN_LOGPROB),
                "bytes": [*text.encode()] if is_valid_utf8 else None,
            }

        content = [
            build_entry(id, logprob) | {"top_logprobs": [build_entry(*alternative) for alternative in top_tokens]}
            for id, logprob, top_tokens in zip(ids, completion.logprobs[start:], alternatives, strict=True)
        ]
        ends_with_stop_token = completion.stop_reason == "stop" and ids and decoded_tokens[ids[-1]].is_stop_token
        return {"content": content[:-1] if ends_with_stop_token else content, "refusal": None}

    def _build_usage(self) -> Json:
        completions = [choice.result().completion for choice in self._choice_futures]
        prompt = completions[0].prompt
        prompt_token_count = len(prompt.token_ids) + (prompt.latents.count if prompt.latents else 0)
        completion_token_count = sum(len(completion.reply_ids) for completion in completions)
        return {
            "prompt_tokens": prompt_token_count,
            "completion_tokens": completion_token_count,
            "total_tokens": prompt_token_count + completion_token_count,
        }


def _build_choice(index: int, logprobs: Json | None = None, finish_reason: str | None = None, **content: Json) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _format_event(value: Json) -> str:
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"
