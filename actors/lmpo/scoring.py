"""Log-probabilities of replies under the frozen model, differentiable in the latents."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...memory_hierarchy.composer.tree import PrefixKVCache, run_tree
from ...protocols.generation import Prompt
from ...protocols.latents import ComposerInput, Latents

PROMPT_CACHE_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}
MAX_LOGITS = 1 << 26
"""More logits than this are computed in chunks, and recomputed in the backward pass."""

type LatentRows = Mapping[ComposerInput, range]
"""The rows that each input has in a tensor of concatenated latents."""


@dataclass(frozen=True, slots=True)
class TrainedTurn:
    composer_input: ComposerInput
    prompt: Prompt
    """`prompt.latents` must be set. Its `data` is not read: the learner recomputes it from `composer_input`."""
    reply_ids: tuple[int, ...]
    temperature: float = 1.0
    weight: float = 1.0
    """The weight of each reply token in the step's loss."""
    sampler_logprobs: tuple[float, ...] = ()


class Scorer:
    def __init__(self, backbone: Any, token_count: int) -> None:
        """`token_count` is the tokenizer's size. As in the sampler, logits past it are masked."""
        self._token_count = token_count
        self._decoder = backbone.base_model
        self._head = backbone.get_output_embeddings()
        self._vocabulary_size = backbone.config.vocab_size
        self._prompt_cache = PrefixKVCache(self._decoder, PROMPT_CACHE_BYTES[backbone.device.type])

    def compute_logprobs(self, turns: Sequence[TrainedTurn], latent_rows: LatentRows, latents: Tensor) -> Tensor:
        """The log-probability of every reply token, in turn order. `latents` is [rows, hidden]."""
        # Nothing before the latents depends on them, so it needs no gradient and stays valid from step to step.
        self._prompt_cache.encode_sequences([turn.prompt.token_ids[: turn.prompt.latents_at] for turn in turns])
        tree = self._prompt_cache.build_tree([_build_symbols(turn, latent_rows) for turn in turns])
        prediction_rows = [path[-len(turn.reply_ids) :] for path, turn in zip(tree.paths, turns, strict=True)]
        # Equal continuations share a row, and with it their logits.
        unique_rows, row_of_token = np.unique(np.concatenate(prediction_rows), return_inverse=True)
        states, _ = run_tree(self._decoder, tree, unique_rows, latents, self._prompt_cache.keys_values)

        rows = torch.from_numpy(row_of_token).to(states.device)
        targets = torch.tensor([token for turn in turns for token in turn.reply_ids], device=states.device)
        temperatures = torch.tensor([t.temperature for t in turns for _ in t.reply_ids], device=states.device)
        logprobs = torch.zeros(len(targets), device=states.device)
        chunk_rows = max(1, MAX_LOGITS // self._vocabulary_size)
        for temperature in {turn.temperature for turn in turns}:
            for start in range(0, len(states), chunk_rows):
                token_mask = (temperatures == temperature) & (rows >= start) & (rows < start + chunk_rows)
                arguments = (
                    states[start : start + chunk_rows],
                    rows[token_mask] - start,
                    targets[token_mask],
                    temperature,
                )
                chunk_logprobs: Any = (
                    self._gather_logprobs(*arguments)
                    if len(states) <= chunk_rows
                    else checkpoint(self._gather_logprobs, *arguments, use_reentrant=False)
                )
                logprobs = logprobs.masked_scatter(token_mask, chunk_logprobs)
        return logprobs

    def _gather_logprobs(self, states: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logits = self._head(states)[:, : self._token_count].float()
        return (logits if temperature == 1 else logits / temperature).log_softmax(dim=-1)[rows, targets]


def _build_symbols(turn: TrainedTurn, latent_rows: LatentRows) -> tuple[int, ...]:
    """The model's input: the prompt with its latents, then the reply without its last token."""
    latent_symbols = [~row for row in latent_rows[turn.composer_input]]
    symbols: list[int] = []
    for segment in turn.prompt.segments:
        symbols += latent_symbols if isinstance(segment, Latents) else segment
    return (*symbols, *turn.reply_ids[:-1])


def split_micro_batches(
    turns: Sequence[TrainedTurn], latent_rows: LatentRows, max_tokens: int
) -> Iterator[list[TrainedTurn]]:
    """Batches turns in prefix order: at most `max_tokens` distinct positions from the latents on, or one turn."""
    batch: list[TrainedTurn] = []
    token_count, previous_symbols = 0, ()
    for symbols, turn in sorted(
        ((_build_symbols(turn, latent_rows), turn) for turn in turns), key=lambda pair: pair[0]
    ):
        shared_length = sum(
            1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(previous_symbols, symbols, strict=False))
        )
        # Text before the latents stores no activations, only keys and values, which take about a tenth of the memory.
        latents_at = turn.prompt.latents_at
        added_token_count = len(symbols) - max(shared_length, latents_at) + max(0, latents_at - shared_length) // 10
        if batch and token_count + added_token_count > max_tokens:
            yield batch
            batch, token_count, added_token_count = [], 0, len(symbols) - latents_at + latents_at // 10
        batch.append(turn)
        token_count, previous_symbols = token_count + added_token_count, symbols
    if batch:
        yield batch
