"""Samples each request's next token from its own RNG, so that the result is independent of the rest of the batch."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from .request import Request, SampledToken

MIN_SAMPLING_TEMPERATURE = 1e-6
NUCLEUS_TOP_K = 512
"""Most nuclei fit in this many tokens, and a top-k of this size is much cheaper than sorting the vocabulary."""


def sample_tokens(
    requests: Sequence[Request],
    reply_indices: Sequence[int],
    states: Tensor,
    compute_logits: Callable[[Tensor], Tensor],
) -> list[SampledToken]:
    """One token for each row of `states`, which predicts the given index of its request's reply."""
    greedy_flags = [request.sampling.temperature < MIN_SAMPLING_TEMPERATURE for request in requests]
    scales = [
        1.0 if is_greedy else 1 / r.sampling.temperature for r, is_greedy in zip(requests, greedy_flags, strict=True)
    ]
    logits = compute_logits(states).float()

    def copy_to_device(values: Sequence[object], dtype: torch.dtype) -> Tensor:
        # A blocking copy would wait for the forward pass, instead of queueing the sampler's kernels behind it.
        return torch.tensor(values, dtype=dtype).to(logits.device, non_blocking=True)

    if any(scale != 1 for scale in scales):
        logits *= copy_to_device(scales, torch.float32)[:, None]
    alternatives: list[tuple[tuple[int, float], ...]] = [()] * len(requests)
    if indices := [index for index, request in enumerate(requests) if request.sampling.top_logprobs]:
        count = max(requests[index].sampling.top_logprobs for index in indices)
        top_k = logits[copy_to_device(indices, torch.int64)].log_softmax(1).topk(count)
        for index, ids, values in zip(indices, top_k.indices.tolist(), top_k.values.tolist(), strict=True):
            alternatives[index] = tuple(zip(ids, values, strict=True))[: requests[index].sampling.top_logprobs]

    probabilities = torch.softmax(logits, 1, out=logits)
    if indices := [index for index, r in enumerate(requests) if r.sampling.top_p < 1 and not greedy_flags[index]]:
        rows = copy_to_device(indices, torch.int64)
        top_p = copy_to_device([requests[i].sampling.top_p for i in indices], torch.float32)
        probabilities[rows] = _keep_nucleus(probabilities[rows], top_p[:, None])

    # Samples a vocabulary block, then a token in it: cumsum and argmax are slow over long rows.
    blocks = probabilities.unflatten(1, (-1, _choose_block_size(probabilities.shape[1])))
    rows = torch.arange(len(requests), device=logits.device)
    uniform_samples = copy_to_device(
        list(map(Request.get_uniform_samples, requests, reply_indices, strict=True)), torch.float64
    )
    greedy_mask = copy_to_device(greedy_flags, torch.bool)
    block = blocks.amax(2).argmax(1) if any(greedy_flags) else rows
    if not all(greedy_flags):
        block = torch.where(greedy_mask, block, _sample_categorical(blocks.sum(2), uniform_samples[:, :1]))
    candidates = blocks[rows, block]
    block_offsets = torch.where(
        greedy_mask, candidates.argmax(1), _sample_categorical(candidates, uniform_samples[:, 1:])
    )
    tokens, logprobs = block * blocks.shape[2] + block_offsets, candidates[rows, block_offsets].log()
    return list(map(SampledToken, tokens.tolist(), logprobs.tolist(), alternatives, strict=True))


def _sample_categorical(weights: Tensor, uniform: Tensor) -> Tensor:
    sums = weights.cumsum(1, dtype=torch.float64)
    return (sums <= uniform * sums[:, -1:]).sum(1).clamp_(max=weights.shape[1] - 1)


def _keep_nucleus(probabilities: Tensor, top_p: Tensor) -> Tensor:
    """Zeroes, in place, the tokens outside each row's nucleus. `top_p` is [rows, 1]."""

    def find_threshold(sorted_probabilities: Tensor, top_p: Tensor) -> Tensor:
        last_indices = (
            (sorted_probabilities.cumsum(1) < top_p).sum(1, keepdim=True).clamp_(max=sorted_probabilities.shape[1] - 1)
        )
        return sorted_probabilities.gather(1, last_indices)

    top_k = probabilities.topk(min(NUCLEUS_TOP_K, probabilities.shape[1])).values
    thresholds = find_threshold(top_k, top_p)
    if len(overflow_rows := (top_k.sum(1) < top_p[:, 0]).nonzero()[:, 0]):
        thresholds[overflow_rows] = find_threshold(
            probabilities[overflow_rows].sort(descending=True).values, top_p[overflow_rows]
        )
    return probabilities.masked_fill_(probabilities < thresholds, 0)


@cache
def _choose_block_size(vocabulary_size: int) -> int:
    return max(size for size in range(1, 257) if vocabulary_size % size == 0)
