"""The lines of an export: one JSON object each, discriminated by `type`."""

import base64
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from ....protocols import access, codec
from ....protocols.entries import Entry, Provenance
from ....protocols.errors import InputError
from ....protocols.trajectories import Trajectory

EXPORT_FORMAT = 1
MAX_LINE_BYTES = 8 * codec.MAX_BYTES  # JSON writes a control character in six bytes.


def _validate_name(text: str) -> str:
    access.check_name("namespace or a shelf", text)
    return text


Id = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Name = Annotated[str, AfterValidator(_validate_name)]


class _Line(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True, ser_json_inf_nan="constants")


class HeaderLine(_Line):
    type: Literal["bank"] = "bank"
    format: int
    embedder: str
    dimensions: int = Field(ge=1, le=1 << 16)
    probe: str = Field(default="", pattern=r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?$")
    embedding_version: int = Field(default=1, ge=1, le=2)


class GrantLine(_Line):
    type: Literal["grant"] = "grant"
    subject: str
    namespace: Name
    right: access.Right

    def to_grant(self) -> access.Grant:
        return access.build_grants(self.subject, self.namespace, [self.right])[0]


class RemovedLine(_Line):
    type: Literal["removed"] = "removed"
    id: Id
    namespace: str
    forgotten: bool
    derived_from: tuple[str, ...] = ()


class RecordLine(_Line):
    type: Literal["record"] = "record"
    namespace: Name
    task: str
    key: str
    value: Any = None
    msgpack: str | None = None
    """Base64. Replaces `value` when JSON cannot represent it, as for bytes."""

    @classmethod
    def from_record(cls, namespace: str, task: str, key: str, packed: bytes) -> RecordLine:
        line = cls(namespace=namespace, task=task, key=key, value=codec.unpack_value(packed))
        try:
            json.dumps(line.value, allow_nan=False)
            if cls.model_validate_json(line.model_dump_json()).pack_value() == packed:
                return line
        except TypeError, ValueError, RecursionError:
            pass
        return cls(namespace=namespace, task=task, key=key, msgpack=base64.b64encode(packed).decode())

    def pack_value(self) -> bytes:
        value = self.value if self.msgpack is None else codec.unpack_value(base64.b64decode(self.msgpack))
        return codec.pack_value(value)


class EntryLine(_Line):
    type: Literal["entry"] = "entry"
    id: Id
    namespace: Name
    shelf: Name
    key: str
    task_id: str
    trajectory: Trajectory | None
    text: str
    provenance: Provenance
    expires: float | None = None
    vector: str | None = None
    """Little-endian float32, in base64."""

    @classmethod
    def from_entry(cls, entry: Entry, vector: bytes | None) -> EntryLine:
        fields = {field.name: getattr(entry, field.name) for field in dataclasses.fields(Entry)}
        return cls.model_construct(**fields, vector=None if vector is None else base64.b64encode(vector).decode())

    def to_entry(self) -> Entry:
        return Entry(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Entry)})

    def decode_vector(self) -> Any:
        return np.frombuffer(base64.b64decode(self.vector or "", validate=True), "<f4")


class EndLine(_Line):
    """Marks the end of the file, so that truncation is detected."""

    type: Literal["end"] = "end"


ExportLine = HeaderLine | GrantLine | RemovedLine | RecordLine | EntryLine | EndLine


def read_lines(path: Path) -> Iterator[tuple[int, ExportLine]]:
    """Line numbers and lines, from the header to the end."""
    adapter: TypeAdapter[ExportLine] = TypeAdapter(Annotated[ExportLine, Field(discriminator="type")])
    previous_line = None
    try:
        with path.open("rb") as file:
            for line_number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                if text.isspace():
                    continue
                if previous_line is None:
                    _check_header(path, text)
                try:
                    line = adapter.validate_json(text)
                except ValidationError as error:
                    first_error = error.errors()[0]
                    raise make_line_error(
                        path, line_number, f"{'.'.join(map(str, first_error['loc'])):.80} {first_error['msg']:.200}"
                    ) from None
                except InputError as error:
                    raise make_line_error(path, line_number, str(error)) from None
                if isinstance(previous_line, EndLine) or (previous_line is not None and isinstance(line, HeaderLine)):
                    raise make_line_error(path, line_number, "A file must contain exactly one export")
                yield line_number, (previous_line := line)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if not isinstance(previous_line, EndLine):
        raise InputError(f'{path} is truncated: its last line is not {{"type": "end"}}. Export it again.')


def make_line_error(path: Path, line_number: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line_number}: {cause.strip().rstrip('.')}. Correct the line, or export again.")


def _check_header(path: Path, text: bytes) -> None:
    try:
        fields = json.loads(text)
        line_type, version = fields["type"], fields["format"]
    except ValueError, TypeError, KeyError, RecursionError:
        line_type = version = None
    if line_type != "bank":
        raise InputError(f"{path} is not a bank's export. For a file of tasks, use `latenthive bank add`.")
    if version != EXPORT_FORMAT:
        raise InputError(
            f"{path} has format {version!r:.20}, and this release reads {EXPORT_FORMAT}. Upgrade latenthive."
        )
