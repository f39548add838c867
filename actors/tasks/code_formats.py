"""Reads the layouts of HumanEval, BigCodeBench and KodCode."""

import ast
import contextlib
from collections.abc import Collection
from typing import Any

from ...memory_hierarchy.io.tables import Table
from ...protocols.errors import InputError
from .code import CodeTask
from .settings import TaskSettings


def has_humaneval_columns(names: Collection[str], settings: TaskSettings) -> bool:
    return {"prompt", "test", "entry_point"} <= set(names)


def has_bigcodebench_columns(names: Collection[str], settings: TaskSettings) -> bool:
    return {"code_prompt", "test", "entry_point"} <= set(names)


def has_kodcode_columns(names: Collection[str], settings: TaskSettings) -> bool:
    return "question" in names and ("test_code" in names or {"test", "solution"} <= set(names))


def read_humaneval(table: Table, settings: TaskSettings) -> list[CodeTask]:
    return _read_stubs(table, settings, "prompt", "prompt", "check")


def read_bigcodebench(table: Table, settings: TaskSettings) -> list[CodeTask]:
    return _read_stubs(table, settings, settings.question_column or "instruct_prompt", "code_prompt", "unittest")


def _read_stubs(
    table: Table, settings: TaskSettings, question_column: str, stub_column: str, runner: Any
) -> list[CodeTask]:
    tasks = []
    for index, row in enumerate(table.rows):
        stub, body = table.get_text(index, stub_column), row.get("canonical_solution")
        if body and not (isinstance(body, str) and body[0].isspace()):
            raise InputError(
                f"{table.format_location(index)}: 'canonical_solution' must be an indented function body. "
                "Keep code tasks in JSON or Parquet, where indentation is safe."
            )
        tasks.append(
            CodeTask(
                question=table.get_text(index, question_column).strip(),
                tests=table.get_text(index, "test"),
                runner=runner,
                reference=stub + body if body else None,
                entry_point=table.get_text(index, "entry_point"),
                stub=stub,
                limits=settings.sandbox,
            )
        )
    return tasks


def read_kodcode(table: Table, settings: TaskSettings) -> list[CodeTask]:
    return [
        CodeTask(
            question=table.get_text(index, "question").strip() + _format_signatures(row.get("test_info")),
            tests=table.get_text(index, "test_code" if "test_code" in row else "test"),
            runner="pytest",
            reference=table.get_text(index, "solution") if row.get("solution") else None,
            limits=settings.sandbox,
        )
        for index, row in enumerate(table.rows)
    ]


def _format_signatures(test_info: Any) -> str:
    """Returns the function declarations, because the question often omits the names that the tests call."""
    if isinstance(test_info, str):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            test_info = ast.literal_eval(test_info)
    entries = test_info if isinstance(test_info, list) else []
    lines = [entry.get("function_declaration") for entry in entries if isinstance(entry, dict)]
    return "\n\nDefine:\n" + "\n".join(map(str, filter(None, lines))) if any(lines) else ""
