"""The `latenthive` command."""

import io
import os
import sys
import traceback

import typer

from ..protocols.errors import HiveError, InputError
from .commands import bank, check, collect, config, evaluate, node, report, rollback, run, score, serve, study

EXIT_BAD_INPUT, EXIT_SERVICE_FAILED = 2, 3

app = typer.Typer(
    help="Latent memory for teams of frozen language-model agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS = {
    "run": run.run_pipeline,
    "eval": evaluate.evaluate_run,
    "collect": collect.collect_rollouts,
    "score": score.score_answers,
    "check": check.check_history_file,
    "study": study.run_study_command,
    "report": report.generate_report,
    "serve": serve.serve_endpoint,
    "rollback": rollback.roll_back_composer,
    "config": config.print_config,
    "node": node.start_node,
}
for name, command in COMMANDS.items():
    app.command(name)(command)
app.add_typer(bank.app, name="bank")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Output is often redirected to a file, and all files are UTF-8.
    try:
        app()
    except (HiveError, OSError) as error:
        notes = getattr(error, "__notes__", []) if os.environ.get("LATENTHIVE_DEBUG") else []
        print(f"error: {error}", *notes, sep="\n", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_SERVICE_FAILED)
    except Exception:
        traceback.print_exc()
        sys.exit(EXIT_SERVICE_FAILED)  # Python's default exit code, 1, is reserved for a failed check.
