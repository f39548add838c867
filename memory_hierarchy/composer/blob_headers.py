"""The versioned header of a safetensors blob. This module does not import torch."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ...protocols.errors import InputError

FORMATS = (1, 2)
"""Format 2 adds `sha256`, and a checkpoint's rehearsal holds digests of replies in place of their text."""


def join_blob(kind: str, header: Mapping[str, Any], blob: bytes) -> bytes:
    """The safetensors `blob`, with `header` and a checksum as its metadata."""
    layout, data = _split_blob(blob)
    fields = {**header, "format": FORMATS[-1], "sha256": hashlib.sha256(data).hexdigest()}
    # Sort the keys, so that equal weights serialize to equal bytes.
    layout["__metadata__"] = {kind: json.dumps(fields, sort_keys=True)}
    text = json.dumps(layout, sort_keys=True).encode()
    text += b" " * (-len(text) % 8)
    return b"".join((len(text).to_bytes(8, "little"), text, data))


def read_header(kind: str, blob: bytes) -> dict[str, Any]:
    """Raises InputError if the blob is damaged. A header of format 1 keeps that number, but has format 2's fields."""
    try:
        layout, data = _split_blob(blob)
        header = json.loads(layout["__metadata__"][kind])
        version = header["format"]
        if version == 1 and "rehearsal" in header:
            losses = header["rehearsal"]["losses"]
            header["rehearsal"]["losses"] = {hash_reply(reply): loss for reply, loss in losses.items()}
    except (KeyError, ValueError, TypeError) as error:
        raise make_damage_error(kind) from error
    if version not in FORMATS:
        raise InputError(
            f"The saved {kind} has format {version}, which is newer than this release. Upgrade latenthive."
        )
    if version > 1 and header.get("sha256") != hashlib.sha256(data).hexdigest():
        raise make_damage_error(kind)
    return header


def hash_reply(reply: str) -> str:
    return hashlib.blake2b(reply.encode(errors="replace"), digest_size=12).hexdigest()


def make_damage_error(kind: str) -> InputError:
    return InputError(f"This is not a saved {kind}, or it is damaged. Restore the file, or train again.")


def _split_blob(blob: bytes) -> tuple[dict[str, Any], memoryview]:
    end = 8 + int.from_bytes(blob[:8], "little")
    return json.loads(blob[8:end]), memoryview(blob)[end:]
