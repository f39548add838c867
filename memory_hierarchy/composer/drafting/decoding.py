"""Scores and generates drafts. A word's probability sums over all positions that hold it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .pointer import PointerNetwork, Prediction
from .positions import END, START, Kind, Positions, hash_words
from .words import MAX_WORDS, Words

_FIXED_GAPS = ("", " ")
_ANY_GAP = "\0any"
"""The gap before a draft's first word and before its end, neither of which is written."""


class GeneratedDraft(NamedTuple):
    words: Words
    logprobs: tuple[float, ...]
    """Of each word with its gap, and of the end, given that the word is at some position."""
    confidence: float
    """The estimated probability that the whole draft is the right reply."""


def compute_logprobs(network: PointerNetwork, positions: Positions, drafts: Sequence[Words]) -> tuple[Tensor, Tensor]:
    """[requests, steps]: the log-probability of each word with its gap, and of the word being at some position.

    A word that is at no position gets the probability of that event. Steps past a draft's end are zero.
    """

    def pad_ids(sequences: Sequence[Sequence[str]]) -> Tensor:
        ids = [torch.tensor(hash_words(sequence)) for sequence in sequences]
        return pad_sequence(ids, batch_first=True, padding_value=0).to(positions.word_ids.device)

    word_ids = pad_ids([(START, *draft.words, END) for draft in drafts])
    gap_ids = pad_ids([(_ANY_GAP, *draft.gaps[1:], _ANY_GAP)[: len(draft.gaps) + 1] for draft in drafts])
    prediction, _ = network.predict(positions, network.encode(positions), word_ids[:, :-1])
    logprobs, present_logprobs = _score_words(positions, prediction, word_ids[:, 1:], gap_ids)
    is_step = word_ids[:, 1:] != 0
    return logprobs * is_step, present_logprobs * is_step


def _score_words(
    positions: Positions, prediction: Prediction, word_ids: Tensor, gap_ids: Tensor
) -> tuple[Tensor, Tensor]:
    probabilities, gap_probabilities = prediction.pointer_logits.softmax(-1), prediction.gap_logits.softmax(-1)
    is_word = (word_ids[..., None] == positions.word_ids[:, None]) & (positions.kinds != Kind.PROFILE)[:, None]
    word_probabilities = probabilities[..., :-1] * is_word
    own_gap_mass = (word_probabilities * (gap_ids[..., None] == positions.gap_ids[:, None])).sum(dim=-1)
    word_mass = word_probabilities.sum(dim=-1)
    is_fixed_gap = gap_ids[..., None] == gap_ids.new_tensor(hash_words(_FIXED_GAPS))
    fixed_gap_probability = (gap_probabilities[..., 1:] * is_fixed_gap).sum(dim=-1)
    # The small term keeps a gradient for the word where no choice gives its gap.
    joint = gap_probabilities[..., 0] * own_gap_mass + (fixed_gap_probability + 1e-6) * word_mass
    joint = torch.where(gap_ids == hash(_ANY_GAP), word_mass, joint)
    logprobs = (torch.where(is_word.any(dim=-1), joint, probabilities[..., -1]) + 1e-20).log()
    return logprobs, (probabilities[..., :-1].sum(dim=-1) + 1e-20).log()


@torch.no_grad()
def generate_drafts(
    network: PointerNetwork, positions: Positions, inputs: Sequence[Words], seeds: Sequence[int | None]
) -> list[GeneratedDraft]:
    """Greedy where the seed is None. `inputs` holds each request's words by position."""
    device = positions.word_ids.device
    encoded, state = network.encode(positions), None
    word_types = _find_first_equal(positions.word_ids)
    generators = [None if seed is None else torch.Generator().manual_seed(seed) for seed in seeds]
    drafts: list[list[tuple[str, str]]] = [[] for _ in inputs]
    logprobs, present_logprobs = [], []
    active_rows, word_ids = set(range(len(inputs))), torch.full((len(inputs), 1), hash(START), device=device)
    # A draft that outgrows its whole input is repeating itself.
    max_lengths = [min(MAX_WORDS, len(words.words)) for words in inputs]
    while active_rows:
        prediction, state = network.predict(positions, encoded, word_ids, state)
        probabilities = prediction.pointer_logits[:, 0, :-1].softmax(dim=-1)
        best_types = torch.zeros_like(probabilities).scatter_add_(1, word_types, probabilities).argmax(1, keepdim=True)
        indices = (probabilities * (word_types == best_types)).argmax(dim=1).tolist()
        gap_probabilities = prediction.gap_logits[:, 0].softmax(dim=-1).cpu()
        words, gaps = [END] * len(inputs), [_ANY_GAP] * len(inputs)
        for row in sorted(active_rows):
            if generator := generators[row]:
                indices[row] = int(probabilities[row].cpu().multinomial(1, generator=generator))
            words[row] = inputs[row].words[indices[row]]
            if drafts[row] and words[row] != END:
                gaps[row] = _choose_gap(inputs[row].gaps[indices[row]], gap_probabilities[row], generator)
            drafts[row].append((words[row], gaps[row] if drafts[row] else " "))
            if words[row] == END or len(drafts[row]) > max_lengths[row]:
                active_rows.remove(row)
        word_ids, gap_ids = (torch.tensor(hash_words(texts), device=device)[:, None] for texts in (words, gaps))
        step_logprobs, step_present_logprobs = _score_words(positions, prediction, word_ids, gap_ids)
        logprobs.append(step_logprobs)
        present_logprobs.append(step_present_logprobs)
    results = []
    for draft, row_logprobs, row_present_logprobs in zip(
        drafts, torch.cat(logprobs, dim=1), torch.cat(present_logprobs, dim=1), strict=True
    ):
        words = Words(tuple(word for word, _ in draft[:-1]), tuple(gap for _, gap in draft[:-1]))
        sampler_logprobs = (row_logprobs - row_present_logprobs)[: len(draft)].tolist()
        results.append(GeneratedDraft(words, tuple(sampler_logprobs), float(row_logprobs[: len(draft)].sum().exp())))
    return results


def _choose_gap(own_gap: str, probabilities: Tensor, generator: torch.Generator | None) -> str:
    choices = (own_gap, *_FIXED_GAPS)
    if generator:
        return choices[int(probabilities.multinomial(1, generator=generator))]
    weights = probabilities.tolist()
    return max(choices, key=lambda gap: sum(w for choice, w in zip(choices, weights, strict=True) if choice == gap))


def _find_first_equal(ids: Tensor) -> Tensor:
    """For each position, the first position of its row that has the same id."""
    return (ids[:, :, None] == ids[:, None]).byte().argmax(dim=-1)
