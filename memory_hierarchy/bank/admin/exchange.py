"""Export to JSON Lines, and import from them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, compress, groupby
from operator import attrgetter
from pathlib import Path

import numpy as np

from ....protocols import codec
from ....protocols.changes import Vectors
from ....protocols.errors import InputError
from ..manifest import Manifest, are_probes_equal
from ..rows import EntryRow
from .contents import (
    ADMIN_BATCH_SIZE,
    BankReader,
    BankWriter,
    EmbedFunction,
    ProgressCallback,
    RemovedEntry,
)
from .distribution import recover_and_read_manifest
from .lines import (
    EXPORT_FORMAT,
    EndLine,
    EntryLine,
    ExportLine,
    GrantLine,
    HeaderLine,
    RecordLine,
    RemovedLine,
    make_line_error,
    read_lines,
)
from .logs import open_local_logs
from .nodes import SINGLE_NODE, OtherNodes
from .rebuilding import derive_manifest, rebuild_bank
from .snapshots import open_snapshot


@dataclass(frozen=True, slots=True)
class ExportFile:
    """An export file in which every line has been validated."""

    path: Path
    embedder: str
    dimensions: int
    entry_count: int
    probe: str
    embedding_version: int
    has_vectors: bool


@dataclass(slots=True)
class ImportResult:
    added: int = 0
    skipped: int = 0
    """Entries that were already stored, forgotten or expired."""
    forgotten: int = 0
    """Stored entries that were deleted because the file marks them as forgotten."""
    records: int = 0
    grants: int = 0


def export_bank(
    folder: Path, namespace: str | None = None, *, vectors: bool = False, nodes: OtherNodes = SINGLE_NODE
) -> Iterator[str]:
    """The lines of an export of one namespace, or of all. The bank may be running."""
    manifest = recover_and_read_manifest(Path(folder), nodes)
    with open_snapshot(Path(folder), manifest, nodes, namespace) as reader:
        for line in _generate_lines(manifest, reader, vectors):
            yield line.model_dump_json(exclude={"msgpack", "vector"} - _get_set_optional_fields(line))


def _get_set_optional_fields(line: ExportLine) -> set[str]:
    return {name for name in ("msgpack", "vector") if getattr(line, name, None) is not None}


def _generate_lines(manifest: Manifest, reader: BankReader, include_vectors: bool) -> Iterator[ExportLine]:
    yield HeaderLine(
        format=EXPORT_FORMAT,
        embedder=manifest.embedder,
        dimensions=manifest.dimensions,
        probe=manifest.probe,
        embedding_version=manifest.embedding_version,
    )
    for subject, namespace, right in reader.list_grants():
        yield GrantLine(subject=subject, namespace=namespace, right=right)
    for removed_entry in reader.iter_removed_entries():
        yield RemovedLine(
            id=removed_entry.id,
            namespace=removed_entry.namespace,
            forgotten=removed_entry.is_forgotten,
            derived_from=removed_entry.derived_from,
        )
    for address, packed in reader.iter_records():
        yield RecordLine.from_record(*address, packed)
    for entry, vector in reader.iter_entries():
        yield EntryLine.from_entry(entry, vector if include_vectors else None)
    yield EndLine()


def check_export(path: Path) -> ExportFile:
    """Reads the whole file, so that a bad line is found before anything is written."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. An import reads it twice, so save it to a file first.")
    lines = read_lines(path)
    _, header = next(lines)
    assert isinstance(header, HeaderLine)
    entry_count, has_vectors = 0, False
    for line_number, line in lines:
        try:
            if isinstance(line, EntryLine):
                entry_count += 1
                has_vectors |= line.vector is not None
                _check_entry(line, header.dimensions)
            elif isinstance(line, RecordLine):
                line.pack_value()
            elif isinstance(line, GrantLine):
                line.to_grant()
        except (InputError, *codec.DECODE_ERRORS) as error:
            raise make_line_error(path, line_number, str(error) or "The value is not msgpack") from None
    return ExportFile(
        path, header.embedder, header.dimensions, entry_count, header.probe, header.embedding_version, has_vectors
    )


def _check_entry(line: EntryLine, dimensions: int) -> None:
    EntryRow.from_entry(line.to_entry())
    if line.vector is not None:
        vector = line.decode_vector().astype(np.float64)
        if len(vector) != dimensions or not abs(vector @ vector - 1) < 0.01:
            raise InputError(f"The vector is not a unit vector of {dimensions} dimensions")


def import_bank(
    source: Path | ExportFile,
    folder: Path,
    embed: EmbedFunction,
    *,
    namespace: str | None = None,
    rights: bool | None = None,
    advance: ProgressCallback = lambda count: None,
    nodes: OtherNodes = SINGLE_NODE,
) -> ImportResult:
    """Merges an export into a stopped bank. If it is interrupted, repeating the call adds the rest.

    `embed` is called only for new entries without a vector from the bank's embedder. If `rights` is None, grants are
    imported only into a bank that has never been written to: an old file must not undo a revocation.
    """
    export = source if isinstance(source, ExportFile) else check_export(source)
    manifest = recover_and_read_manifest(Path(folder), nodes)
    fields = "embedder", "dimensions", "embedding_version"
    can_reuse_vectors = attrgetter(*fields)(export) == attrgetter(*fields)(manifest) and are_probes_equal(
        export.probe, manifest.probe
    )
    import_result = ImportResult()
    with _open_writer(Path(folder), manifest, nodes) as writer:
        rights = writer.is_new if rights is None else rights
        for line_type, line_group in groupby((line for _, line in read_lines(export.path)), type):
            # All the grants go in one transaction, since after it the bank is no longer new.
            for batch in (
                [list(line_group)] if line_type is GrantLine else batched(line_group, ADMIN_BATCH_SIZE, strict=False)
            ):
                lines = [
                    line for line in batch if namespace is None or getattr(line, "namespace", "") in (namespace, "")
                ]
                if rights and (grants := [line.to_grant() for line in lines if isinstance(line, GrantLine)]):
                    writer.set_grants(grants)
                    import_result.grants += len(grants)
                _merge_lines(
                    writer,
                    lines,
                    lambda entry_lines: _load_or_embed_vectors(entry_lines, embed, manifest, can_reuse_vectors),
                    import_result,
                )
                advance(len(batch) if line_type is EntryLine else 0)
        import_result.forgotten += writer.propagate_forgets()
    return import_result


@contextlib.contextmanager
def _open_writer(directory: Path, manifest: Manifest, nodes: OtherNodes) -> Iterator[BankWriter]:
    """A writer needs every log on this node, so a bank on several nodes is rebuilt here."""
    if nodes.locate_shards(directory, manifest):
        with rebuild_bank(directory, manifest, derive_manifest(manifest), nodes) as writer:
            yield writer
    else:
        with open_local_logs(directory, manifest) as logs:
            yield BankWriter(logs)


def _merge_lines(
    writer: BankWriter,
    lines: Sequence[ExportLine],
    get_vectors: Callable[[list[EntryLine]], Vectors],
    import_result: ImportResult,
) -> None:
    removed_lines = [line for line in lines if isinstance(line, RemovedLine)]
    import_result.forgotten += writer.add_removed_entries(
        [RemovedEntry(line.id, line.namespace, line.forgotten, line.derived_from) for line in removed_lines]
    )
    record_lines = [line for line in lines if isinstance(line, RecordLine)]
    import_result.records += writer.add_records(
        [((line.namespace, line.task, line.key), line.pack_value()) for line in record_lines]
    )
    entry_lines = [line for line in lines if isinstance(line, EntryLine)]
    new_lines = list(compress(entry_lines, writer.are_ids_new([line.id for line in entry_lines])))
    added_count = writer.add_entries(
        [EntryRow.from_entry(line.to_entry()) for line in new_lines], get_vectors(new_lines)
    )
    import_result.added += added_count
    import_result.skipped += len(entry_lines) - added_count


def _load_or_embed_vectors(
    lines: Sequence[EntryLine], embed: EmbedFunction, manifest: Manifest, can_reuse_vectors: bool
) -> Vectors:
    vectors = np.empty((len(lines), manifest.dimensions), np.float32)
    missing_rows = []
    for row, line in enumerate(lines):
        if can_reuse_vectors and line.vector is not None:
            vectors[row] = line.decode_vector()
        else:
            missing_rows.append(row)
    if missing_rows:
        new_vectors = embed([lines[row].key for row in missing_rows])
        if new_vectors.shape[1] != manifest.dimensions or not np.isfinite(new_vectors).all():
            raise InputError(
                f"embed must return finite vectors of {manifest.dimensions} dimensions. Use {manifest.embedder}."
            )
        vectors[missing_rows] = new_vectors
    return vectors
