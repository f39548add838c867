"""Converts requests to the pointer network's input: one position for each word of the task, profile and sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ....protocols.latents import ComposerRequest
from ..layout import compute_lexical_similarity
from .word_features import WordEncoder
from .words import Words, split_text

START, END = "\0start", "\0end"
"""No word equals these. START and END enclose each reply."""
MAX_POSITIONS = 1024
"""Sources are dropped, least similar first, until the rest fit."""
MAX_TASK_WORDS = 128
SCALAR_COUNT = 12
VOTE_SHARPNESS = 20.0


class Kind(IntEnum):
    PADDING = 0
    TASK = 1
    PROFILE = 2
    SOURCE_TASK = 3
    REPLY = 4
    START = 5
    END = 6


@dataclass(frozen=True, slots=True)
class Positions:
    """Each tensor but `distinct_features` starts with the dimensions [requests, positions]."""

    distinct_features: Tensor
    """[distinct words, features]."""
    feature_indices: Tensor
    word_ids: Tensor
    gap_ids: Tensor
    kinds: Tensor
    offsets: Tensor
    """The index within its own text."""
    scalars: Tensor
    source_priors: Tensor
    """The log-weight of the position's source, from similarity and support alone."""
    is_value: Tensor
    """Whether a reply's word also occurs in its own task."""


def hash_words(words: Sequence[str]) -> list[int]:
    """Ids are compared for equality only, and within one process, so no vocabulary is needed."""
    return list(map(hash, words))


def count_positions(request: ComposerRequest) -> int:
    return sum(len(words.words) for _, words, _ in _list_segments(request))


def _split_task(task: str) -> Words:
    """A long task keeps its start and its end, where the question usually is."""
    head = split_text(task)
    if len(head.words) <= MAX_TASK_WORDS:
        return head
    tail, half = split_text(task[-2 * MAX_TASK_WORDS :]), MAX_TASK_WORDS // 2
    return Words(head.words[:half] + tail.words[-half:], head.gaps[:half] + tail.gaps[-half:])


def _list_segments(request: ComposerRequest) -> list[tuple[Kind, Words, int]]:
    """Each text's kind, words and source index, which is -1 for the task and the profile."""
    segments = [(Kind.TASK, _split_task(request.task), -1), (Kind.PROFILE, _split_task(request.profile), -1)]
    position_count = sum(len(words.words) for _, words, _ in segments)
    for index, source in enumerate(request.sources):
        task, reply = _split_task(source.task), split_text(source.reply)
        position_count += len(task.words) + len(reply.words) + 2
        if position_count > MAX_POSITIONS:
            break
        enclosed_reply = Words((START, *reply.words, END), ("", *reply.gaps, ""))
        segments += [(Kind.SOURCE_TASK, task, index), (Kind.REPLY, enclosed_reply, index)]
    return segments


def build_positions(requests: Sequence[ComposerRequest], encoder: WordEncoder) -> tuple[Positions, list[Words]]:
    """Also returns each request's words by position. Every request needs at least one source."""
    feature_indices: dict[str, int] = {}
    rows, inputs = zip(*(_build_row(request, feature_indices) for request in requests), strict=True)
    features = encoder.encode_words(list(feature_indices))
    columns = {
        name: pad_sequence([torch.from_numpy(row[name]) for row in rows], batch_first=True).to(features.device)
        for name in rows[0]
    }
    return Positions(features, **columns), list(inputs)


def _build_row(request: ComposerRequest, feature_indices: dict[str, int]) -> tuple[dict[str, NDArray], Words]:
    """Adds the request's new words to `feature_indices`."""
    segments = _list_segments(request)
    sources = request.sources[: segments[-1][2] + 1]
    words = [word for _, segment, _ in segments for word in segment.words]
    gaps = [gap for _, segment, _ in segments for gap in segment.gaps]
    lengths = [len(segment.words) for _, segment, _ in segments]
    kinds = np.repeat([kind for kind, _, _ in segments], lengths)
    source_indices = np.repeat([index for _, _, index in segments], lengths)
    word_ids = np.array(hash_words(words))
    kinds[word_ids == hash(START)], kinds[word_ids == hash(END)] = Kind.START, Kind.END

    # Membership tables of [sources + 1, distinct words]. The last row, which index -1 selects, is the task's.
    _, types = np.unique(hash_words([word.casefold() for word in words]), return_inverse=True)
    is_task, is_reply = (kinds == Kind.TASK) | (kinds == Kind.SOURCE_TASK), kinds == Kind.REPLY
    in_task, in_reply = np.zeros((2, len(sources) + 1, len(words)), bool)
    in_task[source_indices[is_task], types[is_task]] = in_reply[source_indices[is_reply], types[is_reply]] = True
    is_value = is_reply & in_task[source_indices, types]

    similarities = np.array([source.similarity for source in sources])
    supports = np.array([source.support for source in sources])
    successes = np.array([source.success for source in sources])
    priors = VOTE_SHARPNESS * similarities + np.log(supports) + 6.0 * successes
    priors -= np.logaddexp.reduce(priors)
    weights = np.append(np.exp(priors), 0)
    task = " ".join(segments[0][1].words)
    source_tasks = [" ".join(segment.words) for kind, segment, _ in segments if kind == Kind.SOURCE_TASK]
    source_scalars = np.column_stack(
        [
            3 * (similarities - 0.6),
            10 * (similarities - similarities.max()),
            np.log(supports),
            successes,
            [3 * compute_lexical_similarity(task, source_task) for source_task in source_tasks],
            2 * weights[:-1],
            np.arange(len(sources)) == 0,
        ]
    )
    word_scalars = [
        in_task[-1, types],
        np.where(is_reply, is_value, in_reply[source_indices, types]),
        2 * (weights @ in_reply)[types],
        2 * in_reply[:-1].mean(axis=0)[types],
        (in_task & in_reply).sum(axis=0)[types] / np.maximum(1, in_task[:-1].sum(axis=0))[types],
    ]
    scalars = np.column_stack([np.pad(source_scalars, ((0, 1), (0, 0)))[source_indices], *word_scalars])
    row = {
        "word_ids": word_ids,
        "gap_ids": np.array(hash_words(gaps)),
        "kinds": kinds,
        "offsets": np.concatenate([np.arange(length) for length in lengths]),
        "feature_indices": np.array([feature_indices.setdefault(word, len(feature_indices)) for word in words]),
        "scalars": scalars.astype(np.float32),
        "source_priors": np.append(priors, 0).astype(np.float32)[source_indices],
        "is_value": is_value,
    }
    return row, Words(tuple(words), tuple(gaps))
