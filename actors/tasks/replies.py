"""Finds the part of a reply, or of a worked solution, that states its answer."""

import re

_REASONING_END = re.compile(r"^[ \t]*</think>|</think>[ \t]*$", re.MULTILINE | re.IGNORECASE)
_HASH_MARKER = re.compile(r"(?:\A|\s)####[ \t]*([^\n#][^\n]*)\Z")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_ANSWER_PHRASE = re.compile(r"\banswer(?:\s+is\b\s*:?|[*\s]*:)[*\s]*(?:option\s+)?", re.IGNORECASE)


def strip_reasoning(reply: str) -> str:
    """What follows the `<think>` block. A reply that ends inside that block has no answer."""
    if reply.lstrip()[:7].lower() == "<think>":
        parts = re.split("</think>", reply, flags=re.IGNORECASE)
        return parts[-1] if len(parts) > 1 else ""
    # Some chat templates open the block themselves.
    return _REASONING_END.split(reply)[-1] if "```" in reply else re.split("(?i)</think>", reply)[-1]


def find_marked_answer(text: str) -> str | None:
    r"""What follows `####` on the last line, or else the content of the last `\boxed{}`."""
    if marker_match := _HASH_MARKER.search(text.rstrip().rpartition("\n")[2]):
        return marker_match[1]
    if not (starts := [box.end() for box in _BOX.finditer(text)]):
        return None
    depth = 1
    for brace in _BRACE.finditer(text, starts[-1]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[starts[-1] : brace.start()]
    return None


def find_stated_answer(text: str) -> str | None:
    """The rest of the line after the last "Answer:" or "answer is"."""
    parts = _ANSWER_PHRASE.split(text)
    return parts[-1].partition("\n")[0] if len(parts) > 1 else None
