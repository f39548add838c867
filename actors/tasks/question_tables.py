"""Finds the questions, their context and their answers in a table."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...memory_hierarchy.io.tables import Table, normalize_column_name
from ...protocols.errors import InputError
from .answer_cells import find_withheld_answer, read_answers
from .chat_rows import CONVERSATION_COLUMNS, Conversation, read_conversation
from .choices import Options, find_option_columns, make_choice_question, read_options, resolve_answers
from .questions import Question
from .settings import TaskSettings


@dataclass(frozen=True, slots=True)
class _ColumnSpec:
    setting: str
    preferred_names: tuple[str, ...]
    """Names that identify the column unambiguously, in priority order."""
    fallback_names: tuple[str, ...]
    """Names that are used only if the table has exactly one of them."""
    name_pairs: tuple[tuple[str, str], ...] = ()
    """The first name of a pair counts as preferred if the table also has the second."""

    def find_candidates(self, names: Collection[str], settings: TaskSettings) -> list[str]:
        if configured_name := getattr(settings, self.setting):
            return [normalize_column_name(configured_name)] if normalize_column_name(configured_name) in names else []
        preferred_names = [name for name in self.preferred_names if name in names]
        preferred_names += [first for first, second in self.name_pairs if first in names and second in names]
        return preferred_names[:1] or [name for name in self.fallback_names if name in names]

    def find_column(self, table: Table, settings: TaskSettings, excluded: Collection[str] = ()) -> str:
        candidates = self.find_candidates([name for name in table.rows[0] if name not in excluded], settings)
        if len(candidates) == 1:
            return candidates[0]
        description = self.setting.replace("_", " ")
        configured_name = getattr(settings, self.setting)
        problem = f"no column {configured_name!r}" if configured_name else f"no {description}"
        if candidates:
            problem = f"more than one possible {description} ({', '.join(candidates)})"
        names = ", ".join(name[:40] for name in list(table.rows[0])[:30] if name) or "none"
        raise InputError(
            f"{table.source} has {problem}. Its columns are: {names}. Name one with --set tasks.{self.setting}=NAME."
        )


# Common names of the context columns in published data sets.
_CONTEXT_COLUMNS = ("instruction", "context", "passage", "paragraph", "article", "story", "document", "premise")
_CONTEXT_COLUMNS += ("sentence1", "question1", "sentence")
_INPUT_COLUMNS = ("input",)
"""Appended after the question; the other context columns precede it."""
_SYSTEM_COLUMNS = ("system", "system_prompt")
_QUESTION = _ColumnSpec(
    "question_column",
    ("question", "questions", "question_text", "question_stem"),
    (
        *("query", "prompt", "input", "text", "problem", "instruction", "task", "sentence", "utterance", "q"),
        *("ctx", "goal", *CONVERSATION_COLUMNS),
    ),
    (("instruction", "input"), ("hypothesis", "premise"), ("sentence2", "sentence1"), ("question2", "question1")),
)
_ALIAS_COLUMNS = ("possible_answers", "golden_answers", "answers")
_CLASS_COLUMNS = ("label", "category", "intent", "class")
_ANSWER = _ColumnSpec(
    "answer_column",
    (*_ALIAS_COLUMNS, "answer", "correct_answer", "gold_answer", "ground_truth", "gold", "target", "label_text"),
    ("output", "response", "completion", "solution", "expected", *_CLASS_COLUMNS, "a", "reward_model"),
)
_CHOICE_ANSWER = _ColumnSpec(
    "answer_column",
    (
        *("answerkey", "answer_key", "answer_index", "answer_idx", "correct_option", "correct_index", "cop"),
        *(*_ANSWER.preferred_names, "correct", "label"),
    ),
    _ANSWER.fallback_names,
)


@dataclass(frozen=True, slots=True)
class _Layout:
    question: str
    answer: str
    """Equal to `question` where a conversation ends in its answer."""
    context: Sequence[str]
    options: Sequence[str]


def has_question_columns(names: Collection[str], settings: TaskSettings) -> bool:
    answer = _CHOICE_ANSWER if find_option_columns(list(names)) else _ANSWER
    questions = _QUESTION.find_candidates(names, settings)
    return bool(questions and (answer.find_candidates(names, settings) or questions[0] in CONVERSATION_COLUMNS))


def read_questions(table: Table, settings: TaskSettings) -> list[Question]:
    layout = _find_layout(table, settings)
    questions: list[Question] = []
    choices: dict[int, tuple[str, Options]] = {}
    for index, row in enumerate(table.rows):
        questions.append(question := _read_question(table, index, layout, settings))
        try:
            if layout.options and (options := read_options(row, layout.options, question)):
                choices[index] = question.gold, options
        except ValueError as error:
            raise InputError(f"{table.format_location(index)}: {layout.options[0]!r} {error}.") from None
    index = find_withheld_answer([question.gold for question in questions], layout.answer in _CLASS_COLUMNS)
    if index is not None and not settings.answer_column:
        raise InputError(
            f"{table.format_location(index)}: {layout.answer!r} is {questions[index].gold}, "
            "which marks a withheld label. "
            "Use a labelled split, or remove such rows. If it is a real answer, pass "
            f"--set tasks.answer_column={layout.answer}."
        )
    for index, answer_index in resolve_answers(table, layout.answer, choices).items() if choices else ():
        questions[index] = make_choice_question(questions[index], choices[index][1], answer_index)
    return questions


def _find_layout(table: Table, settings: TaskSettings) -> _Layout:
    names, question = list(table.rows[0]), _QUESTION.find_column(table, settings)
    reserved_names = {question, normalize_column_name(settings.answer_column or "")}
    options = find_option_columns([name for name in names if name not in reserved_names])
    answer_column = _CHOICE_ANSWER if options else _ANSWER
    if question in CONVERSATION_COLUMNS and not (settings.answer_column or set(_ANSWER.preferred_names) & set(names)):
        answer = "reward_model" if "reward_model" in names else question
    elif (answer := answer_column.find_column(table, settings, options)) == question:
        raise InputError(f"{table.source}: {answer!r} cannot hold both the questions and the answers.")
    if settings.context_columns is None:
        context = [name for name in (*_CONTEXT_COLUMNS, *_INPUT_COLUMNS) if name not in (question, answer)]
    else:
        context = list(map(normalize_column_name, settings.context_columns))
        if missing_columns := [name for name in context if name not in names]:
            raise InputError(f"{table.source} has no column {missing_columns[0]!r}. Correct tasks.context_columns.")
    return _Layout(question, answer, context, options)


def _read_question(table: Table, index: int, layout: _Layout, settings: TaskSettings) -> Question:
    row, column = table.rows[index], layout.question
    try:
        conversation = read_conversation(row.get(column)) or Conversation(
            "", table.get_text(index, column).strip(), None
        )
        if not conversation.question:
            raise ValueError("has no user message. Add one or remove the row")
        column = layout.answer
        answer_conversation = conversation if column == layout.question else read_conversation(row.get(column))
        cell = answer_conversation.reply if answer_conversation else row.get(column)
        answers = read_answers(cell, column in _ALIAS_COLUMNS)
    except ValueError as error:
        raise InputError(f"{table.format_location(index)}: {column!r} {error}.") from None
    instructions = settings.instructions
    if instructions is None:
        system = [conversation.instructions, *(_join_text(row.get(name)) for name in _SYSTEM_COLUMNS)]
        instructions = "\n".join(filter(None, [*system, "Answer yes or no." * isinstance(cell, bool)]))
    return Question(_add_context(conversation.question, row, layout.context), answers, instructions, settings.match)


def _add_context(question: str, row: Mapping[str, Any], columns: Sequence[str]) -> str:
    prefixes, suffixes = [], []
    for column in columns:
        if column in row and (text := _join_text(row[column])) and text not in question:
            (suffixes if column in _INPUT_COLUMNS else prefixes).append(text)
    return "\n\n".join([*prefixes, question, *suffixes])


def _join_text(cell: Any) -> str:
    return "\n".join(filter(None, _flatten_text(cell)))


def _flatten_text(cell: Any) -> Iterator[str]:
    """A context may be a list of passages, or an object of titles and sentences."""
    pending = [cell]
    while pending:
        match value := pending.pop():
            case dict():
                pending += reversed(value.values())
            case list():
                pending += reversed(value)
            case _ if value is not None and value == value:  # NaN is an empty cell.
                yield str(value).strip()
