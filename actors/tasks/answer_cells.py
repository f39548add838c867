"""Reads the answers in a table's cell, and detects placeholders for withheld ones."""

import ast
import contextlib
import re
import warnings
from collections.abc import Sequence
from typing import Any

from ...memory_hierarchy.io.tables import JSON_DECODER, JsonNumber, normalize_column_name

# The keys under which TriviaQA, SQuAD and verl store answers in an object, canonical answer first.
_ANSWER_FIELDS = ("value", "text", "aliases", "normalized_aliases", "normalizedaliases", "ground_truth")
_PLACEHOLDERS = frozenset({"-1", "-1.0", "-100", "?", "n/a", "na", "nan", "none", "null"})
_CLASS_INDEX = re.compile(r"-1|\d{1,6}")


def read_answers(cell: Any, is_plural: bool) -> list[str]:
    """Raises ValueError if the cell has no answer. The caller prefixes the message with the column name."""
    if isinstance(cell, bool):
        return ["yes", "true"] if cell else ["no", "false"]
    if isinstance(cell, str):
        cell = cell.strip()
        if cell and cell[0] != "[":
            return [cell]
        values = _read_listed_answers(cell, is_plural)
    elif isinstance(cell, dict):
        fields = {normalize_column_name(name): value for name, value in cell.items()}
        values = [value for name in _ANSWER_FIELDS for value in _wrap_in_list(fields.get(name))]
    else:
        values = _wrap_in_list(cell)
    if any(isinstance(value, list | dict | bytes) for value in values):
        raise ValueError("must hold text, a number, true or false, or a flat list of answers")
    # pandas writes an empty cell as NaN, the only value that is not equal to itself.
    texts = (str(value).strip() for value in values if value is not None and value == value)
    if answers := list(dict.fromkeys(filter(None, texts))):
        return answers
    raise ValueError("holds no answer. Fill it in or remove the row")


def find_withheld_answer(answers: Sequence[str], are_class_labels: bool) -> int | None:
    """The index of the first answer that is a placeholder for a withheld label."""
    distinct_answers = {answer.casefold() for answer in answers}
    if len(distinct_answers) == 1 and distinct_answers <= _PLACEHOLDERS and (are_class_labels or len(answers) > 1):
        return 0
    # -1 is a placeholder if the classes are 0, 1, 2, ..., and a real class if they are -1, 0 and 1.
    if are_class_labels and {"-1", "2"} <= distinct_answers and all(map(_CLASS_INDEX.fullmatch, distinct_answers)):
        return answers.index("-1")
    return None


def parse_list(text: str) -> Any:
    """Parses a list or dict from JSON or a Python repr. Returns None for any other text."""
    value = None
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        try:
            value = JSON_DECODER.decode(text)
        except ValueError:
            # The repr comparison rejects NumPy's ['a' 'b'], which literal_eval parses as ['ab'].
            with warnings.catch_warnings(action="ignore"):
                if len(text) < 100_000 and repr(literal := ast.literal_eval(text)) == text:
                    value = literal
    return value if isinstance(value, list | dict) else None


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_listed_answers(text: str, is_plural: bool) -> list[Any]:
    values = parse_list(text)
    if not is_plural:
        # Here the list may itself be the answer.
        are_aliases = values and all(isinstance(value, str) and not isinstance(value, JsonNumber) for value in values)
        return [*values, text] if are_aliases else [text]
    if text and values is None:
        raise ValueError('starts like a list but is not one. Write it as JSON, as in ["one", "other"]')
    return values or []
