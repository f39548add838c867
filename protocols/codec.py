"""Encodes records as msgpack and hashes them into ids.

Entries have a hand-written encoding, since ids and the log depend on its exact bytes. Cached values use msgspec.
"""

import hashlib
import re
from typing import Any

import msgpack
import msgspec
import numpy as np

from .entries import Entry, Provenance
from .errors import InputError, ServiceError
from .trajectories import Trajectory, Turn

MAX_BYTES = 16 << 20
"""The largest entry, record or artifact."""

DECODE_ERRORS = (ValueError, TypeError, LookupError, msgpack.UnpackException, msgspec.DecodeError)
"""The exceptions that decoding corrupt bytes can raise."""

_ENTRY_ID_PATTERN = re.compile(r"[0-9a-f]{32}")


class DamagedEntryError(ServiceError):
    """The stored bytes of an entry cannot be decoded."""


def pack_message(value: Any) -> bytes:
    try:
        data: bytes = msgpack.packb(value)  # pyright: ignore[reportAssignmentType]
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"Cannot store this value ({error}). Use valid text, numbers, lists and dicts.") from None
    return data


def require_within_limit(kind: str, data: bytes) -> bytes:
    if len(data) > MAX_BYTES:
        raise InputError(f"The {kind} takes {len(data)} bytes, and the limit is {MAX_BYTES}. Split or shorten it.")
    return data


def unpack_message(data: bytes) -> Any:
    """Decodes arrays as tuples."""
    return msgpack.unpackb(data, use_list=False)


def pack_value(value: Any) -> bytes:
    """Encodes a user's value, and checks that it can be decoded."""
    data = require_within_limit("value", pack_message(value))
    try:
        unpack_value(data)
    except DECODE_ERRORS:
        raise InputError("Cannot store this value. The keys of a dict must be strings.") from None
    return data


def unpack_value(data: bytes) -> Any:
    """Decodes arrays as lists."""
    return msgpack.unpackb(data)


def compute_digest(*parts: Any) -> str:
    """Parts are framed before they are hashed, so no choice of names can make two keys collide."""
    return hashlib.blake2b(pack_message(parts), digest_size=16).hexdigest()


def compute_entry_id(
    namespace: str,
    shelf: str,
    key: str,
    task_id: str,
    trajectory: Trajectory | None,
    text: str = "",
    derived_from: tuple[str, ...] = (),
    write_id: str = "",
) -> str:
    """32 hex digits. The first four depend on the task alone, so that a task's entries share a shard."""
    content = compute_digest(
        namespace, shelf, key, task_id, _trajectory_to_wire(trajectory), text, sorted(derived_from), write_id
    )
    prefix = compute_task_prefix(namespace, task_id)
    return prefix + content[len(prefix) :]


def compute_task_prefix(namespace: str, task_id: str) -> str:
    return compute_digest(namespace, task_id)[:4] if task_id else ""


def is_entry_id(text: str) -> bool:
    return isinstance(text, str) and _ENTRY_ID_PATTERN.fullmatch(text) is not None


def get_shard_index(hex_digest: str, shard_count: int) -> int:
    """The shard of an entry's id, or of any other digest."""
    return int(hex_digest[:4], 16) % shard_count


def pack_entry(entry: Entry) -> bytes:
    return require_within_limit("entry", pack_message(_entry_to_wire(entry)))


def unpack_entry(data: bytes) -> Entry:
    try:
        return _entry_from_wire(unpack_message(data))
    except DECODE_ERRORS as error:
        # The id is the first field, after 3 bytes of framing.
        id_match = _ENTRY_ID_PATTERN.match(bytes(data[3:35]).decode("latin-1"))
        name = id_match[0] if id_match else "with an unreadable id"
        raise DamagedEntryError(f"The bank's entry {name} is damaged. Forget it, or restore a backup.") from error


def pack_cached_value(value: Any) -> bytes:
    """Encodes dataclasses with every field. Decode the result with a typed `msgspec.msgpack.Decoder`."""
    return msgspec.msgpack.encode(value, enc_hook=_convert_numpy_scalar)


def _convert_numpy_scalar(value: Any) -> Any:
    if not isinstance(value, np.generic):
        raise InputError(f"Cannot cache a value of type {type(value).__name__}. Use the field's declared type.")
    return value.item()


def _trajectory_to_wire(trajectory: Trajectory | None) -> Any:
    if trajectory is None:
        return None
    turns = [(turn.role, turn.reply, turn.step, turn.parents) for turn in trajectory.turns]
    return (
        trajectory.task_id,
        trajectory.task,
        trajectory.answer,
        float(trajectory.reward),
        bool(trajectory.success),
        turns,
        trajectory.observations,
    )


def _entry_to_wire(entry: Entry) -> Any:
    entry_provenance = entry.provenance
    provenance = (
        entry_provenance.writer,
        entry_provenance.role,
        entry_provenance.time,
        entry_provenance.sources,
        entry_provenance.origin,
    )
    trajectory = _trajectory_to_wire(entry.trajectory)
    return (
        entry.id,
        entry.namespace,
        entry.shelf,
        entry.key,
        entry.task_id,
        trajectory,
        entry.text,
        provenance,
        entry.expires,
    )


def _entry_from_wire(wire: Any) -> Entry:
    id, namespace, shelf, key, task_id, trajectory, text, provenance, expires = wire
    if trajectory is not None:
        trajectory = Trajectory(
            trajectory[0],
            trajectory[1],
            trajectory[2],
            trajectory[3],
            trajectory[4],
            tuple([Turn(*turn) for turn in trajectory[5]]),
            trajectory[6],
        )
    return Entry(id, namespace, shelf, key, task_id, trajectory, text, Provenance(*provenance), expires)
