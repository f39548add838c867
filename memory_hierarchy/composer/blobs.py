"""Tensors and a versioned header as one safetensors blob."""

from collections.abc import Mapping
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from .blob_headers import join_blob, make_damage_error, read_header


def pack_blob(kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bytes:
    blob = safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
    return join_blob(kind, header, blob)


def unpack_blob(kind: str, blob: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    header = read_header(kind, blob)
    try:
        return safetensors.torch.load(blob), header
    except SafetensorError as error:
        raise make_damage_error(kind) from error
