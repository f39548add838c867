"""Table rows that contain a conversation instead of a question."""

from dataclasses import dataclass
from typing import Any

from .answer_cells import parse_list

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


@dataclass(frozen=True, slots=True)
class Conversation:
    instructions: str
    question: str
    """The last user message, after a transcript of any earlier turns."""
    reply: str | None
    """The assistant message that ends the conversation, if one does."""


def read_conversation(cell: Any) -> Conversation | None:
    """None if the cell is not a list of messages. Raises ValueError for a message that is not text."""
    messages = parse_list(cell) if isinstance(cell, str) and cell.startswith("[") else cell
    if not (isinstance(messages, list) and messages):
        return None
    if not all(isinstance(message, dict) and ("role" in message or "from" in message) for message in messages):
        return None
    turns = [_read_message(message) for message in messages]
    instructions = "\n".join(text for role, text in turns if role == "system")
    turns = [turn for turn in turns if turn[0] != "system"]
    reply = turns.pop()[1] if turns and turns[-1][0] == "assistant" else None
    question = turns[0][1] if len(turns) == 1 else "\n\n".join(f"{role}: {text}" for role, text in turns)
    return Conversation(instructions, question, reply)


def _read_message(message: dict[str, Any]) -> tuple[str, str]:
    role = str(message.get("role") or message.get("from")).lower()
    content = message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") is not None for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"has a message with role={role} whose content is not text. Remove the row")
    return _ROLES.get(role, role), content.strip()
