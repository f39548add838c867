"""The forward pass on CUDA: paged attention, fused element-wise kernels, and graph replay for small steps."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import triton_kernels as kernels
from .network import Network
from .scheduler import Chunk
from .weights import ScaledLinear

DECODE_GRAPH_ROWS = (1, 2, 4, 8, 16, *range(32, 257, 32), 320, 384, 448, 512)
PREFILL_GRAPH_ROWS = (32, 64, 128, 192, 256, 384, 512, 640, 768)
"""Larger steps keep the GPU busy for longer than Python takes to launch their kernels."""
MAX_GRAPH_KEYS = 1 << 22
_MIN_ATTENTION_PROGRAMS = 256
_INTEGERS_PER_ROW = 6
"""A step's metadata is one int32 array: each row's write slot, position and tile of 4, and then the key slots."""


class FusedForward:
    """Equivalent to `Network.forward`, on that network's weights and KV cache."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._graphs: dict[tuple[bool, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._graph_rows: dict[bool, list[int]] = {False: [], True: []}
        max_rows = max(*DECODE_GRAPH_ROWS, *PREFILL_GRAPH_ROWS)
        self._embeddings = network.weights.embeddings.new_zeros(max_rows, network.hidden_size)
        self._metadata = self._embeddings.new_zeros(_INTEGERS_PER_ROW * max_rows + MAX_GRAPH_KEYS, dtype=torch.int32)

    @torch.inference_mode()
    def capture_graphs(self, max_batch: int) -> None:
        """Captures one graph per row count, with and without prefill. A step is padded to the next row count."""
        decode_rows = list(DECODE_GRAPH_ROWS[: bisect_left(DECODE_GRAPH_ROWS, max_batch) + 1])
        graph_rows = {True: list(PREFILL_GRAPH_ROWS), False: decode_rows}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for has_prefill, row_counts in graph_rows.items():
                for row_count in reversed(row_counts):  # Largest first, so that the others reuse its allocations.
                    self._metadata.zero_()
                    self._metadata[:row_count] = -1
                    inputs = self._embeddings[:row_count], self._metadata, row_count, has_prefill
                    self._run_layers(*inputs)  # Compiling a kernel is not allowed during a capture.
                    graph = torch.cuda.CUDAGraph()
                    # Unlike `torch.cuda.graph`, this does not empty the allocator's cache for each graph.
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        self._graphs[has_prefill, row_count] = graph, self._run_layers(*inputs)
                    finally:
                        graph.capture_end()
        stream.synchronize()
        self._graph_rows = graph_rows

    def __call__(self, decodes: Sequence[Chunk], prefills: Sequence[Chunk]) -> Tensor:
        """The result is overwritten by the next call."""
        chunks, has_prefill = [*decodes, *prefills], bool(prefills)
        embeddings = self._network.embed_chunks(chunks)
        row_count, graph_rows = len(embeddings), self._graph_rows[has_prefill]
        index = bisect_left(graph_rows, row_count)
        if index < len(graph_rows) and sum(chunk.start + chunk.length for chunk in chunks) <= MAX_GRAPH_KEYS:
            metadata, _ = self._build_metadata(chunks, graph_rows[index], has_prefill)
            self._metadata[: len(metadata)].copy_(torch.from_numpy(metadata), non_blocking=True)
            self._embeddings[:row_count] = embeddings
            graph, states = self._graphs[has_prefill, graph_rows[index]]
            graph.replay()
        else:
            metadata, tile_count = self._build_metadata(chunks, row_count, has_prefill)
            device_metadata = torch.from_numpy(metadata).to(embeddings.device, non_blocking=True)
            states = self._run_layers(embeddings, device_metadata, tile_count, has_prefill)
        weights = self._network.weights
        pair_count = sum(chunk.length * (2 * chunk.start + chunk.length + 1) // 2 for chunk in chunks)
        attention_flops = 4 * pair_count * weights.heads.query_count * weights.heads.size
        self._network.add_flops(len(weights.layers) * (2 * row_count * weights.layer_parameter_count + attention_flops))
        return states[: len(decodes)]

    def _build_metadata(
        self, chunks: Sequence[Chunk], padded_row_count: int, has_prefill: bool
    ) -> tuple[NDArray[np.int32], int]:
        """Returns the step's metadata and its number of tiles. Padding rows have write slot -1 and empty tiles."""
        slot_arrays = []
        for chunk in chunks:
            slot_arrays += [node.slots for node in chunk.context]
            slot_arrays.append(chunk.slots)
        starts, lengths = np.array([(chunk.start, chunk.length) for chunk in chunks]).T
        key_offsets = np.cumsum(starts + lengths) - starts - lengths
        chunk_of_row = np.repeat(np.arange(len(chunks)), lengths)
        row_in_chunk = np.arange(len(chunk_of_row)) - (np.cumsum(lengths) - lengths)[chunk_of_row]
        positions = starts[chunk_of_row] + row_in_chunk

        rows_per_tile = _get_config(has_prefill).get_rows_per_tile(self._network.weights.heads)
        first_rows = np.flatnonzero(row_in_chunk % rows_per_tile == 0)
        tile_rows = np.diff(first_rows, append=len(positions))

        stride = _align_row_count(padded_row_count)
        metadata = np.zeros(_INTEGERS_PER_ROW * stride + int((starts + lengths).sum()), np.int32)
        key_slots = np.concatenate(slot_arrays, out=metadata[_INTEGERS_PER_ROW * stride :], casting="same_kind")
        metadata[:stride] = -1
        metadata[: len(positions)] = key_slots[key_offsets[chunk_of_row] + positions]
        metadata[stride : stride + len(positions)] = positions
        tiles = first_rows, tile_rows, key_offsets[chunk_of_row[first_rows]], positions[first_rows] + tile_rows
        metadata[2 * stride : 2 * stride + 4 * len(first_rows)] = np.stack(tiles, axis=1).ravel()
        return metadata, len(first_rows)

    def _run_layers(self, embeddings: Tensor, metadata: Tensor, tile_count: int, has_prefill: bool) -> Tensor:
        weights, row_count, stride = self._network.weights, len(embeddings), _align_row_count(len(embeddings))
        heads, epsilon, config = weights.heads, weights.norm_epsilon, _get_config(has_prefill)
        write_slots, positions = metadata[:row_count], metadata[stride : stride + row_count]
        tiles = metadata[2 * stride : 2 * stride + 4 * tile_count].view(-1, 4)
        key_slots = metadata[_INTEGERS_PER_ROW * stride :]
        split_count = 1 if has_prefill else _MIN_ATTENTION_PROGRAMS // (row_count * heads.kv_count)
        split_count = min(max(split_count, 1), kernels.MAX_KEY_SPLITS)
        angles = positions[:, None] * weights.frequencies
        rotations = torch.stack((angles.cos(), angles.sin()), dim=2).mul_(weights.rope_scale)

        residual, update = torch.zeros_like(embeddings, dtype=torch.float32), embeddings
        for layer, kv_cache in zip(weights.layers, self._network.kv_cache, strict=True):
            qkv_linear, gate_up_linear = cast(ScaledLinear, layer.qkv), cast(ScaledLinear, layer.gate_up)
            qkv = qkv_linear.linear(kernels.add_and_normalize(residual, update, qkv_linear.input_scale, epsilon))
            kernels.rotate_and_store(qkv, kv_cache, write_slots, rotations, layer.qk_scale, epsilon, heads)
            update = layer.output(
                kernels.compute_attention(qkv, kv_cache, tiles, key_slots, heads, config, split_count)
            )
            normalized = kernels.add_and_normalize(residual, update, gate_up_linear.input_scale, epsilon)
            update = layer.down(kernels.multiply_gated(gate_up_linear.linear(normalized)))
        # The final norm's scale belongs to `Weights.head`.
        return kernels.add_and_normalize(residual, update, torch.ones_like(update[0]), epsilon)


def _get_config(has_prefill: bool) -> kernels.AttentionConfig:
    return kernels.PREFILL_CONFIG if has_prefill else kernels.DECODE_CONFIG


def _align_row_count(row_count: int) -> int:
    """Rounds up to 16 bytes of int32. Triton compiles a kernel again for a pointer with another alignment."""
    return -(-row_count // 4) * 4
