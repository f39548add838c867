"""Progress bars and score tables for the commands that run agents."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .output import create_progress_bars

if TYPE_CHECKING:
    from rich.table import Table

    from ..storage.metrics_log import Status, StatusCallback


@contextmanager
def display_progress() -> Iterator[StatusCallback]:
    """Shows one progress bar per stage on a terminal, and otherwise prints a line at each 10% of a stage."""
    with create_progress_bars() as progress_bars:
        bar_ids, last_deciles = {}, {}
        startup_bar_id = progress_bars.add_task("Starting", total=1)

        def update_progress(status: Status) -> None:
            if not bar_ids:
                progress_bars.update(startup_bar_id, completed=1)
            if status.stage not in bar_ids:
                bar_ids[status.stage] = progress_bars.add_task(status.stage)
            progress_bars.update(bar_ids[status.stage], completed=status.done, total=status.total, note=status.note)
            decile = 10 * status.done // max(1, status.total)
            if not progress_bars.console.is_terminal and last_deciles.get(status.stage) != decile:
                last_deciles[status.stage] = decile
                progress_bars.console.print(f"{status.stage}: {status.done}/{status.total} {status.note}".rstrip())

        try:
            yield update_progress
        finally:
            if not bar_ids:
                progress_bars.remove_task(startup_bar_id)


def build_score_table(rows: Mapping[str, Mapping[str, Any]]) -> Table:
    from rich import box
    from rich.table import Table

    first_row = next(iter(rows.values()))
    ungradable_note = f", and {first_row['ungradable']} that cannot be graded here" if first_row["ungradable"] else ""
    caption = f"{first_row['tasks']} tasks{ungradable_note}. The last four are tokens per task."
    if truncation_notes := [f"{row['truncated']} with {name}" for name, row in rows.items() if row["truncated"]]:
        caption += f" Wrong after a reply reached sampling.max_new_tokens: {'; '.join(truncation_notes)}."
    table = Table(box=box.SIMPLE_HEAD, caption=caption)
    table.add_column("Memory", overflow="fold")
    token_kinds = ("prompt", "reply", "composer", "design")
    for heading in ("Accuracy", "95%", *map(str.capitalize, token_kinds)):
        table.add_column(heading, justify="right", no_wrap=True)
    table.padding = (0, 0, 0, 1)
    for name, row in rows.items():
        low, high = row["interval"]
        tokens = (f"{row[f'{kind}_tokens'] / row['tasks']:.0f}" for kind in token_kinds)
        table.add_row(name, f"{row['accuracy']:.1%}", f"{100 * low:.0f}-{100 * high:.0f}", *tokens)
    return table
