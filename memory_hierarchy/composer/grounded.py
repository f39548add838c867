"""The grounded read-out: selects a passage of the recalled replies, and initialises the latents from its tokens."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm
from transformers import PreTrainedTokenizerFast

from ...protocols.latents import ComposerInput
from ..models.linear import apply_frozen_linear
from .layout import Passage, compute_overlap, split_passages, split_words
from .readouts import EncodedInput, Readout, ReadoutShape

ATTENTION_WIDTH = 128
CORRECTION_SCALE = 0.3
"""Relative to the embeddings' scale."""
INITIAL_VOTE_WEIGHTS = (17.0, 4.0, 6.0, 0.0)
"""Initial weights of a source's similarity, lexical similarity, success and log agreement count."""
SCALAR_GAIN = 10.0
"""Scales the scalar weights, so that they train fast enough at the matrices' learning rate."""
MIN_OVERLAP = 0.5
"""The selection loss is zero if no passage has at least this overlap with the demonstrated reply."""


def _zero_parameters(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _normalize_rms(vectors: Tensor) -> Tensor:
    return rms_norm(vectors, vectors.shape[-1:], eps=1e-8)


class GroundedReadout(Readout):
    def __init__(self, shape: ReadoutShape, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__(shape, tokenizer)
        self._decode = tokenizer.backend_tokenizer.decode
        self._decode_token = lru_cache(maxsize=1 << 16)(lambda token_id: self._decode([token_id]))
        feature_size = shape.hidden_size + shape.value_width
        self.vote = nn.Parameter(torch.tensor(INITIAL_VOTE_WEIGHTS) / SCALAR_GAIN)
        self.passage_prior = nn.Parameter(torch.tensor([1.0, 0.0]) / SCALAR_GAIN)  # Weights of is_whole and is_last.
        self.passage_query = _zero_parameters(nn.Linear(feature_size + shape.hidden_size, ATTENTION_WIDTH))
        self.passage_key = nn.Linear(feature_size, ATTENTION_WIDTH, bias=False)
        self.token_query = _zero_parameters(nn.Linear(shape.hidden_size, ATTENTION_WIDTH))
        self.token_key = nn.Linear(feature_size, ATTENTION_WIDTH, bias=False)
        self.correct = _zero_parameters(
            nn.Linear(3 * shape.hidden_size + 2 * feature_size + 1, shape.hidden_size, bias=False)
        )
        self.slot_bias = nn.Parameter(torch.zeros(shape.latent_count, shape.hidden_size))

    def forward(self, batch: Sequence[EncodedInput], replies: Sequence[Sequence[str]] = ()) -> tuple[Tensor, Tensor]:
        queries = _normalize_rms(torch.stack([encoded.queries for encoded in batch]))
        token_queries = self.token_query(queries) @ self.token_key.weight / ATTENTION_WIDTH**0.5
        copied_embeddings, correction_inputs, loss = [], [], queries.new_zeros(())
        for index, encoded in enumerate(batch):
            tokens = torch.cat([_normalize_rms(encoded.embeddings), _normalize_rms(encoded.values)], dim=1)
            candidates = split_passages(encoded.input, self.shape.latent_count, self._decode_token)
            if candidates:
                texts = [split_words(self._decode(encoded.input.token_ids[p.start : p.end])) for p in candidates]
                log_probs, selected_index = self._select_passage(encoded.input, candidates, tokens, queries[index])
                slot_mask = _build_slot_mask(candidates[selected_index], len(tokens)).to(tokens.device)
                same_text_mask = [text == texts[selected_index] for text in texts]
                confidence = log_probs[same_text_mask].exp().sum().detach()
                for reply in replies[index] if replies else ():
                    loss = loss + _compute_selection_loss(log_probs, texts, split_words(reply))
            else:
                slot_mask = tokens.new_zeros(self.shape.latent_count, len(tokens))
                slot_mask[:, -1] = 1
                confidence = tokens.new_zeros(())
            # The same logits attend among the tokens that share a slot, and over the whole input.
            logits = token_queries[index] @ tokens.T
            slot_weights = slot_mask * (4 * torch.tanh(logits / 4)).exp()
            slot_weights = slot_weights / slot_weights.sum(dim=1, keepdim=True)
            copied_embeddings.append(slot_weights @ encoded.embeddings)
            uncertainty = (1 - confidence).expand(self.shape.latent_count, 1)
            unassigned_tokens = tokens[:, : self.shape.hidden_size] * (slot_mask.sum(dim=0) == 0)[:, None]
            neighbours = [slot_weights.roll(shift, dims=1) @ unassigned_tokens for shift in (-1, 1)]
            global_context = logits.softmax(dim=1) @ tokens
            correction_inputs.append(
                torch.cat([queries[index], slot_weights @ tokens, *neighbours, global_context, uncertainty], dim=1)
            )
        multiply = linear if torch.is_grad_enabled() else apply_frozen_linear
        correction = (
            CORRECTION_SCALE
            * self.shape.embedding_scale
            * multiply(torch.stack(correction_inputs), self.correct.weight)
        )
        return torch.stack(copied_embeddings) + correction + self.slot_bias, loss

    @torch.no_grad()
    def select_source(self, composer_input: ComposerInput) -> int | None:
        return self._compute_vote(composer_input)[1] if composer_input.replies else None

    def _compute_vote(self, composer_input: ComposerInput) -> tuple[Tensor, int]:
        """Each source's log-weight, and the highest-weighted source of the reply with the largest total weight."""
        spans = composer_input.replies
        answers = [split_words(self._decode(composer_input.token_ids[span.start : span.end])) for span in spans]
        agreement = self.vote.new_tensor([[first == second for second in answers] for first in answers])
        source_features = self.vote.new_tensor([(span.similarity, span.wording, span.success) for span in spans])
        log_weights = (
            torch.cat([source_features, agreement.sum(1, keepdim=True).log()], dim=1) @ self.vote * SCALAR_GAIN
        ).log_softmax(0)
        votes = (agreement * log_weights.exp()).sum(dim=1)
        return log_weights, int(torch.where(agreement[votes.argmax()] > 0, log_weights, -torch.inf).argmax())

    def _select_passage(
        self, composer_input: ComposerInput, candidates: Sequence[Passage], tokens: Tensor, queries: Tensor
    ) -> tuple[Tensor, int]:
        """Each passage's log-probability, and the selected index. Sources vote for a reply; the role selects in it."""
        log_weights, selected_source = self._compute_vote(composer_input)
        if len(candidates) == len(log_weights):
            return log_weights, selected_source

        role_features = torch.cat([_normalize_rms(tokens[composer_input.role_at :].mean(dim=0)), queries.mean(dim=0)])
        keys = self.passage_key(_normalize_rms(torch.stack([tokens[p.start : p.end].mean(dim=0) for p in candidates])))
        prior = tokens.new_tensor([(p.is_whole, p.is_last) for p in candidates]) @ self.passage_prior * SCALAR_GAIN
        scores = prior + keys @ self.passage_query(role_features) / ATTENTION_WIDTH**0.5
        counts = [sum(p.source_index == source for p in candidates) for source in range(len(log_weights))]
        scores_by_source = scores.split(counts)
        log_probs = torch.cat(
            [
                weight + source_scores.log_softmax(0)
                for weight, source_scores in zip(log_weights, scores_by_source, strict=True)
            ]
        )
        return log_probs, sum(counts[:selected_source]) + int(scores_by_source[selected_source].argmax())


def _build_slot_mask(passage: Passage, token_count: int) -> Tensor:
    """The [slots, tokens] assignment mask. It covers one passage, since a blend of two replies matches neither."""
    slot_mask = torch.zeros(len(passage.slots), token_count)
    for slot, positions in enumerate(passage.slots):
        slot_mask[slot, list(positions)] = 1
    return slot_mask


def _compute_selection_loss(log_probs: Tensor, texts: Sequence[tuple[str, ...]], reply: tuple[str, ...]) -> Tensor:
    """Negative log-probability of the passages closest to `reply`. Needs no pass through the frozen model."""
    overlaps = [compute_overlap(text, reply) for text in texts]
    max_overlap = max(overlaps)
    if max_overlap < MIN_OVERLAP:
        return log_probs.new_zeros(())
    return -log_probs[[value == max_overlap for value in overlaps]].logsumexp(dim=0)
