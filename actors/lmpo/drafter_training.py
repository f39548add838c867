"""The drafting composer's supervised training: the pointer network's steps, and the examples for its frames."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedTokenizerFast

from ...memory_hierarchy.composer.drafting.network import DraftingNetwork
from ...memory_hierarchy.composer.drafting.selection import select_sources
from ...memory_hierarchy.composer.drafting.words import compute_template, split_text
from ...protocols.latents import ComposerInput
from ...protocols.rollouts import Example
from .metrics import StepMetrics
from .muon import Muon
from .optimiser import Optimiser, all_reduce_tensor, get_rank_and_world_size
from .random_text import RandomText
from .settings import OptimiserSettings

LEARNING_RATE, _WEIGHT_DECAY = 4e-3, 0.05
_SOURCE_DROPOUT = 0.1
_RANDOM_REPLY_RATE = 0.15
"""The fraction of examples whose replies are random text, so that the network copies replies of an unseen kind."""
_RANDOM_DRAFT_RATE = 0.6
"""The fraction of frame examples that carry random text in place of their own draft."""
_MAX_RANDOM_WORDS = 32


class DrafterTraining:
    def __init__(self, network: DraftingNetwork, tokenizer: PreTrainedTokenizerFast) -> None:
        self._network = network
        self._random_text = RandomText(tokenizer)
        self._settings = OptimiserSettings(steps=1, lr=LEARNING_RATE)
        weights = dict(network.pointer.named_parameters("pointer"))
        self.optimiser = Optimiser(weights, self._settings, Muon(weights.values(), LEARNING_RATE, _WEIGHT_DECAY))

    def run_step(
        self,
        examples: Sequence[Example],
        step: int,
        step_count: int,
        rng: random.Random,
        before_batch: Callable[[], None],
    ) -> StepMetrics:
        """One update on the cross-entropy per reply word. Every rank gets the same arguments."""
        start_time = time.perf_counter()
        examples = [self._augment_example(example, rng) for example in examples if example.request.sources]
        word_count = sum(len(split_text(example.reply).words) + 1 for example in examples)
        rank, world_size = get_rank_and_world_size()
        requests, replies = (
            [e.request for e in examples[rank::world_size]],
            [e.reply for e in examples[rank::world_size]],
        )
        self.optimiser.zero_grad()
        total_loss = torch.zeros(1, device=self._network.device)
        for _, logprobs, _ in self._network.score_replies(requests, replies):
            before_batch()
            loss = -logprobs.sum() / word_count
            loss.backward()
            total_loss += loss.detach()
        self.optimiser.settings = self._settings.model_copy(update={"steps": step_count})
        gradient_norm = self.optimiser.apply_gradients(step)
        return StepMetrics(
            float(all_reduce_tensor(total_loss)), word_count, gradient_norm, time.perf_counter() - start_time
        )

    def select_frame_examples(
        self, examples: Sequence[Example], rng: random.Random
    ) -> list[tuple[Example, ComposerInput, bool]]:
        """Given a hint, the agent is trained on the demonstrated reply. Given any other draft, to repeat it.

        Training on the demonstration after a draft that is probably right would teach inexact copying.
        """
        self._network.eval()
        selected_examples = []
        inputs = self._network.prepare_inputs([example.request for example in examples])
        for example, composer_input in zip(examples, inputs, strict=True):
            draft = composer_input.draft
            if draft and draft.token_ids and rng.random() >= _RANDOM_DRAFT_RATE:
                reply = example.reply if draft.is_hint else draft.text
            else:
                reply = self._random_text.generate_text(rng, _MAX_RANDOM_WORDS)
                draft = self._network.make_draft(reply)
            selected_examples.append((replace(example, reply=reply), replace(composer_input, draft=draft), True))
        return selected_examples

    def _augment_example(self, example: Example, rng: random.Random) -> Example:
        request = example.request
        sources = tuple(source for source in request.sources if rng.random() >= _SOURCE_DROPOUT) or request.sources
        example = replace(example, request=replace(request, sources=sources))
        return self._randomize_replies(example, rng) if rng.random() < _RANDOM_REPLY_RATE else example

    def _randomize_replies(self, example: Example, rng: random.Random) -> Example:
        """Sources with equal templates get equal random replies, so the example still teaches which one to choose."""
        request, max_words = example.request, rng.choice((4, 4, _MAX_RANDOM_WORDS, 2 * _MAX_RANDOM_WORDS))
        texts = defaultdict[str, str](lambda: self._random_text.generate_text(rng, max_words))
        sources = request.sources[: rng.choice((1, 3, None, None))]
        sources = tuple(replace(s, reply=texts[compute_template(s.task, s.reply)]) for s in sources)
        reply = texts[compute_template(request.task, example.reply)]
        request = replace(request, sources=sources)
        if rng.random() < 0.25:  # The task repeats a stored one.
            sources = (replace(sources[0], similarity=1.0), *sources[1:])
            return Example((), replace(request, task=sources[0].task, sources=sources), sources[0].reply)
        is_recalled = any(source.reply == reply for source in select_sources(request)[0].sources)
        return Example((), request, reply if is_recalled else sources[0].reply)
