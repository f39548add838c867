"""The drafting composer's trained part: a pointer network that writes a draft, and the frames that carry it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ....protocols.latents import ComposerInput, ComposerRequest, Draft
from ...models.tokenization import PlainTokenizer
from ..input_tokenizer import InputTokenizer
from ..network import ComposerNetwork
from ..settings import ComposerSettings
from .decoding import GeneratedDraft, compute_logprobs, generate_drafts
from .frames import Frames
from .pointer import PointerNetwork
from .positions import Positions, build_positions, count_positions
from .selection import is_related, select_sources
from .word_features import WordEncoder
from .words import MAX_WORDS, Words, join_words, split_text

MIN_ANSWER_CONFIDENCE = 0.02
"""A draft that is less likely than this to be the right reply is a hint."""
_BATCH_POSITIONS = {"cpu": 2048, "cuda": 32768}


class DraftingNetwork(ComposerNetwork):
    def __init__(
        self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, settings: ComposerSettings
    ) -> None:
        super().__init__()
        embedding_layer: Any = backbone.get_input_embeddings()
        self.device = backbone.device
        self._settings = settings
        self._input_tokenizer = InputTokenizer(tokenizer, settings)
        self._reply_tokenizer = PlainTokenizer(tokenizer, is_continuation=True)
        self._word_encoder = WordEncoder(embedding_layer.weight, self._reply_tokenizer)
        self.pointer = PointerNetwork(self._word_encoder.feature_size).to(self.device)
        self.frames = Frames(embedding_layer.weight, tokenizer, settings.max_latents)
        self.placement, self.layer_fraction = "user", 1e-3
        # The budget shapes the weights only through the frame, which is the same for any budget from 16 up.
        self.header = {"readout": settings.readout, "role": settings.role, "latents": 4 * self.frames.side_length}
        self.runtime_settings = settings.max_latents, settings.min_similarity

    def prepare_inputs(self, requests: Sequence[ComposerRequest]) -> list[ComposerInput]:
        distinct_requests = list(dict.fromkeys(requests))
        selections = {request: self._select_sources(request) for request in distinct_requests}
        inputs = {
            request: replace(self._input_tokenizer.tokenize(selected), draft=Draft())
            for request, (selected, _) in selections.items()
        }
        min_similarity = self._settings.min_similarity
        related_requests = [request for request in distinct_requests if is_related(request, min_similarity)]
        selected_requests = [selections[request][0] for request in related_requests]
        for indices, positions, words in self._iterate_batches(selected_requests):
            seeds = [selected_requests[index].seed for index in indices]
            for index, generated in zip(indices, generate_drafts(self.pointer, positions, words, seeds), strict=True):
                request = related_requests[index]
                inputs[request] = replace(inputs[request], draft=self._record_draft(generated, selections[request][1]))
        return [inputs[request] for request in requests]

    def check_request(self, request: ComposerRequest) -> None:
        self._input_tokenizer.tokenize(replace(request, sources=()))

    def make_draft(self, text: str) -> Draft:
        """A draft of `text`. One that does not fit in the latents is a hint, since repeating it would be wrong."""
        token_ids = self._reply_tokenizer.encode_ids(text)
        max_length = self._settings.max_latents - 2 * self.frames.side_length
        return Draft(text, tuple(token_ids[:max_length]), is_hint=len(token_ids) > max_length)

    def count_latents(self, composer_input: ComposerInput) -> int:
        return self.frames.count_latents(composer_input.draft or Draft())

    def compute_latents_and_loss(
        self, inputs: Sequence[ComposerInput], replies: Sequence[Sequence[str]] = ()
    ) -> tuple[Sequence[Tensor], Tensor]:
        latents = [self.frames(composer_input.draft or Draft()) for composer_input in inputs]
        return latents, torch.zeros((), device=self.device)

    def score_replies(
        self, requests: Sequence[ComposerRequest], replies: Sequence[str]
    ) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Yields batches of request indices, with the two differentiable results of `compute_logprobs` for them."""
        for indices, positions, _ in self._iterate_batches([self._select_sources(request)[0] for request in requests]):
            yield indices, *compute_logprobs(self.pointer, positions, [split_text(replies[index]) for index in indices])

    def _select_sources(self, request: ComposerRequest) -> tuple[ComposerRequest, tuple[int, ...]]:
        self._input_tokenizer.check_similarities(request)
        return select_sources(request if self._settings.role else replace(request, profile=""))

    def _record_draft(self, generated: GeneratedDraft, source_indices: tuple[int, ...]) -> Draft:
        draft = self.make_draft(join_words(generated.words))
        is_unreliable = generated.confidence < MIN_ANSWER_CONFIDENCE or len(generated.words.words) >= MAX_WORDS
        is_hint = draft.is_hint or is_unreliable
        return replace(draft, logprobs=generated.logprobs, source_indices=source_indices, is_hint=is_hint)

    def _iterate_batches(
        self, requests: Sequence[ComposerRequest]
    ) -> Iterator[tuple[list[int], Positions, list[Words]]]:
        """Batches requests of similar length, so that little is padding."""
        batches: list[list[int]] = []
        for length, index in sorted((count_positions(request), index) for index, request in enumerate(requests)):
            if not batches or (len(batches[-1]) + 1) * length > _BATCH_POSITIONS[self.device.type]:
                batches.append([])
            batches[-1].append(index)
        for indices in batches:
            yield indices, *build_positions([requests[index] for index in indices], self._word_encoder)
