"""`latenthive bank`. It never uses Redis, and uses Ray only for a run directory with `cluster.ray_address`."""

import contextlib
import dataclasses
import functools
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ...protocols.errors import InputError
from .output import DirectoryArgument, JsonFlag, SetOption, create_progress_bars, print_result

app = typer.Typer(help="Manage a run directory's bank.", no_args_is_help=True, rich_markup_mode=None)

NamespaceOption = Annotated[str | None, typer.Option("--namespace", help="By default, memory.namespace.")]
NamespaceFilterOption = Annotated[str | None, typer.Option("--namespace", help="Only this namespace. By default, all.")]
SubjectArgument = Annotated[str, typer.Argument(help="everyone, agent:NAME, role:NAME or team:NAME.")]
RightsOption = Annotated[str, typer.Option(help="Some of read, cite, write and act, joined by commas.")]
_ALL_RIGHTS = "read,cite,write,act"


@app.command("add")
def add_demonstrations(
    directory: DirectoryArgument,
    tasks: Annotated[str, typer.Argument(metavar="F", help="A file of tasks with their answers.")],
    namespace: NamespaceOption = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Store tasks' gold answers as demonstrations. Creates DIR if it does not exist."""
    from ...actors.tasks.demonstrations import make_demonstrations
    from ...actors.tasks.loading import load_tasks, resolve_source_path
    from ..storage.bank_admin import BankAdmin
    from ..storage.run_directory import RunDirectory

    # A later `run` on a new directory trains on this file, and not on the built-in task.
    default_overrides = (
        []
        if RunDirectory(directory).exists
        else [f"run.tasks=[{json.dumps(resolve_source_path(tasks), ensure_ascii=False)}]"]
    )
    bank = BankAdmin(directory, [*default_overrides, *(overrides or ())], create=True)
    loaded_tasks = load_tasks(tasks, bank.config.tasks)
    trajectories = make_demonstrations(loaded_tasks)
    if not trajectories:
        raise InputError(f"No task in {tasks} has a gold answer. Use `latenthive run --set memory.fill=runs`.")
    with bank, create_progress_bars() as progress_bars:
        bar_id = progress_bars.add_task("Adding", total=len(trajectories))
        added_count, total_count, evicted_count = bank.add_demonstrations(
            trajectories, namespace, lambda count: progress_bars.advance(bar_id, count)
        )
    unanswered_count = len(loaded_tasks) - len(trajectories)
    result = {
        "added": added_count,
        "skipped": len(trajectories) - added_count,
        "without_answer": unanswered_count,
        "trajectories": total_count,
    }
    result["evicted"] = evicted_count
    notes = [f"Added {added_count:,} of {len(loaded_tasks):,} tasks; the namespace holds {total_count:,} trajectories."]
    notes += [f"{len(trajectories) - added_count:,} were there already, or have been forgotten."] * (
        added_count < len(trajectories)
    )
    notes += [f"{unanswered_count:,} have no gold answer."] * (unanswered_count > 0)
    notes += [f"{evicted_count:,} entries were evicted, as bank.capacity requires."] * (evicted_count > 0)
    print_result(as_json, result, lambda: " ".join(notes))


@app.command("search")
def search_entries(
    directory: DirectoryArgument,
    query: Annotated[str, typer.Argument(help="A task, in words.")],
    k: Annotated[int, typer.Option(help="How many entries to show.")] = 5,
    namespace: NamespaceOption = None,
    shelf: Annotated[str, typer.Option(help="successes, failures, or a memory design's own.")] = "successes",
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the entries nearest to a query."""
    from ..storage.bank_admin import BankAdmin

    with BankAdmin(directory, overrides) as bank:
        hits = bank.search(query, k, namespace, shelf)
    rows = [
        {
            "id": hit.entry.id,
            "task": hit.entry.key,
            "score": hit.score,
            "answer": hit.entry.trajectory.answer if hit.entry.trajectory else hit.entry.text,
            "namespace": hit.entry.namespace,
            "provenance": dataclasses.asdict(hit.entry.provenance),
        }
        for hit in hits
    ]
    lines = (
        f"{row['score']:.3f}  {row['id']}\n  {_truncate_line(row['task'])}\n  -> {_truncate_line(row['answer'])}"
        for row in rows
    )
    print_result(as_json, rows, lambda: "\n".join(lines) or "Nothing is on this shelf of this namespace.")


@app.command("forget")
def forget_entry(
    directory: DirectoryArgument,
    id: Annotated[str, typer.Argument(help="An entry's id, as a search shows it.")],
    namespace: NamespaceFilterOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Permanently remove an entry, its revisions and the reflections derived from them."""
    from ..storage.bank_admin import BankAdmin

    with BankAdmin(directory) as bank:
        removal = bank.forget(id, namespace)
    result = {"id": id, "removed": removal.removed_count, "ids": sorted(removal.ids)}
    print_result(
        as_json,
        result,
        lambda: f"Forgot {id}. Entries removed, revisions and reflections included: {removal.removed_count:,}.",
    )


@app.command("stats")
def show_stats(
    directory: DirectoryArgument, namespace: NamespaceFilterOption = None, as_json: JsonFlag = False
) -> None:
    """Count the entries, and list the rights."""
    from ..storage.bank_admin import BankAdmin

    with BankAdmin(directory) as bank:
        counts, grants = bank.read_stats(namespace)
        manifest = bank.load_manifest()
    result: dict[str, Any] = {"trajectories": counts.trajectory_count, "entries": counts.entry_count}
    result |= {"searchable": counts.searchable_count, "evicted": counts.evicted_count}
    result |= {"namespaces": counts.namespaces, "shelves": counts.shelves}
    result |= {"shards": manifest.shards, "embedder": manifest.embedder, "dimensions": manifest.dimensions}
    grant_lines = [f"{subject} may {right} in {grant_namespace}" for subject, grant_namespace, right in grants]
    display_values = {
        name: ", ".join(f"{key} ({count:,})" for key, count in value.items()) if isinstance(value, dict) else value
        for name, value in result.items()
    }
    result["grants"] = [
        {"subject": subject, "namespace": grant_namespace, "right": right} for subject, grant_namespace, right in grants
    ]
    print_result(
        as_json,
        result,
        lambda: "\n".join([*(f"{name:14}{value}" for name, value in display_values.items()), *grant_lines]),
    )


@app.command("export")
def export_entries(
    directory: DirectoryArgument,
    out: Annotated[Path | None, typer.Option(help="The file to write. By default, standard output.")] = None,
    namespace: NamespaceFilterOption = None,
    vectors: Annotated[
        bool, typer.Option("--vectors", help="Include embeddings, so an import needs no model.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the bank as JSON Lines; with --json and no --out, as one array. It may be in use."""
    from ...memory_hierarchy.io.durable import replace_atomically
    from ..storage.bank_admin import BankAdmin

    if out is not None and (not out.parent.is_dir() or (out.exists() and not out.is_file())):
        raise InputError(f"Cannot write {out}. Name a plain file in an existing directory.")
    as_array, line_count = as_json and out is None, 0
    with (
        BankAdmin(directory) as bank,
        contextlib.nullcontext(sys.stdout.buffer) if out is None else replace_atomically(out.resolve()) as file,
    ):
        for line_count, line in enumerate(bank.export_lines(namespace, vectors), 1):
            separator = ("[" if line_count == 1 else ",") if as_array else ""
            file.write(f"{separator}{line}\n".encode())
        file.write(b"]\n" if as_array else b"")
        file.flush()
    if out is not None:
        print_result(as_json, {"file": str(out), "lines": line_count}, lambda: f"Wrote {line_count:,} lines to {out}.")


@app.command("import")
def import_entries(
    directory: DirectoryArgument,
    file: Annotated[Path, typer.Argument(metavar="F", help="A file that `bank export` wrote.")],
    namespace: NamespaceFilterOption = None,
    rights: Annotated[
        bool | None, typer.Option("--rights/--no-rights", help="Take the file's grants. By default, only if new.")
    ] = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Merge an export into the bank. Creates DIR if it does not exist."""
    from ...memory_hierarchy.bank.admin import check_export
    from ..storage.bank_admin import BankAdmin
    from ..storage.run_directory import RunDirectory

    checked_export = check_export(file)
    embedder = f"memory.embedder={json.dumps(checked_export.embedder, ensure_ascii=False)}"
    default_overrides = [] if RunDirectory(directory).exists else [embedder]
    with (
        BankAdmin(directory, [*default_overrides, *(overrides or ())], create=True) as bank,
        create_progress_bars() as progress_bars,
    ):
        bar_id = progress_bars.add_task("Importing", total=checked_export.entry_count)
        import_counts = bank.import_entries(
            checked_export, namespace, rights, lambda count: progress_bars.advance(bar_id, count)
        )
    print_result(
        as_json,
        dataclasses.asdict(import_counts),
        lambda: (
            f"Entries: {import_counts.added:,} added, {import_counts.skipped:,} skipped, "
            f"{import_counts.forgotten:,} forgotten as the file says. "
            f"Records: {import_counts.records:,}. Grants: {import_counts.grants:,}."
        ),
    )


@app.command("backup")
def back_up_bank(
    directory: DirectoryArgument,
    target: Annotated[Path, typer.Argument(metavar="BACKUP", help="A new directory.")],
    as_json: JsonFlag = False,
) -> None:
    """Save the bank and the config, with checksums. The bank may be in use."""
    from ..storage.bank_admin import BankAdmin

    with BankAdmin(directory) as bank:
        manifest = bank.back_up(target)
    print_result(
        as_json, {"backup": str(target), "shards": manifest.shards}, lambda: f"Backed up the bank to {target}."
    )


@app.command("restore")
def restore_bank(
    directory: DirectoryArgument,
    source: Annotated[Path, typer.Argument(metavar="BACKUP", help="A directory that `bank backup` created.")],
    replace: Annotated[bool, typer.Option("--replace", help="Discard the entries that DIR holds now.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Restore a backup. Creates DIR if needed. DIR's forgotten entries and revoked rights stay removed."""
    from ..storage.bank_admin import BankAdmin

    total_count = BankAdmin.restore(directory, source, replace)
    print_result(as_json, {"entries": total_count}, lambda: f"Restored {total_count:,} entries from {source}.")


@app.command("reshard")
def reshard_bank(
    directory: DirectoryArgument,
    shards: Annotated[int, typer.Argument(metavar="N", help="The new number of shards.")],
    out: Annotated[
        Path | None, typer.Option(help="Write a resharded copy to this new run directory. DIR may be in use.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Redistribute the bank over N shards."""
    from ..storage.bank_admin import BankAdmin

    with BankAdmin(directory) as bank, create_progress_bars() as progress_bars:
        bar_id = progress_bars.add_task("Resharding", total=bank.read_stats(None)[0].entry_count)
        advance = functools.partial(progress_bars.advance, bar_id)
        total_count = bank.reshard(shards, advance) if out is None else bank.copy_resharded(out, shards, advance)
    print_result(
        as_json, {"shards": shards, "entries": total_count}, lambda: f"Shards: {shards}. Entries: {total_count:,}."
    )


@app.command("reembed")
def reembed_bank(
    directory: DirectoryArgument,
    embedder: Annotated[str | None, typer.Argument(help="The new embedder. By default, memory.embedder.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Embed every entry again. The config, the rights and the composer are unchanged."""
    from ..storage.bank_admin import BankAdmin

    with (
        BankAdmin(directory, {"memory.embedder": embedder} if embedder else None) as bank,
        create_progress_bars() as progress_bars,
    ):
        bar_id = progress_bars.add_task("Embedding", total=bank.read_stats(None)[0].entry_count)
        total_count = bank.reembed(lambda count: progress_bars.advance(bar_id, count))
    name = bank.config.memory.embedder
    print_result(
        as_json, {"embedder": name, "entries": total_count}, lambda: f"Embedded {total_count:,} entries with {name}."
    )


@app.command("grant")
def grant_rights(
    directory: DirectoryArgument,
    subject: SubjectArgument,
    namespace: NamespaceOption = None,
    rights: RightsOption = _ALL_RIGHTS,
    as_json: JsonFlag = False,
) -> None:
    """Grant rights in a namespace."""
    _change_rights(directory, subject, namespace, rights, as_json, is_grant=True)


@app.command("revoke")
def revoke_rights(
    directory: DirectoryArgument,
    subject: SubjectArgument,
    namespace: NamespaceOption = None,
    rights: RightsOption = _ALL_RIGHTS,
    as_json: JsonFlag = False,
) -> None:
    """Revoke rights that were granted to this subject."""
    _change_rights(directory, subject, namespace, rights, as_json, is_grant=False)


def _change_rights(
    directory: Path, subject: str, namespace: str | None, rights: str, as_json: bool, is_grant: bool
) -> None:
    from ..storage.bank_admin import BankAdmin

    right_names: list[Any] = [right.strip() for right in rights.split(",")]
    with BankAdmin(directory) as bank:
        grants = bank.change_rights(subject, namespace, right_names, is_grant)
    rights_by_subject: dict[str, list[str]] = {}
    for grantee, _, right in grants:
        rights_by_subject.setdefault(grantee, []).append(right)
    # Show all subjects, since a subject can still have a right through a role, a team or `everyone`.
    lines = (f"{grantee}: {', '.join(subject_rights)}" for grantee, subject_rights in rights_by_subject.items())
    print_result(
        as_json, {"rights": rights_by_subject}, lambda: "\n".join(lines) or "Nobody holds a right in this namespace."
    )


def _truncate_line(text: str, limit: int = 200) -> str:
    """Returns `text` as one line of at most `limit` characters, without terminal control characters."""
    line = "".join(c if c.isprintable() else " " for c in " ".join(text[: 10 * limit].split()))
    return line if len(line) <= limit else f"{line[:limit]}..."
