"""Runs many token sequences through a transformers decoder as one prefix tree, so that shared text is computed once.

A sequence is made of symbols: a token id, or `~i` for row i of a matrix of vectors (latents or learned queries).
Each node of the tree is a row of one packed batch, and attends to its ancestors alone.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

Rows = NDArray[np.int64]
Edge = tuple[Hashable, int]
"""A parent (a row, or the name of a root) and the symbol that follows it."""

TILE_ROWS = {"cpu": (96, 384), "cuda": (1024, 1024)}
"""Rows attend in tiles, each to its own ancestors only. Smaller tiles waste fewer products but cost more calls.

By device: the most rows of a tile with several branches, and of a tile with one.
"""
MAX_ACTIVATION_BYTES = {"cpu": 2 << 30, "cuda": 16 << 30}
"""A pass whose saved activations would exceed this recomputes each layer in the backward pass instead."""


@dataclass(frozen=True, slots=True)
class Tile:
    row_count: int
    attended_rows: Rows
    """The rows that any of the tile's rows attends to."""
    mask: NDArray[np.bool_]


class TokenTree:
    """The rows that `sequences` add to `first_row` cached rows, whose edges are in `cached_edges`."""

    def __init__(
        self,
        sequences: Sequence[Sequence[int]],
        cached_edges: Mapping[Edge, int] = {},
        first_row: int = 0,
        root: str = "",
    ) -> None:
        self.first_row = first_row
        self.edges: dict[Edge, int] = {}
        self.positions: list[int] = []
        self.paths: list[Rows] = [np.empty(0, np.int64)] * len(sequences)
        """For each sequence, the row of each of its symbols."""
        self._branches: list[tuple[Rows, int]] = []  # A path, and the index of its first new row.
        # Sorted, so that shared prefixes share tiles.
        for index in sorted(range(len(sequences)), key=lambda i: tuple(sequences[i])):
            previous_row_count, parent, path = len(self.edges), root, []
            for position, symbol in enumerate(sequences[index]):
                edge = (parent, symbol)
                parent = cached_edges.get(edge, self.edges.get(edge))
                if parent is None:
                    parent = self.edges[edge] = first_row + len(self.edges)
                    self.positions.append(position)
                path.append(parent)
            self.paths[index] = np.array(path, np.int64)
            self._branches.append((self.paths[index], len(path) - (len(self.edges) - previous_row_count)))

    def __len__(self) -> int:
        return len(self.edges)

    def split_tiles(self, max_rows: int, max_branch_rows: int) -> Iterator[Tile]:
        segments: list[tuple[Rows, int]] = []
        row_count = 0
        for path, start in self._branches:
            for begin in range(start, len(path), max_branch_rows):
                end = min(begin + max_branch_rows, len(path))
                if segments and row_count + end - begin > max_rows:
                    yield _build_tile(segments)
                    segments, row_count = [], 0
                segments.append((path[:end], begin))
                row_count += end - begin
        yield _build_tile(segments)


def _build_tile(segments: Sequence[tuple[Rows, int]]) -> Tile:
    attended_rows = np.unique(np.concatenate([path for path, _ in segments]))
    # A row's index is higher than its ancestors'.
    mask = np.concatenate(
        [np.isin(attended_rows, path) & (attended_rows <= path[begin:, None]) for path, begin in segments]
    )
    return Tile(len(mask), attended_rows, mask)


def run_tree(
    decoder: Any,
    tree: TokenTree,
    requested_rows: Rows,
    vectors: Tensor | None = None,
    cached_keys_values: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The final states of `requested_rows`, and each layer's keys and values for all of the tree's rows.

    Keys and values are [rows, 2 * key heads, head size]; `cached_keys_values` stacks those of the cached rows.
    """
    embedding_table = decoder.embed_tokens.weight
    device = embedding_table.device
    symbols = torch.tensor([symbol for _, symbol in tree.edges], device=device)
    hidden = embedding_table[symbols.clamp(min=0)]
    if vectors is not None:
        hidden = torch.where(symbols[:, None] < 0, vectors.to(embedding_table.dtype)[(~symbols).clamp(min=0)], hidden)
    cos, sin = (x[0, :, None] for x in decoder.rotary_emb(hidden, torch.tensor([tree.positions], device=device)))
    attend = _Attention(tree, hidden, decoder.layers[0].self_attn.num_key_value_groups)
    output_rows = torch.from_numpy(requested_rows - tree.first_row).to(device)

    def run_layer(hidden: Tensor, layer_index: int) -> tuple[Tensor, Tensor]:
        layer = decoder.layers[layer_index]
        attention, normed = layer.self_attn, layer.input_layernorm(hidden)
        query, key, value = (
            project(normed).unflatten(-1, (-1, attention.head_dim))
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        key_value = torch.cat([_apply_rotary_embedding(key, cos, sin), value], dim=1)
        is_last = layer_index == len(decoder.layers) - 1
        if is_last and not len(requested_rows):
            return hidden[:0], key_value
        attention_output = attend(
            _apply_rotary_embedding(query, cos, sin),
            key_value,
            None if cached_keys_values is None else cached_keys_values[layer_index],
        )
        if is_last:
            hidden, attention_output = hidden[output_rows], attention_output[output_rows]
        hidden = hidden + attention.o_proj(attention_output)
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden)), key_value

    layer_function: Any = run_layer
    if torch.is_grad_enabled() and _estimate_activation_bytes(decoder, len(tree)) > MAX_ACTIVATION_BYTES[device.type]:
        layer_function = partial(checkpoint, run_layer, use_reentrant=False)
    keys_values = []
    for layer_index in range(len(decoder.layers)):
        hidden, key_value = layer_function(hidden, layer_index)
        keys_values.append(key_value)
    return decoder.norm(hidden), keys_values


def _estimate_activation_bytes(decoder: Any, row_count: int) -> int:
    values_per_row = len(decoder.layers) * (12 * decoder.config.hidden_size + 3 * decoder.config.intermediate_size)
    return row_count * values_per_row * decoder.embed_tokens.weight.element_size()


def _apply_rotary_embedding(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.addcmul(heads * cos, torch.cat([-second, first], dim=-1), sin)


class _Attention:
    """A tree's attention, planned once for all layers."""

    def __init__(self, tree: TokenTree, reference_tensor: Tensor, group_size: int) -> None:
        """`group_size` is the number of query heads per key head."""
        tiles = list(tree.split_tiles(*TILE_ROWS[reference_tensor.device.type]))
        self._row_counts = [tile.row_count for tile in tiles]
        self._widths = [len(tile.attended_rows) for tile in tiles]
        self._masks = [_make_additive_mask(tile.mask, reference_tensor) for tile in tiles]
        self._group_size = group_size
        # Every new row attends to itself, so `used_rows` is some cached rows followed by all new rows.
        used_rows, gather_indices = np.unique(
            np.concatenate([tile.attended_rows for tile in tiles]), return_inverse=True
        )
        self._cached_rows = torch.from_numpy(used_rows[used_rows < tree.first_row]).to(reference_tensor.device)
        self._gather_indices = torch.from_numpy(gather_indices).to(reference_tensor.device)

    def __call__(self, query: Tensor, keys_values: Tensor, cached_keys_values: Tensor | None) -> Tensor:
        if cached_keys_values is not None:
            keys_values = torch.cat([cached_keys_values.index_select(0, self._cached_rows), keys_values])
        gathered_keys_values = keys_values.index_select(0, self._gather_indices).split(self._widths)
        attention_output = []
        for tile_query, tile_keys_values, mask in zip(
            query.split(self._row_counts), gathered_keys_values, self._masks, strict=True
        ):
            key, value = tile_keys_values.transpose(0, 1)[None].chunk(2, dim=1)
            heads = _compute_attention(tile_query.transpose(0, 1)[None], key, value, mask, self._group_size)
            attention_output.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(attention_output)


def _make_additive_mask(visible: NDArray[np.bool_], reference_tensor: Tensor) -> Tensor:
    # CUDA's fused kernel copies a mask whose rows are not aligned, and each layer would save its own copy.
    padded = np.pad(visible, ((0, 0), (0, -visible.shape[1] % 16)))
    return torch.from_numpy(padded).to(reference_tensor.device).to(reference_tensor.dtype).log()[:, : visible.shape[1]]


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, group_size: int) -> Tensor:
    if query.is_cpu:
        return scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    # cuDNN compiles a kernel for each new shape, and the math backend saves every score for the backward pass.
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        key, value = (heads.repeat_interleave(group_size, dim=1) for heads in (key, value))
        return scaled_dot_product_attention(query, key, value, mask)


class PrefixKVCache:
    """Caches keys and values of text that needs no gradient. It is cleared when full.

    It allocates `max_bytes`, or the size of a single call if that is larger.
    """

    def __init__(self, decoder: Any, max_bytes: int) -> None:
        self._decoder = decoder
        embedding_table = decoder.embed_tokens.weight
        shape = (len(decoder.layers), 2 * decoder.config.num_key_value_heads, decoder.layers[0].self_attn.head_dim)
        self._capacity = max_bytes // (int(np.prod(shape)) * embedding_table.element_size())
        self.keys_values: Tensor = embedding_table.new_empty(shape[0], 0, *shape[1:])
        self._edges: dict[Edge, int] = {}
        self._row_count = 0

    def build_tree(self, sequences: Sequence[Sequence[int]], root: str = "") -> TokenTree:
        """The tree of the uncached part of `sequences`. Entries under one `root` are never reused for another."""
        return TokenTree(sequences, self._edges, self._row_count, root)

    @torch.no_grad()
    def encode_sequences(
        self, sequences: Sequence[Sequence[int]], root: str = "", vectors: Tensor | None = None
    ) -> tuple[TokenTree, Tensor]:
        """Caches the text. With `vectors`, which must end every sequence, also returns their final states."""
        tree = self.build_tree(sequences, root)
        if self._row_count + len(tree) > min(self._capacity, self.keys_values.shape[1]):
            self._edges, self._row_count = {}, 0
            tree = self.build_tree(sequences, root)
            layer_count, allocated_rows, *heads = self.keys_values.shape
            if allocated_rows != (required_rows := max(self._capacity, len(tree))):
                self.keys_values = self.keys_values.new_empty(layer_count, required_rows, *heads)
        if not len(tree):
            return tree, self.keys_values.new_empty(0)
        requested_rows = get_last_rows(tree, 0 if vectors is None else len(vectors))
        states, keys_values = run_tree(self._decoder, tree, requested_rows, vectors, self.keys_values)
        for layer_cache, new_keys_values in zip(self.keys_values, keys_values, strict=True):
            layer_cache[self._row_count : self._row_count + len(tree)] = new_keys_values
        self._edges.update((edge, row) for edge, row in tree.edges.items() if edge[1] >= 0)
        self._row_count += len(tree)
        return tree, states


def get_last_rows(tree: TokenTree, count: int) -> Rows:
    """The rows of each sequence's last `count` symbols."""
    return np.concatenate([path[len(path) - count :] for path in tree.paths])
