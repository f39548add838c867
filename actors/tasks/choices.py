"""Multiple-choice questions, and the layouts in which tables hold their options."""

import random
import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...memory_hierarchy.io.tables import JsonNumber, Table, normalize_column_name
from ...protocols.errors import InputError
from .answer_cells import parse_list
from .base import Outcome
from .matching import is_correct
from .questions import Question
from .replies import find_marked_answer, find_stated_answer, strip_reasoning

LETTERS = string.ascii_uppercase
_LIST_COLUMNS = ("choices", "options", "endings", "answer_choices", "answer_options", "candidates")
_OPTION_COLUMN = re.compile(r"(|op|option_?|choice_?|answer_?|ans_?|ending_?|sol)([a-j]|\d)")
_DISTRACTOR_COLUMN = re.compile(r"(?:distractor|incorrect_answer|wrong_answer)s?_?\d?")
_LETTER_AND_TEXT = re.compile(r"\(?([A-Za-z])\s*(?:[.):]\**\s+|-\s+)(.+)", re.DOTALL)
_LABEL_PREFIX = re.compile(r"\(?([A-Za-z])\s?[.):]\s*")


@dataclass(frozen=True, slots=True)
class ChoiceQuestion(Question):
    """`question` lists the options by letter. A reply gives the correct option's letter, its text, or both."""

    options: tuple[str, ...] = field(kw_only=True)
    answer_index: int = field(kw_only=True)

    async def step(self, action: str) -> Outcome:
        reply = strip_reasoning(action).strip()
        candidates = (reply, find_marked_answer(reply), find_stated_answer(reply))
        selected_indices = next((indices for text in candidates if text and (indices := self._find_options(text))), [])
        success = (
            self.answer_index in selected_indices if selected_indices else is_correct(reply, [self.gold], self.match)
        )
        return Outcome(reward=float(success), success=success)

    def _find_options(self, text: str) -> list[int]:
        if indices := [index for index in range(len(self.options)) if is_correct(text, [LETTERS[index]])]:
            return indices
        if indices := [index for index, option in enumerate(self.options) if is_correct(text, [option])]:
            return [index for index in indices if self.options[index] == text] or indices
        if label_match := _LETTER_AND_TEXT.fullmatch(text.strip().strip("*")):
            index = LETTERS.index(label_match[1].upper())
            option_matches = [is_correct(label_match[2].partition("\n")[0], [option]) for option in self.options]
            # The text after the letter may be an explanation, but not another option.
            if index < len(self.options) and (option_matches[index] or not any(option_matches)):
                return [index]
        return []


@dataclass(frozen=True, slots=True)
class Options:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """The options' lower-case labels in the file, if it has any."""


def make_choice_question(question: Question, options: Options, answer_index: int) -> ChoiceQuestion:
    lines = [f"{letter}. {text}" for letter, text in zip(LETTERS, options.texts, strict=False)]
    return ChoiceQuestion(
        "\n".join([question.question, *lines]),
        (lines[answer_index], LETTERS[answer_index], options.texts[answer_index]),
        question.instructions,
        question.match,
        options=options.texts,
        answer_index=answer_index,
    )


def find_option_columns(names: Sequence[str]) -> list[str]:
    """One column that holds a list of options, or one column for each option, in order."""
    if list_columns := [name for name in _LIST_COLUMNS if name in names]:
        return list_columns[:1]
    columns_by_prefix: dict[str, dict[str, str]] = {}
    for name in sorted(names):
        if parts := _OPTION_COLUMN.fullmatch(name):
            columns_by_prefix.setdefault(parts[1], {})[parts[2]] = name
    for columns in columns_by_prefix.values():
        if len(columns) > 1 and any(
            labels.startswith("".join(columns)) for labels in ("abcdefghij", string.digits, string.digits[1:])
        ):
            return list(columns.values())
    return [name for name in names if _DISTRACTOR_COLUMN.fullmatch(name)]


def read_options(row: Mapping[str, Any], columns: Sequence[str], question: Question) -> Options | None:
    """None for a row without options. Raises ValueError for a cell that cannot be read."""
    cells = [row.get(column) for column in columns]
    if columns[0] in _LIST_COLUMNS:
        options = _read_option_list(cells[0])
    elif _DISTRACTOR_COLUMN.fullmatch(columns[0]):
        texts = [question.gold, *(text for cell in cells for text in _read_texts(cell))]
        random.Random(question.question).shuffle(texts)  # Otherwise the answer would always be A.
        options = Options(tuple(texts))
    else:
        texts_by_label = {
            name[-1]: str(cell).strip() for name, cell in zip(columns, cells, strict=True) if cell not in (None, "")
        }
        options = Options(tuple(texts_by_label.values()), tuple(texts_by_label))
    if len(options.texts) > len(LETTERS):
        raise ValueError(f"has {len(options.texts)} options, and the limit is {len(LETTERS)}. Remove the column")
    return options if len(options.texts) > 1 else None


def _read_texts(cell: Any) -> list[str]:
    cells = (parse_list(cell) or [cell]) if isinstance(cell, str) else cell if isinstance(cell, list) else [cell]
    return [str(text).strip() for text in cells if text not in (None, "")]


def _read_option_list(cell: Any) -> Options:
    if isinstance(cell, str) and cell.strip() and (cell := parse_list(cell.strip())) is None:
        raise ValueError('is not a list of options. Write it as JSON, as in ["one", "other"]')
    if isinstance(cell, list) and cell and all(isinstance(option, dict) for option in cell):
        cell = {
            "text": [option.get("text", option.get("value")) for option in cell],
            "label": [option.get("label", option.get("key")) for option in cell],
        }
    labels = []
    if isinstance(cell, dict):
        fields = {normalize_column_name(name): value for name, value in cell.items() if value is not None}
        labels, cell = (fields.get("label"), fields["text"]) if "text" in fields else (list(fields), [*fields.values()])
    if not isinstance(cell := cell or [], list) or any(isinstance(text, list | dict | None) for text in cell):
        raise ValueError("must hold a flat list of options")
    texts = [str(text).strip() for text in cell]
    prefixes = [_LABEL_PREFIX.match(text) for text in texts]
    if all(prefix and prefix[1].upper() == letter for prefix, letter in zip(prefixes, LETTERS, strict=False)):
        texts = [_LABEL_PREFIX.sub("", text, count=1) for text in texts]
    has_labels = isinstance(labels, list) and len(labels) == len(texts) and None not in labels
    return Options(tuple(texts), tuple(str(label).casefold() for label in labels or ()) if has_labels else ())


type _Resolver = Callable[[str, Options], int | None]


def _find_index(values: Sequence[str], value: str) -> int | None:
    return values.index(value) if value in values else None


def _resolve_label(answer: str, options: Options) -> int | None:
    label = answer.strip("(). ").casefold()
    index = _find_index(options.labels, label)
    return _find_index(list(LETTERS[: len(options.texts)].lower()), label) if index is None else index


def _resolve_text(answer: str, options: Options) -> int | None:
    if (index := _find_index(options.texts, answer)) is not None:
        return index
    lines = (f"{letter}. {text}" for letter, text in zip(LETTERS, options.texts, strict=False))
    pairs = enumerate(zip(options.texts, lines, strict=True))
    return next((index for index, variants in pairs if is_correct(answer, variants)), None)


def _make_index_resolver(base: int) -> _Resolver:
    return lambda answer, options: _find_index(
        [str(base + index) for index in range(len(options.texts))], answer.removesuffix(".0")
    )


def resolve_answers(table: Table, column: str, rows: Mapping[int, tuple[str, Options]]) -> dict[int, int]:
    """The correct option's index per row. `rows` maps to (answer, options). One resolver must match every row."""
    resolvers = {"label": _resolve_label, "index": _make_index_resolver(0), "position": _make_index_resolver(1)}
    resolutions = {
        name: {row_index: resolve(*row) for row_index, row in rows.items()}
        for name, resolve in (resolvers | {"text": _resolve_text}).items()
    }
    complete_resolutions: dict[str, Any] = {
        name: indices for name, indices in resolutions.items() if None not in indices.values()
    }
    if not complete_resolutions:
        best_resolution = min(resolutions.values(), key=lambda indices: list(indices.values()).count(None))
        row_index = next(row_index for row_index, index in best_resolution.items() if index is None)
        raise InputError(
            f"{table.format_location(row_index)}: {column!r} is {rows[row_index][0]!r:.60}, "
            "which names none of the options. "
            "Give every row's answer in one way: as a letter, as an index, or as the option's text."
        )
    preferred_resolution = next(iter(complete_resolutions.values()))
    cell = table.rows[next(iter(rows))].get(column)
    if (
        "label" in complete_resolutions
        or complete_resolutions.get("text", preferred_resolution) == preferred_resolution
        or isinstance(cell, JsonNumber | int)
    ):
        return preferred_resolution
    if table.has_types:
        return complete_resolutions["text"]
    raise InputError(
        f"{table.source}: the numbers in {column!r} fit both the options' indices and their texts. Write letters."
    )
