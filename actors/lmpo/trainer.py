"""Trains the composer through the frozen model: the supervised warm start, then LMPO."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ...memory_hierarchy.composer.blobs import pack_blob, unpack_blob
from ...memory_hierarchy.composer.composer import Composer
from ...memory_hierarchy.composer.drafting.network import DraftingNetwork
from ...memory_hierarchy.composer.layout import split_words
from ...memory_hierarchy.composer.network import batch_inputs
from ...memory_hierarchy.composer.settings import ComposerSettings
from ...memory_hierarchy.model_settings import ModelSettings
from ...memory_hierarchy.models.backbone import load_backbone
from ...memory_hierarchy.models.linear import optimize_linear_layers
from ...memory_hierarchy.models.tokenization import get_token_count
from ...protocols.errors import InputError, TooLongError
from ...protocols.latents import ComposerInput, Latents
from ...protocols.rollouts import Example, Group
from ..engine.chat import ChatFormat
from .drafter_training import DrafterTraining
from .loss import compute_advantages, compute_clipped_loss
from .metrics import StepMetrics
from .optimiser import Optimiser, all_reduce_tensor, get_rank_and_world_size
from .rehearsal import Rehearsal
from .scoring import Scorer, TrainedTurn, split_micro_batches
from .settings import LmpoSettings, WarmStartSettings
from .totals import LmpoTotals

MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}

Objective = Callable[[Sequence[TrainedTurn], Tensor], Tensor]
"""A micro-batch's part of the loss, from its turns and their tokens' log-probabilities."""


class Trainer:
    """With `torch.distributed` initialised, call every rank with the same arguments; each computes its partition."""

    def __init__(
        self,
        model: ModelSettings,
        composer_settings: ComposerSettings,
        warm_start: WarmStartSettings,
        lmpo: LmpoSettings,
        seed: int,
        before_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self.backbone = optimize_linear_layers(load_backbone(model))
        self.composer = Composer(model, composer_settings, seed, self.backbone)
        self.scorer = Scorer(self.backbone, get_token_count(self.composer.tokenizer))
        self._chat = ChatFormat(self.composer.tokenizer)
        self._warm_start, self._lmpo, self._seed, self._before_batch = warm_start, lmpo, seed, before_batch
        self._rehearsal = Rehearsal()
        self._totals = LmpoTotals()
        network = self.composer.network
        self._drafter = (
            DrafterTraining(network, self.composer.tokenizer) if isinstance(network, DraftingNetwork) else None
        )
        # The drafter has its own phase. The others train the weights that the frozen model's gradient reaches.
        weights = {name: weight for name, weight in self.composer.trained.items() if not name.startswith("pointer.")}
        # Each phase has its own moments: the warm start's do not estimate the scale of LMPO's gradients.
        self._optimisers = {"warm_start": Optimiser(weights, warm_start), "lmpo": Optimiser(weights, lmpo)}
        if self._drafter:
            self._optimisers["drafter"] = self._drafter.optimiser

    def run_drafter_step(self, examples: Sequence[Example], step: int, step_count: int) -> StepMetrics:
        """Trains the drafting composer's pointer network, with no pass through the frozen model."""
        if self._drafter is None:
            raise InputError("Only the drafting composer has a drafter. Set composer.readout=drafting.")
        rng = random.Random(f"drafter {self._seed} {step}")
        with self._enable_dropout(rng.getrandbits(62)):
            return self._drafter.run_step(examples, step, step_count, rng, self._before_batch)

    def run_warm_start_step(self, examples: Sequence[Example], step: int) -> StepMetrics:
        """Cross-entropy per token on the replies, plus the read-out's own loss per example. Steps count from 0.

        An example that exceeds a token limit is skipped.
        """
        start_time, network = time.perf_counter(), self.composer.network
        rng = random.Random(f"{self._seed} {step}")
        examples = list(filter(self._fits_limits, examples))
        select_examples = self._drafter.select_frame_examples if self._drafter else self._select_rehearsed_examples
        selected_examples = select_examples(examples, rng)
        reply_ids = [
            self._chat.encode_reply(example.reply) if is_scored else () for example, _, is_scored in selected_examples
        ]
        token_count = sum(map(len, reply_ids))
        turns, replies = [], defaultdict[ComposerInput, list[str]](list)
        for (example, composer_input, _), ids in zip(selected_examples, reply_ids, strict=True):
            placeholder_latents = Latents(b"", network.count_latents(composer_input), network.placement, composer_input)
            prompt = self._chat.prompt(example.messages, placeholder_latents)
            turns.append(TrainedTurn(composer_input, prompt, ids, weight=1 / max(1, token_count)))
            replies[composer_input].append(example.reply)
        turn_indices = {id(turn): index for index, turn in enumerate(turns)}
        losses = torch.zeros(len(turns), device=self.backbone.device)

        def compute_loss(batch: Sequence[TrainedTurn], logprobs: Tensor) -> Tensor:
            reply_lengths = [len(turn.reply_ids) for turn in batch]
            for turn, turn_logprobs in zip(batch, logprobs.detach().split(reply_lengths), strict=True):
                losses[turn_indices[id(turn)]] = -turn_logprobs.sum()
            return -(logprobs * _build_token_weights(batch, logprobs)).sum()

        optimiser = self._optimisers["warm_start"]
        optimiser.zero_grad()
        with self._enable_dropout(rng.getrandbits(62)):
            max_tokens = self._warm_start.micro_batch_tokens
            loss = self._accumulate_gradients(_partition_by_rank(turns), compute_loss, max_tokens, replies, len(turns))
        loss = float(all_reduce_tensor(losses.new_tensor([loss], dtype=torch.float64)))
        gradient_norm = optimiser.apply_gradients(step)
        for (example, _, is_scored), example_loss in zip(
            selected_examples, all_reduce_tensor(losses).tolist(), strict=True
        ):
            if is_scored and math.isfinite(example_loss):
                self._rehearsal.record_loss(example.reply, example_loss)
        return StepMetrics(loss, token_count, gradient_norm, time.perf_counter() - start_time)

    def _select_rehearsed_examples(
        self, examples: Sequence[Example], rng: random.Random
    ) -> list[tuple[Example, ComposerInput, bool]]:
        network = self.composer.network
        inputs = network.prepare_inputs([example.request for example in examples])
        hits = [
            index is not None and split_words(example.request.sources[index].reply) == split_words(example.reply)
            for example, index in zip(examples, map(network.select_source, inputs), strict=True)
        ]
        selected = self._rehearsal.select_examples(examples, hits, self._warm_start.rehearsals, rng)
        inputs += network.prepare_inputs([example.request for example, _ in selected[len(inputs) :]])
        return [(example, input, is_scored) for (example, is_scored), input in zip(selected, inputs, strict=True)]

    def _fits_limits(self, example: Example) -> bool:
        try:
            self.composer.network.check_request(example.request)
        except TooLongError:
            return False
        length = len(self._chat.prompt(example.messages).token_ids) + len(self._chat.encode_reply(example.reply))
        return length + self.composer.settings.max_latents <= self.backbone.config.max_position_embeddings

    def add_replies(self, replies: Iterable[str]) -> None:
        """Call after a restore, with the replies that examples recall: a checkpoint holds only their digests."""
        self._rehearsal.add_replies(replies)

    def run_lmpo_step(self, groups: Sequence[Group], step: int) -> StepMetrics:
        """One update on every turn of every sample. Steps count from 0."""
        rank, world_size = get_rank_and_world_size()
        self.begin_lmpo_step()
        for group in groups[rank::world_size]:
            self.accumulate_group(group)
        return self.finish_lmpo_step(step)

    def begin_lmpo_step(self) -> None:
        self._optimisers["lmpo"].zero_grad()
        self._totals = LmpoTotals()

    def accumulate_group(self, group: Group) -> None:
        """Adds the group's gradient on this rank alone, so that training can overlap the step's other rollouts."""
        start_time, totals, turns = time.perf_counter(), self._totals, _build_trained_turns(group)

        def compute_loss(batch: Sequence[TrainedTurn], logprobs: Tensor) -> Tensor:
            sampler_logprobs = logprobs.new_tensor([logprob for turn in batch for logprob in turn.sampler_logprobs])
            old_logprobs = sampler_logprobs if self._lmpo.correction else logprobs.detach()
            weights = _build_token_weights(batch, logprobs)
            loss, clipped = compute_clipped_loss(logprobs, old_logprobs, weights, self._lmpo.clip)
            totals.add_tokens(logprobs.detach() - sampler_logprobs, clipped)
            return loss

        loss = self._accumulate_gradients(_group_by_input(turns), compute_loss, self._lmpo.micro_batch_tokens, {}, 1)
        totals.add_group(group, loss, has_signal=bool(turns))
        totals.seconds += time.perf_counter() - start_time

    def finish_lmpo_step(self, step: int) -> StepMetrics:
        """Applies the mean gradient over all ranks' groups. Every rank must call it."""
        start_time, totals = time.perf_counter(), self._totals.all_reduce(self.backbone.device)
        gradient_norm = self._optimisers["lmpo"].apply_gradients(step, scale=1 / max(1, totals.group_count))
        totals.seconds += time.perf_counter() - start_time
        return totals.to_metrics(gradient_norm)

    def _accumulate_gradients(
        self,
        turns_by_input: Mapping[ComposerInput, Sequence[TrainedTurn]],
        compute_loss: Objective,
        max_tokens: int | None,
        replies: Mapping[ComposerInput, Sequence[str]],
        example_count: int,
    ) -> float:
        """Accumulates the gradient in the composer, and returns the loss. `example_count` divides the read-out's."""
        max_tokens = max_tokens or MICRO_BATCH_TOKENS[self.backbone.device.type]
        total_loss = torch.zeros(1, dtype=torch.float64, device=self.backbone.device)
        network = self.composer.network
        for inputs in batch_inputs(list(turns_by_input), int(max_tokens / network.layer_fraction)):
            self._before_batch()
            input_latents, readout_loss = network.compute_latents_and_loss(
                inputs, [replies.get(composer_input, ()) for composer_input in inputs]
            )
            latents, bounds = torch.cat(list(input_latents)), pairwise(accumulate(map(len, input_latents), initial=0))
            latent_rows = {composer_input: range(*bound) for composer_input, bound in zip(inputs, bounds, strict=True)}
            # Micro-batches stop at this leaf, so each input goes through the composer once, in both directions.
            latents_leaf = latents.detach().requires_grad_()
            latents_leaf.grad = gradient = torch.zeros_like(latents_leaf)
            input_turns = [
                turn for composer_input in inputs for turn in turns_by_input[composer_input] if turn.reply_ids
            ]
            for batch in split_micro_batches(input_turns, latent_rows, max_tokens):
                self._before_batch()
                loss = compute_loss(batch, self.scorer.compute_logprobs(batch, latent_rows, latents_leaf))
                self._before_batch()
                loss.backward()
                total_loss += loss.detach()
            self._before_batch()
            ((latents * gradient).sum() + readout_loss / example_count).backward()
        return float(total_loss)

    @contextmanager
    def _enable_dropout(self, seed: int) -> Iterator[None]:
        """Seeded, so that a restarted learner samples the same masks as an uninterrupted one."""
        with torch.random.fork_rng():
            torch.manual_seed(seed + get_rank_and_world_size()[0])
            self.composer.train()
            try:
                yield
            finally:
                self.composer.eval()

    def checkpoint(self) -> bytes:
        """The composer's weights, the optimiser states and the rehearsal state, as one safetensors blob."""
        tensors = {
            f"{phase}:{key}": t
            for phase, optimiser in self._optimisers.items()
            for key, t in optimiser.get_state().items()
        }
        tensors["composer"] = torch.frombuffer(bytearray(self.composer.export()), dtype=torch.uint8)
        return pack_blob("checkpoint", tensors, {"rehearsal": asdict(self._rehearsal) | {"replies": {}}})

    def restore_checkpoint(self, blob: bytes) -> None:
        tensors, header = unpack_blob("checkpoint", blob)
        self.composer.load(tensors["composer"].numpy().tobytes())
        self._rehearsal = Rehearsal(**header["rehearsal"])
        for phase, optimiser in self._optimisers.items():
            optimiser.load_state({key.removeprefix(f"{phase}:"): tensor for key, tensor in tensors.items()})


def _build_trained_turns(group: Group) -> list[TrainedTurn]:
    """The turns with latents and a nonzero advantage. A token's weight is advantage / group tokens."""
    token_count = sum(len(completion.reply_ids) for sample in group.samples for completion in sample.completions)
    turns = []
    for sample, advantage in zip(
        group.samples, compute_advantages([sample.reward for sample in group.samples]), strict=True
    ):
        for completion in sample.completions:
            prompt, ids = completion.prompt, completion.reply_ids
            if len(ids) != len(completion.logprobs) or not math.isfinite(sum(completion.logprobs)):
                raise InputError(
                    f"A reply to {group.task_id} lacks finite log-probabilities. Record one for every token."
                )
            if advantage and ids and prompt.latents is not None:
                weight = advantage / token_count
                temperature = group.temperature or 1.0  # Greedy replies are recorded at 1.
                composer_input = prompt.latents.composer_input
                turns.append(TrainedTurn(composer_input, prompt, ids, temperature, weight, completion.logprobs))
    return turns


def _build_token_weights(turns: Sequence[TrainedTurn], like: Tensor) -> Tensor:
    return like.new_tensor([turn.weight for turn in turns for _ in turn.reply_ids])


def _group_by_input(turns: Sequence[TrainedTurn]) -> dict[ComposerInput, list[TrainedTurn]]:
    turns_by_input = defaultdict[ComposerInput, list[TrainedTurn]](list)
    for turn in turns:
        turns_by_input[turn.composer_input].append(turn)
    return turns_by_input


def _partition_by_rank(turns: Sequence[TrainedTurn]) -> dict[ComposerInput, list[TrainedTurn]]:
    """Assigns each ComposerInput to the least-loaded rank, by descending reply token count. All ranks agree."""
    turns_by_input = _group_by_input(turns)
    token_counts = {
        composer_input: sum(len(turn.reply_ids) for turn in input_turns)
        for composer_input, input_turns in turns_by_input.items()
    }
    rank, world_size = get_rank_and_world_size()
    loads, partition = [0] * world_size, {}
    for composer_input in sorted(turns_by_input, key=token_counts.__getitem__, reverse=True):
        least_loaded_rank = loads.index(min(loads))
        loads[least_loaded_rank] += token_counts[composer_input]
        if least_loaded_rank == rank:
            partition[composer_input] = turns_by_input[composer_input]
    return partition
