"""The forward pass over one step's chunks, and the KV cache that it fills."""

import math
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from .attention import Attention
from .attention_operator import select_attention_operator
from .scheduler import Chunk
from .weights import Layer, Weights

CPU_KV_BYTES = 1536 << 20
GPU_KV_FRACTION = 0.4
MAX_SLOTS = 1 << 21


class Network:
    """Several threads may run chunks at once, if none reads the slots that another writes."""

    def __init__(self, weights: Weights, kv_memory_mb: float | None, token_count: int) -> None:
        """`token_count` is the tokenizer's size. Rows of the output head past it are padding."""
        self.weights = weights
        self._token_count = token_count
        self.vocabulary_size, self.hidden_size = weights.embeddings.shape
        self.device = weights.embeddings.device
        self.kv_cache = _allocate_kv_cache(weights, kv_memory_mb)
        """[layers, key heads then value heads, slots, head size]"""
        self.capacity = self.kv_cache.shape[2]
        self.flops = 0
        self._flops_lock = threading.Lock()
        self._epsilon = torch.tensor(weights.norm_epsilon)
        heads = weights.heads
        select_attention_operator(self.device, self.kv_cache.dtype, heads.size)  # Probes now, not in the first step.
        # Attention's 1 / sqrt(size) is folded into the queries' rotation.
        self._head_scales = torch.full((heads.query_count + heads.kv_count, 1), weights.rope_scale, device=self.device)
        self._head_scales[: heads.query_count] /= math.sqrt(heads.size)

    def forward(self, decodes: Sequence[Chunk], prefills: Sequence[Chunk]) -> Tensor:
        """Stores every chunk's keys and values, and returns the decode chunks' final, normalised states."""
        weights, chunks = self.weights, [*decodes, *prefills]
        slots = torch.from_numpy(np.concatenate([chunk.slots[-chunk.length :] for chunk in chunks])).to(self.device)
        rotations = self._compute_rotations(chunks)
        residual = self.embed_chunks(chunks)
        attention = Attention(chunks, weights.heads, self.kv_cache)
        flops = 0
        for layer, layer_cache in zip(weights.layers, self.kv_cache, strict=True):
            projected = self._project_qkv(layer, residual, rotations)
            layer_cache.index_copy_(1, slots, projected[:, weights.heads.query_count :].transpose(0, 1))
            qkv_size = projected[0].numel() * self.hidden_size
            flops += 2 * len(residual) * qkv_size
            if prefills and layer is weights.layers[-1]:  # Prefill needs only the last layer's keys and values.
                residual = residual[: len(decodes)]
                if not decodes:
                    break
                attention = Attention(decodes, weights.heads, self.kv_cache)
            residual += layer.output(attention(projected, layer_cache))
            gate, up = layer.gate_up(self._apply_rms_norm(residual)).chunk(2, 1)
            residual += layer.down(silu(gate).mul_(up))
            flops += 2 * len(residual) * (weights.layer_parameter_count - qkv_size)
            flops += 4 * attention.pair_count * weights.heads.query_count * weights.heads.size
        self.add_flops(flops)
        return self._apply_rms_norm(residual)

    def compute_logits(self, states: Tensor) -> Tensor:
        self.add_flops(2 * len(states) * self.weights.embeddings.numel())
        logits = self.weights.head(states)
        logits[:, self._token_count :] = -math.inf
        return logits

    def add_flops(self, flops: int) -> None:
        with self._flops_lock:
            self.flops += flops

    def embed_chunks(self, chunks: Sequence[Chunk]) -> Tensor:
        symbols: list[int] = []
        latents = []
        for chunk in chunks:
            request, end = chunk.request, chunk.start + chunk.length
            symbols += request.slice_symbols(chunk.start, end)
            latents_start = request.prompt.latents_at
            if latents_start < end and chunk.start < latents_start + len(request.latents):
                latents.append(request.latents[max(chunk.start - latents_start, 0) : end - latents_start])
        ids = np.array(symbols, np.int64)
        embeddings = self.weights.embeddings[torch.from_numpy(ids.clip(0)).to(self.device, non_blocking=True)]
        if latents:
            embeddings[torch.from_numpy(np.flatnonzero(ids < 0))] = torch.from_numpy(np.concatenate(latents)).to(
                embeddings
            )
        return self.weights.to_residual_stream(embeddings)

    def _compute_rotations(self, chunks: Sequence[Chunk]) -> Tensor:
        """[rows, query and key heads, size / 2], complex."""
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.start + chunk.length)]
        angles = torch.tensor(positions, device=self.device)[:, None, None] * self.weights.frequencies
        return torch.complex(angles.cos() * self._head_scales, angles.sin() * self._head_scales)

    def _project_qkv(self, layer: Layer, residual: Tensor, rotations: Tensor) -> Tensor:
        heads = self.weights.heads
        projected = layer.qkv(self._apply_rms_norm(residual)).view(-1, heads.total_count, heads.size)
        query_keys = projected[:, : heads.query_count + heads.kv_count]
        rotated_query_keys = query_keys.float()
        if layer.qk_scale is not None:
            rotated_query_keys = self._apply_rms_norm(rotated_query_keys).mul_(layer.qk_scale)
        torch.view_as_complex(rotated_query_keys.unflatten(2, (-1, 2))).mul_(rotations)
        if rotated_query_keys is not query_keys:
            query_keys.copy_(rotated_query_keys)
        return projected

    def _apply_rms_norm(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype != torch.float32:
            return rms_norm(x, x.shape[-1:], eps=self.weights.norm_epsilon)
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)  # On a CPU rms_norm is not fused, and squares a copy.
        return x * torch.addcmul(self._epsilon, norm, norm, value=1 / x.shape[-1]).rsqrt_()


def _allocate_kv_cache(weights: Weights, megabytes: float | None) -> Tensor:
    embeddings, layer_count = weights.embeddings, len(weights.layers)
    if megabytes is not None:
        budget_bytes = megabytes * 2**20
    else:
        budget_bytes = (
            CPU_KV_BYTES if embeddings.is_cpu else GPU_KV_FRACTION * torch.cuda.mem_get_info(embeddings.device)[0]
        )
    plane_count, head_size = 2 * weights.heads.kv_count, weights.heads.size
    slot_bytes = layer_count * plane_count * head_size * embeddings.element_size()
    capacity = max(1, min(int(budget_bytes // slot_bytes), MAX_SLOTS))
    # On a CPU, untouched pages are not resident.
    return embeddings.new_empty(layer_count, plane_count, capacity, head_size)
