"""An index on disk: a header, the rows in chunks, the accelerator's bytes, and a checksum of all that."""

import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...io.durable import replace_atomically
from .rows import VectorRows

_MAGIC = b"LHINDEX\n"
_FORMAT = 1
_HEADER = struct.Struct("<8sIIqqq")  # magic, format, dimensions, upto_seq, rows, bytes of the accelerator
_CHECKSUM = struct.Struct("<I")
_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class IndexSnapshot:
    upto_seq: int
    rows: VectorRows
    accelerator: bytes


def write_snapshot(path: Path, dimensions: int, snapshot: IndexSnapshot) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as file:
        checksum = 0
        for chunk in _serialize_snapshot(dimensions, snapshot):
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.write(_CHECKSUM.pack(checksum))


def read_snapshot(path: Path, dimensions: int) -> IndexSnapshot | None:
    """None if the file is missing, damaged, or has another format or dimension count."""
    record_dtype = _make_record_dtype(dimensions)
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            magic, version, stored_dimensions, upto_seq, row_count, accelerator_size = _HEADER.unpack(header)
            expected_size = _HEADER.size + row_count * record_dtype.itemsize + accelerator_size + _CHECKSUM.size
            if (magic, version, stored_dimensions, expected_size) != (
                _MAGIC,
                _FORMAT,
                dimensions,
                os.fstat(file.fileno()).st_size,
            ):
                return None
            if min(row_count, accelerator_size) < 0:
                return None
            checksum = zlib.crc32(header)
            rows = VectorRows(dimensions, 2 * row_count)
            for start in range(0, row_count, _CHUNK_ROWS):
                chunk = file.read(min(_CHUNK_ROWS, row_count - start) * record_dtype.itemsize)
                checksum = zlib.crc32(chunk, checksum)
                records = np.frombuffer(chunk, record_dtype)
                rows.append(records["id"], records["vector"])
            accelerator = file.read(accelerator_size)
            if _CHECKSUM.unpack(file.read()) != (zlib.crc32(accelerator, checksum),):
                return None
    except OSError, struct.error:
        return None
    return IndexSnapshot(upto_seq, rows, accelerator)


def _make_record_dtype(dimensions: int) -> np.dtype:
    return np.dtype([("id", "<i8"), ("vector", "<f4", (dimensions,))])


def _serialize_snapshot(dimensions: int, snapshot: IndexSnapshot) -> Iterator[bytes]:
    yield _HEADER.pack(_MAGIC, _FORMAT, dimensions, snapshot.upto_seq, len(snapshot.rows), len(snapshot.accelerator))
    for ids, vectors in snapshot.rows.iter_chunks(_CHUNK_ROWS):
        records = np.empty(len(ids), _make_record_dtype(dimensions))
        records["id"], records["vector"] = ids, vectors
        yield records.tobytes()
    yield snapshot.accelerator
