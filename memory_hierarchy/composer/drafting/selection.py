"""Decides whether to use memory, and selects the sources that the pointer network reads."""

import math
import statistics
from collections import defaultdict
from dataclasses import replace

from ....protocols.latents import ComposerRequest
from .positions import VOTE_SHARPNESS
from .words import compute_template, split_text

_MIN_CHANCE_SOURCES = 16
_MAX_CHANCE_SIMILARITY = 0.3
_MAX_MARGIN = 0.35


def is_related(request: ComposerRequest, min_similarity: float) -> bool:
    """Whether the nearest source is similar enough to use.

    In a large bank some entry resembles any task by chance. The last of many sources shows by how much, so the
    threshold rises by its similarity, times the fraction of the task's text that is in no source's task. A paraphrase
    also has new words, so the rise is small unless the task is much longer than the sources' tasks.
    """
    similarities = [source.similarity for source in request.sources]
    margin = max(similarities, default=-math.inf) - min_similarity
    if not 0 <= margin < _MAX_MARGIN or len(similarities) < _MIN_CHANCE_SOURCES:
        return margin >= 0
    task_words, *word_lists = (
        [word.casefold() for word in split_text(task).words if word[0].isalnum()]
        for task in (request.task, *(source.task for source in request.sources))
    )
    source_words = set().union(*word_lists)
    unmatched_length = sum(len(word) for word in task_words if word not in source_words)
    unmatched_fraction = unmatched_length / max(1, sum(map(len, task_words)))
    length_ratio = len(task_words) / max(1, 2 * statistics.fmean(map(len, word_lists)))
    length_factor = min(length_ratio, length_ratio**2)
    return margin >= unmatched_fraction * length_factor * min(*similarities, _MAX_CHANCE_SIMILARITY)


def select_sources(request: ComposerRequest) -> tuple[ComposerRequest, tuple[int, ...]]:
    """The request with at most `max_sources` sources, most similar first, and their indices in `request`.

    The nearest source of each reply template comes before the second of any, since a draft can use only the words
    that it is given. Those left out still count, in the `support` of the sources with their template.
    """
    sources, indices_by_template = request.sources, defaultdict[tuple[str, bool], list[int]](list)
    for index in sorted(range(len(sources)), key=lambda index: -sources[index].similarity):
        source = sources[index]
        indices_by_template[compute_template(source.task, source.reply), source.success].append(index)
    candidates = []
    for indices in indices_by_template.values():
        similarities = [sources[index].similarity for index in indices]
        support = sum(math.exp(VOTE_SHARPNESS * (similarity - similarities[0])) for similarity in similarities)
        candidates += [(rank, -sources[index].similarity, index, support) for rank, index in enumerate(indices)]
    selected = sorted(sorted(candidates)[: request.max_sources], key=lambda candidate: candidate[1:])
    selected_sources = tuple(
        replace(sources[index], support=1.0 if rank else support) for rank, _, index, support in selected
    )
    return replace(request, sources=selected_sources), tuple(index for _, _, index, _ in selected)
