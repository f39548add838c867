"""Loads tasks from a user-specified source."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...memory_hierarchy.io.tables import HUB_PREFIX, Table, read_table
from ...memory_hierarchy.plugins import resolve_plugin
from ...protocols.errors import InputError
from . import code_formats, search
from .base import Task
from .builtin import builtin_tasks
from .builtin_tickets import generate_tickets
from .question_tables import has_question_columns, read_questions
from .questions import Question
from .settings import TaskSettings

BUILTIN_PREFIX = "builtin:"
BUILTIN_TEST_SOURCES = {"builtin:train": "builtin:test", "builtin:tickets-train": "builtin:tickets-test"}

Loader = Callable[[str, TaskSettings], Sequence[Task]]


@dataclass(frozen=True, slots=True)
class _Layout:
    """A task format with one task per table row."""

    has_columns: Callable[[Collection[str], TaskSettings], bool]
    read: Callable[[Table, TaskSettings], Sequence[Task]]

    def __call__(self, source: str, settings: TaskSettings) -> Sequence[Task]:
        return self.read(read_table(source, lambda names: self.has_columns(names, settings)), settings)


def _load_auto(source: str, settings: TaskSettings) -> Sequence[Task]:
    path = Path(source).expanduser()
    if path.suffix.lower() == ".pddl" or os.path.isdir(path):
        return _load_pddl(source, settings)
    # Setting answer_column implies the questions layout.
    layouts = [kind for kind in KINDS.values() if isinstance(kind, _Layout) and not settings.answer_column]
    layouts.append(_QUESTIONS)
    table = read_table(source, lambda names: any(layout.has_columns(names, settings) for layout in layouts))
    layout = next((layout for layout in layouts if layout.has_columns(table.rows[0], settings)), _QUESTIONS)
    return layout.read(table, settings)


def _load_pddl(source: str, settings: TaskSettings) -> Sequence[Task]:
    from .pddl_files import load_pddl  # Its parser is slow to import.

    return load_pddl(source, settings)


_QUESTIONS = _Layout(has_question_columns, read_questions)

# `auto` tries the layouts in this order.
KINDS: dict[str, Loader] = {
    "auto": _load_auto,
    "bigcodebench": _Layout(code_formats.has_bigcodebench_columns, code_formats.read_bigcodebench),
    "humaneval": _Layout(code_formats.has_humaneval_columns, code_formats.read_humaneval),
    "kodcode": _Layout(code_formats.has_kodcode_columns, code_formats.read_kodcode),
    "questions": _QUESTIONS,
    "pddl": _load_pddl,
}


def load_tasks(source: str | Path, settings: TaskSettings | None = None) -> list[Task]:
    """One task per row or problem, in order. `source` is a path, `hf:NAME[:CONFIG]:SPLIT` or `builtin:SPLIT`."""
    source, settings = str(source), settings or TaskSettings()
    loader = resolve_plugin(settings.kind, KINDS, "task kind")
    if not callable(loader):
        raise InputError(f"tasks.kind {settings.kind!r} must name a function of (source, settings).")
    if source.startswith(BUILTIN_PREFIX) and settings.kind in KINDS:
        name = source.removeprefix(BUILTIN_PREFIX)
        split = name.removeprefix("tickets-")
        tasks: list[Task] = [
            replace(task, match=settings.match, instructions=settings.instructions or "")
            for task in (builtin_tasks(split) if split == name else generate_tickets(split))
        ]
    else:
        tasks = list(loader(source, settings) or ())
    if not tasks or not all(hasattr(tasks[0], name) for name in ("id", "question", "instructions", "gold", "start")):
        raise InputError(
            f"tasks.kind {settings.kind!r} returned no tasks for {source}. "
            "It must return objects with id, question, instructions, gold and start(), such as Question."
        )
    return _add_search(tasks, settings.corpus, settings.max_steps) if settings.corpus else tasks


def _add_search(tasks: list[Task], corpus: str, max_steps: int | None) -> list[Task]:
    if not corpus.startswith(HUB_PREFIX):
        corpus = str(Path(corpus).expanduser().absolute())  # Workers may have another working directory.
    search.open_corpus(corpus)  # Fail on an invalid corpus now, not in the middle of a run.
    steps = max_steps or search.DEFAULT_MAX_STEPS
    return [search.SearchQuestion(task, corpus, steps) if isinstance(task, Question) else task for task in tasks]


def resolve_source_path(source: str) -> str:
    """The absolute path of a local source, so that a saved config is independent of the working directory."""
    return str(Path(source).resolve()) if os.path.exists(source) else source
