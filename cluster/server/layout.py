"""Converts a framework's conversation to the message layout of the built-in teams, which the composer trained on."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

from ...protocols.generation import Message
from .errors import make_invalid_value_error
from .requests import ChatMessage

_SPEAKERS: dict[str, Literal["system", "user", "assistant"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}


def read_conversation(messages: Sequence[ChatMessage]) -> tuple[str, tuple[Message, ...]]:
    """Returns the task and the messages for the model.

    Frameworks send other agents' replies as extra messages: AutoGen as named users, LangGraph as the assistant.
    Messages after the last one from the task's author are appended to it, as `name: text` paragraphs.
    """
    user_messages = [message for message in messages if message.role == "user"]
    if not user_messages:
        raise make_invalid_value_error(
            "messages", "The conversation has no user message. Add one that states the task."
        )
    last_author_index = max(
        index for index, m in enumerate(messages) if m.role == "user" and m.name == user_messages[0].name
    )
    # A trailing system message keeps its role and moves before the user turn to which the latents are appended.
    trailing_messages = messages[last_author_index + 1 :]
    leading_messages = [
        *messages[:last_author_index],
        *(m for m in trailing_messages if _SPEAKERS[m.role] == "system"),
        messages[last_author_index],
    ]
    turns = [Message(_SPEAKERS[m.role], m.text) for m in leading_messages]
    turns += [
        Message("user", f"{m.name or m.role}: {m.text}") for m in trailing_messages if _SPEAKERS[m.role] != "system"
    ]
    merged_messages = (
        Message(speaker_messages[0].speaker, "\n\n".join(message.text for message in speaker_messages))
        for speaker_messages in (
            list(speaker_messages) for _, speaker_messages in groupby(turns, lambda message: message.speaker)
        )
    )
    return user_messages[0].text.strip(), tuple(merged_messages)
