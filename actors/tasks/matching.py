"""Decides whether a reply is one of a question's answers."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from .numbers import find_last_number, parse_number
from .replies import find_marked_answer, find_stated_answer, strip_reasoning

MatchMode = Literal["exact", "contains"]

_YES_OR_NO = frozenset({"yes", "no", "true", "false"})
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"))
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_PUNCTUATION = re.compile(
    r"""(?P<meaningful>
        (?<=\d)[-.,:/](?=\d)              # 1.5, 1/2, 10:30
      | (?<![\w-])-+(?=[$€£.]?\w)         # -5, -x, --all
      | (?<=\de)-(?=\d)                   # 1e-5
      | (?<![\w.])\.(?=\d)                # .5
      | (?<=\d)%
      | (?<=\b[a-z])\#                    # C#
    ) | [^\w\s] | _""",
    re.VERBOSE,
)

_WRAPPER = re.compile(
    r"""```\w*\n (?P<fenced>.+) ```
      | (?P<mark>\*{1,3}|`{1,3}|\${1,2}|["']) (?P<quoted>(?:(?!(?P=mark)).)+) (?P=mark)
      | \\[(\[] (?P<math>.+) \\[)\]]
      | \\(?:text|textbf|mathrm)\{ (?P<text>[^{}]+) \}
      | \( (?P<bracketed>[\w\s]+) \)""",
    re.VERBOSE | re.DOTALL,
)
_MAX_WRAPPERS = 4
_LATEX_LAYOUT = re.compile(r"\\left\b|\\right\b|\\[,!; ]|\\(?=[$%])|(?<=\\)[dt](?=frac)")
_EMPHASIS = re.compile(r"(?<![\w*)])\*\*(?=\w)([^*\n]{1,200})\*\*(?![\w*(])")
_OPERATOR = re.compile(r"[=<>^*+\\{}\[\]|]|\w\(|(?<!\S)/|(?<=[\d)])!")
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\d_a-z\u0370-\u03ff]")
_SYMBOL = re.compile(r"(?<!\d)[-/:]|[-/:](?!\d)|[(,]\s?[-\d]|\b[a-z][!']")
_TOKEN = re.compile(r"\d+(?:\.\d+)?|[^\W\d]+|\S")
_QUOTES = str.maketrans(dict.fromkeys('"\u2018\u2019\u201c\u201d', "'"))


def _replace_punctuation(match: re.Match[str]) -> str:
    character = match[0]
    if match["meaningful"]:
        return character
    if character in ".'\u2019":  # U.S.A., O'Neil
        return " " if match.string[match.end() : match.end() + 1].isdigit() else ""
    # Keep symbols (C++, $) and combining vowels.
    return " " if character == "`" or unicodedata.category(character)[0] == "P" else character


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold()).translate(_DASHES)


def normalize_answer(text: str) -> str:
    """Removes case, spacing and punctuation, except punctuation that affects a number's value.

    Text that is all punctuation is preserved, so the result is empty only for blank text.
    """
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), _fold_case(text))
    return " ".join(_PUNCTUATION.sub(_replace_punctuation, text).split() or text.split())


def is_correct(reply: str, answers: Sequence[str], match: MatchMode = "exact") -> bool:
    if not any("</think>" in answer or "<think>" in answer for answer in answers):
        reply = strip_reasoning(reply)
    if not reply.strip():
        return False
    marked_answer = find_marked_answer(reply)
    for answer in answers:
        final_answer = find_marked_answer(answer)
        if final_answer is not None:
            if _are_equal(marked_answer or _find_final_answer(reply, final_answer), final_answer):
                return True
        elif _are_equal(reply, answer) or (marked_answer and _are_equal(marked_answer, answer)):
            return True
    if match == "exact":
        return False
    line = reply.strip().partition("\n")[0]
    return any(
        _are_equal(line, answer) or _contains_answer(line, find_marked_answer(answer) or answer) for answer in answers
    )


def _find_final_answer(reply: str, expected: str) -> str:
    """For a gold answer with a worked solution, the reply may state its result in a sentence, without a marker."""
    stated_answer = find_stated_answer(reply) or reply
    is_prose = (
        parse_number(_strip_wrappers(stated_answer)) is None
        and _WORD.search(stated_answer)
        and "\\" not in stated_answer
    )
    return (is_prose and parse_number(_strip_wrappers(expected)) and find_last_number(stated_answer)) or stated_answer


def _are_equal(reply: str, answer: str) -> bool:
    reply, answer = _strip_wrappers(reply), _strip_wrappers(answer)
    if (expected := parse_number(answer)) and (actual := parse_number(reply)):
        return actual.matches(expected)
    if _is_expression(reply) or _is_expression(answer):
        return _TOKEN.findall(reply) == _TOKEN.findall(answer)
    return normalize_answer(reply) == normalize_answer(answer)


@lru_cache(maxsize=256)
def _strip_wrappers(text: str) -> str:
    """Lower-cases `text` and strips surrounding emphasis, quotes, LaTeX delimiters and a final period."""
    text = _LATEX_LAYOUT.sub("", _fold_case(text).translate(_QUOTES)).replace("{,}", ",")
    for _ in range(_MAX_WRAPPERS):
        text = text.strip().rstrip(".;。 ") or text.strip()
        if not (wrapper_match := _WRAPPER.fullmatch(text)):
            break
        text = wrapper_match[wrapper_match.lastgroup or 0]
    return _EMPHASIS.sub(r"\1", text)


def _is_expression(text: str) -> bool:
    """Whether the text is mathematics or code, in which every symbol is significant."""
    return bool(_OPERATOR.search(text) or (_SYMBOL.search(text) and not _WORD.search(text)))


def _contains_answer(line: str, answer: str) -> bool:
    # "no" is a substring of "unknown", and "." of most sentences.
    if normalize_answer(answer) in _YES_OR_NO or not any(map(str.isalnum, answer)):
        return False
    line, answer = (" ".join(_fold_case(text).replace("_", " ").split()) for text in (line, answer))
    # A number must match as a whole: 5 does not match in 15, -5 or 5.5.
    lookbehind = r"(?<![\d.])(?<!\d,)(?<!(?<!\w)-)" if answer[0].isdigit() else r"(?<!\d)"
    lookahead = r"(?![.,]?\d)" if answer[-1].isdigit() else ""
    return answer in line and re.search(lookbehind + re.escape(answer) + lookahead, line) is not None
