"""The one implementation of a turn: a memory read through the design, then generation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..memory_hierarchy.designs.base import Design, DesignContext, MemoryRequest, Remembered
from ..memory_hierarchy.designs.retrieval import retrieve_candidates
from ..memory_hierarchy.designs.settings import MemorySettings
from ..memory_hierarchy.memory import Session
from ..memory_hierarchy.revisions import RepeatPolicy
from ..protocols.episode_records import Spoken
from ..protocols.generation import Message, Prompt, Sampling
from ..protocols.latents import ComposerVersion, Latents
from ..protocols.reads import Retrieval
from ..protocols.trajectories import Trajectory
from ..protocols.versions import CausalToken
from .engine_actor import EngineActor

CAPTION = "\n\nMemory:"
"""Ends the user's turn when latents follow, unless they are a draft, whose learned frame has that function."""
_EXCHANGE_SPEAKERS = ("user", "assistant")


@dataclass(frozen=True, slots=True)
class Briefing:
    """A turn's input, with the retrieved memory inserted."""

    messages: tuple[Message, ...]
    latents: Latents | None
    retrieval: Retrieval | None
    token: CausalToken
    design_tokens: int
    cache_salt: str = ""
    """The tenant of the turn, which isolates the engine's prefix cache."""


@dataclass(slots=True)
class TurnExecutor:
    """Serves one call of one agent."""

    session: Session
    design: Design
    settings: MemorySettings
    engine: EngineActor
    composer_version: ComposerVersion | None = None
    on_repeat: RepeatPolicy = "update"
    design_tokens: int = 0
    """Prompt and reply tokens of the design's own model calls so far."""

    async def run_turn(self, request: MemoryRequest, messages: Sequence[Message], sampling: Sampling) -> Spoken:
        return await complete_turn(self.engine, await self.prepare_turn(request, messages), sampling)

    async def prepare_turn(self, request: MemoryRequest, messages: Sequence[Message]) -> Briefing:
        read_result, session = await self.design.read(self._make_design_context(), request), self.session
        if read_result.latents and not read_result.latents.count:
            read_result = replace(read_result, latents=None)
        messages, latents = insert_memory(messages, read_result), read_result.latents
        return Briefing(
            messages, latents, read_result.retrieval, session.token, self.design_tokens, session.principal.tenant
        )

    async def retrieve_candidates(self, request: MemoryRequest) -> Retrieval:
        return await retrieve_candidates(self.session, self.settings, request)

    async def store_trajectory(self, trajectory: Trajectory, sources: Sequence[str]) -> None:
        await self.design.write(self._make_design_context(), trajectory, sources)

    def _make_design_context(self) -> DesignContext:
        return DesignContext(self.session, self.settings, self._generate_text, self.composer_version, self.on_repeat)

    async def _generate_text(self, messages: Sequence[Message], max_new_tokens: int) -> str:
        tenant = self.session.principal.tenant
        completion = await self.engine.generate(messages, None, Sampling(max_new_tokens), "", tenant)
        self.design_tokens += len(completion.prompt.token_ids) + len(completion.reply_ids)
        return completion.text


async def complete_turn(engine: EngineActor, briefing: Briefing, sampling: Sampling, stream_id: str = "") -> Spoken:
    """With `stream_id`, the engine's `wait_for_partial_completion` follows the reply."""
    completion = await engine.generate(briefing.messages, briefing.latents, sampling, stream_id, briefing.cache_salt)
    if briefing.latents:  # The engine does not send them back.
        prompt = Prompt(completion.prompt.token_ids, briefing.latents, completion.prompt.latents_at)
        completion = replace(completion, prompt=prompt)
    return Spoken(completion, briefing.retrieval, briefing.token, briefing.design_tokens, sampling)


def insert_memory(messages: Sequence[Message], read_result: Remembered) -> tuple[Message, ...]:
    """Inserts exchanges after the system prompt, and the note and caption before and after the last user message."""
    has_caption = read_result.latents and read_result.latents.composer_input.draft is None
    turns = append_caption(messages) if has_caption else tuple(messages)
    if read_result.note:
        turns = _edit_last_user_message(turns, lambda text: f"{read_result.note}\n\n{text}")
    exchange_messages = [
        Message(speaker, text)
        for pair in read_result.exchanges
        for speaker, text in zip(_EXCHANGE_SPEAKERS, pair, strict=True)
    ]
    insert_index = next((index for index, message in enumerate(turns) if message.speaker != "system"), len(turns))
    return (*turns[:insert_index], *exchange_messages, *turns[insert_index:])


def append_caption(messages: Sequence[Message]) -> tuple[Message, ...]:
    return _edit_last_user_message(tuple(messages), lambda text: text + CAPTION)


def _edit_last_user_message(messages: tuple[Message, ...], edit: Callable[[str], str]) -> tuple[Message, ...]:
    for index in reversed(range(len(messages))):
        if messages[index].speaker == "user":
            return (*messages[:index], Message("user", edit(messages[index].text)), *messages[index + 1 :])
    return messages
