"""A network that writes a draft by pointing at input positions. It has no vocabulary, so it stores no reply text."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, pad

from .positions import SCALAR_COUNT, Kind, Positions

WIDTH, HEAD_COUNT, LAYER_COUNT = 128, 4, 2
GAP_CHOICE_COUNT = 3
"""The gap before a word is the one that it has in the input, none, or a space."""
_MAX_OFFSET = 63
_SIGNAL_COUNT = 7
_INITIAL_PREFIX_WEIGHT = 8.0
"""With this weight on continuing a reply that matches the whole draft, an untrained network copies the top source."""
_ALIGNMENT_DECAY = 0.8
_FEATURE_DROPOUT = 0.1


@dataclass(frozen=True, slots=True)
class DecoderState:
    """What the words written so far imply for each position."""

    step: int
    hidden: Tensor | None
    match_lengths: Tensor
    """The length of the longest suffix of the draft that ends at the position."""
    alignments: Tensor
    """A decayed count of matches up to the position, in which any of the task's words matches a value."""
    is_used: Tensor


class EncodedPositions(NamedTuple):
    states: Tensor
    """[requests, positions, WIDTH]."""
    task_cosines: Tensor
    """[requests, positions, task words]."""


class Prediction(NamedTuple):
    pointer_logits: Tensor
    """[requests, steps, positions + 1]. The last index stands for a word that is at no position."""
    gap_logits: Tensor


class PointerNetwork(nn.Module):
    def __init__(self, feature_size: int) -> None:
        super().__init__()
        self.project_features = nn.Linear(feature_size, WIDTH)
        self.project_scalars = nn.Linear(SCALAR_COUNT + 1, WIDTH)
        self.kind_embeddings = nn.Parameter(0.3 * torch.randn(len(Kind), WIDTH))
        self.offset_embeddings = nn.Parameter(0.1 * torch.randn(_MAX_OFFSET + 1, WIDTH))
        self.convolution = nn.Linear(3 * WIDTH, WIDTH)
        self.project_reply_context = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(_EncoderLayer() for _ in range(LAYER_COUNT))
        self.norm = nn.LayerNorm(WIDTH)
        self.recurrence = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.first_query = nn.Linear(WIDTH, WIDTH + _SIGNAL_COUNT)
        self.combine = nn.Sequential(nn.Linear(2 * WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.second_query = nn.Linear(WIDTH, WIDTH + _SIGNAL_COUNT)
        self.heads = nn.Linear(WIDTH, 2 + GAP_CHOICE_COUNT)
        with torch.no_grad():
            self.heads.bias.copy_(torch.tensor([0.0, 0.0, 3.0, 0.0, 0.0]))

    def encode(self, positions: Positions) -> EncodedPositions:
        is_present, task_cosines = positions.kinds != Kind.PADDING, _compare_with_task(positions)
        best_match = task_cosines.amax(dim=-1, keepdim=True)
        projected_features = self.project_features(
            dropout(positions.distinct_features, _FEATURE_DROPOUT, self.training)
        )
        states = (
            nn.functional.embedding(positions.feature_indices, projected_features)
            + self.project_scalars(torch.cat([positions.scalars, 3 * best_match], dim=-1))
            + nn.functional.embedding(positions.kinds, self.kind_embeddings)
            + nn.functional.embedding(positions.offsets.clamp(max=_MAX_OFFSET), self.offset_embeddings)
        ) * is_present[..., None]
        windows = torch.cat([pad(states, (0, 0, 1, -1)), states, pad(states, (0, 0, -1, 1))], dim=-1)
        states = states + self.convolution(windows).relu()
        # Each position also gets the mean of its own source, so that a reply is judged by its task.
        run_indices = ((positions.kinds == Kind.SOURCE_TASK) & (positions.offsets == 0)).cumsum(dim=1)
        membership = nn.functional.one_hot(run_indices).float() * is_present[..., None]
        means = membership.mT @ states / membership.sum(dim=1).clamp(min=1)[..., None]
        states = states + membership @ self.project_reply_context(means)
        for layer in self.layers:
            states = layer(states, is_present)
        return EncodedPositions(self.norm(states), task_cosines)

    def predict(
        self, positions: Positions, encoded: EncodedPositions, previous_ids: Tensor, state: DecoderState | None = None
    ) -> tuple[Prediction, DecoderState]:
        """Predicts the word after each of `previous_ids` [requests, steps], which continue `state`."""
        states = encoded.states
        signals, read_weights, state = _compute_signals(positions, previous_ids, state)
        hidden, last_hidden = self.recurrence(read_weights @ states, state.hidden)
        is_hidden = torch.isin(positions.kinds, states.new_tensor([Kind.PADDING, Kind.PROFILE, Kind.START]))
        prior = (_INITIAL_PREFIX_WEIGHT * signals[..., 0] + signals[..., 1]).masked_fill(is_hidden[:, None], -1e9)

        def compute_logits(query: Tensor) -> Tensor:
            content, signal_weights = query.split([WIDTH, _SIGNAL_COUNT], dim=-1)
            return prior + content @ states.mT / WIDTH**0.5 + (signals @ signal_weights[..., None])[..., 0]

        # The first pointer finds the analogous word in the replies; the second may take the task's word in its place.
        attention = compute_logits(self.first_query(hidden)).softmax(dim=-1)
        hidden = hidden + self.combine(torch.cat([hidden, attention @ states], dim=-1))
        analogy_gain, absent_logit, gap_logits = self.heads(hidden).split([1, 1, GAP_CHOICE_COUNT], dim=-1)
        analogy = attention @ encoded.task_cosines
        logits = compute_logits(self.second_query(hidden))
        logits = logits + pad(5 * analogy_gain * analogy, (0, logits.shape[-1] - analogy.shape[-1]))
        return Prediction(torch.cat([logits, absent_logit], dim=-1), gap_logits), replace(state, hidden=last_hidden)


class _EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor, is_present: Tensor) -> Tensor:
        query, key, value = self.project(states).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_present[:, None, None])
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


def _compare_with_task(positions: Positions) -> Tensor:
    """The cosines of each position's word with the task's words, which are the first positions; zero past them."""
    is_task, features = positions.kinds == Kind.TASK, positions.distinct_features
    task_length = max(1, int(is_task.sum(dim=1).max()))
    cosines = features @ features[positions.feature_indices[:, :task_length]].mT / features.shape[-1]
    return cosines.take_along_dim(positions.feature_indices[..., None], dim=1) * is_task[:, None, :task_length]


@torch.no_grad()
def _compute_signals(
    positions: Positions, previous_ids: Tensor, state: DecoderState | None
) -> tuple[Tensor, Tensor, DecoderState]:
    """Features of how each position continues the draft, and weights of the positions of each previous word."""
    matches = (previous_ids[..., None] == positions.word_ids[:, None]).float()
    is_value = positions.is_value.float()
    is_task_word = (matches * (positions.kinds == Kind.TASK)[:, None]).amax(dim=-1, keepdim=True)
    soft_matches = torch.maximum(matches, 0.7 * is_task_word * is_value[:, None])
    zeros = torch.zeros_like(is_value)
    state = state or DecoderState(0, None, zeros, zeros, zeros)
    lengths, alignments, used = [state.match_lengths], [state.alignments], [state.is_used]
    for match, soft_match in zip(matches.unbind(1), soft_matches.unbind(1), strict=True):
        lengths.append(match * (1 + pad(lengths[-1], (1, -1))))
        carried = torch.maximum(pad(alignments[-1], (1, -1)), alignments[-1] * is_value)
        alignments.append(soft_match + _ALIGNMENT_DECAY * carried)
        used.append(torch.maximum(used[-1], match))
    match_lengths, alignment, is_used = (torch.stack(values[1:], dim=1) for values in (lengths, alignments, used))
    read_weights = matches * (1 + match_lengths.square().clamp(max=16))
    read_weights = read_weights / read_weights.sum(dim=-1, keepdim=True).clamp(min=1)
    previous_length = pad(match_lengths, (1, -1))
    steps = state.step + 1 + torch.arange(previous_ids.shape[1], device=matches.device)
    continues_prefix = previous_length == steps[:, None]
    signals = [
        continues_prefix,
        continues_prefix * positions.source_priors[:, None].clamp(min=-6),
        previous_length >= 1,
        previous_length >= 2,
        previous_length.log1p(),
        pad(alignment * (soft_matches > 0), (1, -1)),
        is_used,
    ]
    next_state = DecoderState(int(steps[-1]), state.hidden, lengths[-1], alignments[-1], used[-1])
    return torch.stack(signals, dim=-1), read_weights, next_state
