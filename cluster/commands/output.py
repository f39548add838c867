"""Options and output helpers that all commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.progress import Progress

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value on standard output.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. Repeatable.")
]
LimitOption = Annotated[int | None, typer.Option(min=1, help="Use a seeded sample of this many tasks.")]
DirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")]


def create_console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    # Markup and emoji codes are disabled, so that user text is printed verbatim.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_result(as_json: bool, value: Any, render: Callable[[], RenderableType]) -> None:
    """Prints a command's result: `value` as JSON if `as_json`, and otherwise the result of `render`."""
    if as_json:
        print(json.dumps(value))
    else:
        create_console().print(render(), crop=False)


def create_progress_bars() -> Progress:
    """Progress bars on standard error. A task's `note` field, if any, follows its bar."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, Task, TextColumn, TimeElapsedColumn
    from rich.table import Column
    from rich.text import Text

    class NoteColumn(TextColumn):
        def render(self, task: Task) -> Text:
            return Text(task.fields.get("note", ""))

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=10),
        MofNCompleteColumn(table_column=Column(no_wrap=True)),
        TimeElapsedColumn(table_column=Column(no_wrap=True)),
        NoteColumn("", table_column=Column()),
        console=create_console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
    )
