"""The Triton kernels of the fused forward pass, and the functions that launch them.

Every launch takes its sizes from tensor shapes and its indices from device memory, so a CUDA graph can replay it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .kernels import HeadLayout

MAX_KEY_SPLITS = 16
_HEADS_PER_PROGRAM = 8
_COLUMNS_PER_PROGRAM = 1024


@dataclass(frozen=True, slots=True)
class AttentionConfig:
    """Chosen to fit the 99 KiB of shared memory of the smallest Ampere and Ada cards."""

    query_block: int
    """Query heads per program: rows of the step times the query heads per KV head."""
    key_block: int
    """Keys per iteration in bfloat16. float32 uses half as many."""
    warp_count: int
    stage_count: int

    def get_rows_per_tile(self, heads: HeadLayout) -> int:
        return max(1, self.query_block // heads.group_size)


DECODE_CONFIG = AttentionConfig(16, 64, 4, 2)
PREFILL_CONFIG = AttentionConfig(64, 64, 4, 2)


def add_and_normalize(residual: Tensor, update: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    """Adds `update` to the float32 `residual` in place. Returns its RMS norm times `scale`, in `update`'s dtype."""
    output, (row_count, width) = torch.empty_like(update), update.shape
    block = triton.next_power_of_2(width)
    _add_and_normalize[(row_count,)](residual, update, scale, output, epsilon, width, block, num_warps=8)
    return output


def multiply_gated(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where each row of `gate_up` holds the gate and then the up projection."""
    row_count, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(row_count, width)
    _multiply_gated[row_count, triton.cdiv(width, _COLUMNS_PER_PROGRAM)](gate_up, output, width, _COLUMNS_PER_PROGRAM)
    return output


def rotate_and_store(
    qkv: Tensor,
    kv_cache: Tensor,
    write_slots: Tensor,
    rotations: Tensor,
    qk_scale: Tensor | None,
    epsilon: float,
    heads: HeadLayout,
) -> None:
    """Applies the QK norm and RoPE. Queries are updated in place; keys and values are written to `kv_cache`.

    `rotations` is [rows, head size / 2, cosine and sine]. A row whose write slot is negative is padding.
    """
    _rotate_and_store[len(qkv), triton.cdiv(heads.total_count, _HEADS_PER_PROGRAM)](
        *(qkv, kv_cache, write_slots, rotations, qk_scale, kv_cache.shape[1], epsilon),
        *(heads.query_count, heads.kv_count, heads.size, _HEADS_PER_PROGRAM),
    )


def compute_attention(
    qkv: Tensor,
    kv_cache: Tensor,
    tiles: Tensor,
    key_slots: Tensor,
    heads: HeadLayout,
    config: AttentionConfig,
    split_count: int,
) -> Tensor:
    """Causal attention over paged keys: [rows, query heads x head size].

    A row of `tiles` is (first row, row count, offset in `key_slots`, key count); its rows are its last keys.
    `split_count` programs share each tile's keys, which occupies the GPU at small batch sizes. Above 1 it requires
    tiles of one row.
    """
    row_count = len(qkv)
    output = qkv.new_empty(row_count, heads.query_count * heads.size)
    partials, log_sums = output, None
    if split_count > 1:
        partials = qkv.new_empty(row_count, heads.query_count, split_count, heads.size, dtype=torch.float32)
        log_sums = partials.new_empty(partials.shape[:3])
    query_block = max(config.query_block, triton.next_power_of_2(heads.group_size))
    _compute_attention[len(tiles), heads.kv_count, split_count](
        *(qkv, kv_cache, partials, log_sums, tiles, key_slots, kv_cache.shape[1], heads.size**-0.5),
        *(heads.query_count, heads.kv_count, heads.size, query_block, 2 * config.key_block // qkv.element_size()),
        num_warps=config.warp_count,
        num_stages=config.stage_count,
    )
    if split_count > 1:
        _merge_splits[(row_count * heads.query_count,)](
            partials, log_sums, output, split_count, heads.size, MAX_KEY_SPLITS
        )
    return output


def _compile_kernel(function: Any) -> Any:
    """`triton.jit`, typed as Any: its stubs reject launch options, and plain values for `tl.constexpr` parameters."""
    return triton.jit(do_not_specialize=["split_count"])(function)


@_compile_kernel
def _add_and_normalize(residual, update, scale, output, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, in_row = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    total = tl.load(residual + offsets, in_row, 0.0) + tl.load(update + offsets, in_row, 0.0).to(tl.float32)
    gain = tl.load(scale + columns, in_row, 0.0).to(tl.float32)
    tl.store(residual + offsets, total, in_row)
    tl.store(output + offsets, total * tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon) * gain, in_row)


@_compile_kernel
def _multiply_gated(gate_up, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row_offset = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    gate = tl.load(gate_up + 2 * row_offset + columns, in_row, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row_offset + WIDTH + columns, in_row, 0.0).to(tl.float32)
    tl.store(output + row_offset + columns, up * gate * tl.sigmoid(gate), in_row)


@_compile_kernel
def _rotate_and_store(
    qkv,
    kv_cache,
    write_slots,
    rotations,
    qk_scale,
    capacity,
    epsilon,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    channels = tl.arange(0, HEAD_SIZE)[None, :]
    exists, is_rotated = heads < QUERY_HEADS + 2 * KV_HEADS, heads < QUERY_HEADS + KV_HEADS
    vectors = qkv + (row * (QUERY_HEADS + 2 * KV_HEADS) + heads) * HEAD_SIZE + channels
    projected = tl.load(vectors, exists, 0.0).to(tl.float32)
    normalized = projected
    if qk_scale is not None:
        inverse_rms = tl.rsqrt(tl.sum(projected * projected, 1, keep_dims=True) / HEAD_SIZE + epsilon)
        normalized = projected * inverse_rms * tl.load(qk_scale + heads * HEAD_SIZE + channels, is_rotated, 0.0)
    # `Weights` has reordered the channels, so that each rotated pair is adjacent.
    cosine, sine = tl.split(tl.reshape(tl.load(rotations + row * HEAD_SIZE + channels), (1, HEAD_SIZE // 2, 2)))
    even, odd = tl.split(tl.reshape(normalized, (HEAD_BLOCK, HEAD_SIZE // 2, 2)))
    rotated = tl.reshape(tl.join(even * cosine - odd * sine, even * sine + odd * cosine), (HEAD_BLOCK, HEAD_SIZE))
    result = tl.where(is_rotated, rotated, projected)
    slot = tl.load(write_slots + row)
    tl.store(vectors, result, heads < QUERY_HEADS)
    cache_pointers = kv_cache + ((heads - QUERY_HEADS).to(tl.int64) * capacity + slot) * HEAD_SIZE + channels
    if slot >= 0:
        tl.store(cache_pointers, result, exists & (heads >= QUERY_HEADS))


@_compile_kernel
def _compute_attention(
    qkv,
    kv_cache,
    output,
    log_sums,
    tiles,
    key_slots,
    capacity,
    scale,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    GROUP: tl.constexpr = QUERY_HEADS // KV_HEADS
    tile = tiles + 4 * tl.program_id(0)
    row_count, key_count = tl.load(tile + 1), tl.load(tile + 3)
    if row_count == 0:
        return
    kv_head, split, split_count = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    slots = key_slots + tl.load(tile + 2)
    key_plane = kv_cache + kv_head * capacity * HEAD_SIZE
    value_plane = kv_cache + (KV_HEADS + kv_head) * capacity * HEAD_SIZE

    # The query heads of one KV head are consecutive rows of the block, so they share each load of the keys.
    block_rows, channels = tl.arange(0, QUERY_BLOCK), tl.arange(0, HEAD_SIZE)[None, :]
    tile_rows, heads = block_rows // GROUP, kv_head * GROUP + block_rows % GROUP
    rows, in_tile = (tl.load(tile) + tile_rows).to(tl.int64), tile_rows < row_count
    query_offsets = (rows * (QUERY_HEADS + 2 * KV_HEADS) + heads)[:, None] * HEAD_SIZE
    queries = tl.load(qkv + query_offsets + channels, in_tile[:, None], 0.0)
    visible_counts = tl.minimum(key_count - row_count + tile_rows + 1, key_count)[:, None]

    keys_per_split = tl.cdiv(key_count, split_count * KEY_BLOCK) * KEY_BLOCK
    first_key = split * keys_per_split
    scale *= 1.4426950408889634  # log2(e): the softmax is computed in base 2.
    max_score = tl.full((QUERY_BLOCK,), float("-inf"), tl.float32)
    denominator = tl.zeros((QUERY_BLOCK,), tl.float32)
    numerator = tl.zeros((QUERY_BLOCK, HEAD_SIZE), tl.float32)
    for start in range(first_key, tl.minimum(first_key + keys_per_split, key_count), KEY_BLOCK):
        columns = start + tl.arange(0, KEY_BLOCK)
        # Columns past the end read the last key: an unwritten slot may hold NaN, and 0 * NaN is NaN.
        offsets = tl.load(slots + tl.minimum(columns, key_count - 1))[:, None] * HEAD_SIZE + channels
        scores = tl.dot(queries, tl.trans(tl.load(key_plane + offsets)), input_precision="ieee") * scale
        scores = tl.where(columns[None, :] < visible_counts, scores, float("-inf"))
        next_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights, correction = tl.exp2(scores - next_max_score[:, None]), tl.exp2(max_score - next_max_score)
        values = tl.load(value_plane + offsets)
        numerator = tl.dot(weights.to(values.dtype), values, numerator * correction[:, None], input_precision="ieee")
        denominator = denominator * correction + tl.sum(weights, 1)
        max_score = next_max_score

    denominator = tl.maximum(denominator, 1.0)  # It is 0 in a split without keys, and otherwise at least 1.
    indices = (rows * QUERY_HEADS + heads) * split_count + split
    tl.store(output + indices[:, None] * HEAD_SIZE + channels, numerator / denominator[:, None], in_tile[:, None])
    if log_sums is not None:
        tl.store(log_sums + indices, max_score + tl.log2(denominator), in_tile)


@_compile_kernel
def _merge_splits(partials, log_sums, output, split_count, HEAD_SIZE: tl.constexpr, SPLIT_BLOCK: tl.constexpr):
    query, splits, channels = tl.program_id(0), tl.arange(0, SPLIT_BLOCK), tl.arange(0, HEAD_SIZE)
    indices, exists = query * split_count + splits, splits < split_count
    log_weights = tl.load(log_sums + indices, exists, float("-inf"))
    weights = tl.exp2(log_weights - tl.max(log_weights))
    vectors = tl.load(partials + indices[:, None] * HEAD_SIZE + channels[None, :], exists[:, None], 0.0)
    tl.store(output + query * HEAD_SIZE + channels, tl.sum(vectors * (weights / tl.sum(weights))[:, None], 0))
