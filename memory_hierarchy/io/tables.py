"""Reads rows from CSV, TSV, JSON, JSON Lines (plain, gzip or Zstandard), Parquet and hub data sets."""

import csv
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from compression import zstd
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...protocols.errors import InputError

MAX_BYTES = 512 << 20
"""The maximum size of one file, after decompression."""
MAX_ROWS = 2_000_000
MAX_COLUMNS = 1_000
MAX_NESTING = 1_000
MAX_TITLE_LINES = 20
"""The maximum number of lines before the header."""
SEPARATORS = ",\t;|"
HUB_PREFIX = "hf:"
DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": zstd.open}

IsHeader = Callable[[Collection[str]], bool]
"""Returns whether these are the column names that the caller expects."""


class JsonNumber(str):
    """A JSON number as its source text, so that the answer 1.50 is shown to agents as 1.50."""

    __slots__ = ()


JSON_DECODER = json.JSONDecoder(parse_float=JsonNumber, parse_int=JsonNumber, parse_constant=lambda _: None)


@dataclass(frozen=True, slots=True)
class Table:
    source: str
    rows: list[dict[str, Any]]
    """Never empty. Keys are normalized by `normalize_column_name`."""
    row_numbers: list[int]
    unit: str
    """The unit of `row_numbers`: "line" or "row"."""
    has_types: bool = True
    """Whether numbers and strings are distinct types. False for delimited text."""

    def format_location(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.row_numbers[index]}"

    def get_text(self, index: int, column: str) -> str:
        """A cell that must hold some text."""
        cell = self.rows[index].get(column)
        if not isinstance(cell, str) or not cell.strip():
            raise InputError(f"{self.format_location(index)}: {column!r} holds no text. Fill it in or remove the row.")
        return cell


@lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    """`Possible Answers`, `possible-answers` and `possible_answers` name one column."""
    return "_".join(name.casefold().replace("-", " ").split())


def read_table(source: str, is_header: IsHeader) -> Table:
    """Reads a file by its extension, or `hf:NAME[:CONFIG]:SPLIT`.

    `is_header` finds the header and the separator of delimited text. Where no line satisfies it, the likeliest
    header is used, so that the caller can say which columns it found.
    """
    if source.startswith(HUB_PREFIX):
        return _build_table(source, "row", enumerate(_read_hub_records(source), 1))
    path = Path(source).expanduser()
    if not os.path.exists(path):
        raise InputError(f"{source} does not exist. Check the path; a hub data set is written hf:owner/name:split.")
    suffix = (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()
    if suffix == ".parquet":
        return _build_table(source, "row", enumerate(_read_parquet_records(path), 1))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _parse_json_table(source, read_text(path), is_header)
    if suffix in (".csv", ".tsv", ".txt"):
        return _parse_delimited_table(source, read_text(path), is_header)
    raise InputError(f"{source} is not a .csv, .tsv, .json or .jsonl file (or .gz or .zst of one), nor .parquet.")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The file as UTF-8 text, decompressed if its name says so, with every line ending as a newline."""
    data = bytearray()
    try:
        with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            while chunk := file.read(1 << 20):
                data += chunk
                if len(data) > max_bytes:
                    raise InputError(f"{path} holds more than {max_bytes >> 20} MB of text. Use a part of it.")
        text = data.decode("utf-8-sig")
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save the file as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _build_table(source: str, unit: str, records: Iterable[tuple[int, Any]], is_normalized: bool = False) -> Table:
    rows, row_numbers = [], []
    for row_number, record in records:
        if len(rows) == MAX_ROWS:
            raise InputError(f"{source} has more than {MAX_ROWS:,} rows. Use a part of it.")
        if not is_normalized:
            if not isinstance(record, dict):
                raise InputError(f"{source}, {unit} {row_number}: expected an object with named fields, as in {{...}}.")
            record, field_count = {normalize_column_name(name): value for name, value in record.items()}, len(record)
            if len(record) < field_count:
                raise InputError(
                    f"{source}, {unit} {row_number}: two fields differ only in case or spacing. Rename one."
                )
        rows.append(record)
        row_numbers.append(row_number)
    if not rows:
        raise InputError(f"{source} has no rows.")
    return Table(source, rows, row_numbers, unit)


def _parse_delimited_table(source: str, text: str, is_header: IsHeader) -> Table:
    header_index, separator, names = _find_header(text, is_header)
    if not is_header(names):
        # Skip parsing the rows: the caller rejects these columns.
        return Table(source, [dict.fromkeys(names, "")], [header_index + 1], "line")
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{source} has more than {MAX_COLUMNS:,} columns. Remove those that are not needed.")
    if duplicate_names := [name for name in names if name and names.count(name) > 1]:
        raise InputError(
            f"{source}, line {header_index + 1}: two columns are named {duplicate_names[0]!r}. Rename one."
        )
    body = text.split("\n", header_index)[-1]
    records = _parse_delimited_records(source, body, header_index, separator, names)
    return replace(_build_table(source, "line", records, is_normalized=True), has_types=False)


def _find_header(text: str, is_header: IsHeader) -> tuple[int, str, list[str]]:
    """The number of lines above the header, the separator and the column names."""
    candidates = [
        (number, separator, [normalize_column_name(cell) for cell in cells])
        for number, line in enumerate(text[: 1 << 17].split("\n")[: MAX_TITLE_LINES + 1])
        for separator in SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    header_candidates = [candidate for candidate in candidates if is_header(candidate[2])]
    if header_candidates:
        return max(header_candidates, key=lambda candidate: (-candidate[0], len(candidate[2])))
    return max(candidates, key=lambda candidate: (sum(map(bool, candidate[2])) > 1, -candidate[0], len(candidate[2])))


def _parse_delimited_records(
    source: str, body: str, header_index: int, separator: str, names: list[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), 16 << 20))
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    column_count = max(index for index, name in enumerate(names) if name) + 1
    line = header_index + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        line += 1
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            # Concatenated files repeat their header.
            if any(cells) and cells != header:
                if len(cells) < column_count or any(cells[column_count:]):
                    raise InputError(
                        f"{source}, line {line}: {len(cells)} cells, but the header has {column_count}. "
                        f'Put "quotes" round a cell that holds {separator!r}, and remove notes and totals.'
                    )
                yield line, dict(zip(names, cells, strict=False))
            line = header_index + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{source}, line {line}: {error}. A cell that starts with " must end with one, and double those inside it.'
        ) from None


_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def _parse_json_table(source: str, text: str, is_header: IsHeader) -> Table:
    """Either extension may hold either form: one list of rows, or one row after another."""
    values = _build_table(source, "line", _parse_json_values(source, text), is_normalized=True)
    if len(values.rows) == 1:
        document: Any = values.rows[0]
        if isinstance(document, dict) and not is_header([normalize_column_name(name) for name in document]):
            wrapped_values = [value for name, value in document.items() if normalize_column_name(name) in _WRAPPER_KEYS]
            document = wrapped_values[0] if len(wrapped_values) == 1 else document
        if isinstance(document, list):
            return _build_table(source, "row", enumerate(document, 1))
    return _build_table(source, "line", zip(values.row_numbers, values.rows, strict=True))


_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "questions", "tasks")


def _parse_json_values(source: str, text: str) -> Iterator[tuple[int, Any]]:
    line, start, end = 1, 0, 0
    while (next_start := _SPACE.match(text, end).end()) < len(text):  # pyright: ignore[reportOptionalMemberAccess]
        line += text.count("\n", start, next_start)
        start = next_start
        try:
            value, end = JSON_DECODER.raw_decode(text, start)
            if end - start > 2 * MAX_NESTING:
                _check_nesting(value)
            if _SURROGATE.search(text, start, end):
                json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise InputError(f"{source}, line {line}: a \\u escape gives half of a character. Remove it.") from None
        except json.JSONDecodeError as error:
            raise InputError(f"{source}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}).") from None
        except RecursionError:
            raise InputError(
                f"{source}, line {line}: the JSON is nested too deeply, over {MAX_NESTING:,} levels. Flatten it."
            ) from None
        yield line, value


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return
        level = [child for container in containers for child in container]
    raise RecursionError


def _read_parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(f"Reading {path} needs pyarrow: pip install 'latenthive[data]'.") from None
    size_error = InputError(f"{path} holds more than {MAX_BYTES >> 20} MB or {MAX_ROWS:,} rows. Use a part of it.")
    try:
        with pq.ParquetFile(path) as file:
            groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
            if file.metadata.num_rows > MAX_ROWS or sum(group.total_byte_size for group in groups) > MAX_BYTES:
                raise size_error
            byte_count = 0
            # Dictionary encoding can hide the decoded size from the metadata, so count bytes while decoding.
            for batch in file.iter_batches(batch_size=256):
                byte_count += batch.nbytes
                if byte_count > MAX_BYTES:
                    raise size_error
                yield from batch.to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _read_hub_records(source: str) -> Iterator[dict[str, Any]]:
    name, *config_and_split = source.removeprefix(HUB_PREFIX).split(":")
    if not name or len(config_and_split) not in (1, 2) or not config_and_split[-1]:
        raise InputError(f"{source}: write a hub data set as hf:owner/name:split or hf:owner/name:config:split.")
    try:
        import datasets
    except ImportError:
        raise InputError(f"Reading {source} needs the datasets library: pip install 'latenthive[data]'.") from None
    try:
        data: Any = datasets.load_dataset(
            name, config_and_split[0] or None if len(config_and_split) == 2 else None, split=config_and_split[-1]
        )
    except Exception as error:  # The library has no common base for its errors.
        raise InputError(f"Cannot load {source}: {error}") from None
    labels = {
        column: feature.names for column, feature in data.features.items() if isinstance(feature, datasets.ClassLabel)
    }
    for record in data:
        # A class label is stored as its index, and as -1 where the publisher withholds it.
        yield record | {
            column: None if record[column] in (None, -1) else names[record[column]] for column, names in labels.items()
        }
