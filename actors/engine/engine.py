"""Continuous batching over token ids and latents. A step is: schedule, run, sample, retire."""

import logging
import time
from dataclasses import dataclass, replace

import torch

from ...memory_hierarchy.model_settings import ModelSettings
from ...memory_hierarchy.models.backbone import choose_device, choose_dtype, load_backbone, load_config, load_tokenizer
from ...memory_hierarchy.models.linear import HAS_ONEDNN
from ...memory_hierarchy.models.tokenization import get_token_count
from ...protocols.errors import InputError, TooLongError
from ...protocols.generation import Completion, Prompt, Sampling
from .chat import ChatFormat
from .forward_selection import PROBE_TEXT, Forward, select_forward
from .network import Network
from .partitions import MAX_PARTITIONS, BatchPartition, PartitionExecutor, partition_batch
from .request import Request
from .sampler import sample_tokens
from .scheduler import Scheduler
from .settings import EngineSettings
from .weights import Weights, check_model_supported

PREFILL_TOKENS_PER_STEP = {"cpu": 1024, "cuda": 8192}


@dataclass(frozen=True, slots=True)
class EngineStats:
    """Totals since the engine started, then its current load."""

    prefilled_tokens: int
    """Prompt positions that were computed, latents included."""
    reused_tokens: int
    """Prompt positions that another request had computed."""
    decoded_tokens: int
    flops: int
    """In matrix products and attention."""
    steps: int
    seconds: float
    """Inside `step`."""
    running: int
    waiting: int
    kv_tokens: int
    """Allocated to running requests."""
    kv_capacity: int


class Engine:
    """Not thread-safe: one thread makes every call. If `step` raises, the engine must be replaced."""

    def __init__(self, model: ModelSettings, settings: EngineSettings) -> None:
        device = choose_device(model)
        if settings.int8 and not (HAS_ONEDNN and device.type == "cpu" and choose_dtype(model) == torch.float32):
            raise InputError("engine.int8 needs an x86 CPU and a float32 model. Set engine.int8=false.")
        config = load_config(model.name)
        check_model_supported(model.name, config)
        backbone = load_backbone(model)
        end_ids = getattr(backbone.generation_config, "eos_token_id", None) or []
        self.chat = ChatFormat(load_tokenizer(model.name), end_ids if isinstance(end_ids, list) else [end_ids])
        weights = Weights(backbone, settings.int8)
        self._network = Network(weights, settings.kv_memory_mb, get_token_count(self.chat.tokenizer))
        self._forward: Forward = self._network.forward
        self.warning = ""
        """Why a GPU cannot run the fused kernels. Empty if it can."""
        if device.type == "cuda" and settings.fused_kernels:
            probe_ids = self.chat.encode_reply(PROBE_TEXT)
            self._forward, self.warning = select_forward(self._network, probe_ids, settings.max_batch)
        if self.warning:
            logging.getLogger(__name__).warning(self.warning)
        self._scheduler = Scheduler(self._network.capacity, settings.max_batch, PREFILL_TOKENS_PER_STEP[device.type])
        self._threads = PartitionExecutor()
        self._max_prompt_tokens = settings.max_prompt_tokens
        self.context_length: int = config.max_position_embeddings
        self._prefilled_tokens = self._reused_tokens = self._decoded_tokens = self._step_count = 0
        self._seconds = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def add(self, request_id: int, prompt: Prompt, sampling: Sampling, cache_salt: str = "") -> None:
        """Queues a request. Raises InputError for one that is malformed or could never fit.

        Only requests with the same `cache_salt` share cached prefixes, whose reuse shows in their latency.
        """
        if self._scheduler.find_request(request_id):
            raise InputError(f"request_id={request_id} is already in the engine. Use a unique request_id.")
        network, prompt_length = self._network, len(prompt.token_ids) + (prompt.latents.count if prompt.latents else 0)
        max_new_tokens = sampling.max_new_tokens
        if max_new_tokens is None:
            max_new_tokens = max(1, min(self.context_length, network.capacity + 1) - prompt_length)
            sampling = replace(sampling, max_new_tokens=max_new_tokens)
        self._check_length(prompt_length, max_new_tokens)
        request = Request(prompt, sampling, network.vocabulary_size, network.hidden_size, cache_salt)
        self._scheduler.add(request_id, request)

    def cancel(self, request_id: int) -> None:
        """Frees the request's memory. Does nothing if it has finished."""
        self._scheduler.remove(request_id)

    def peek(self, request_id: int) -> Completion:
        """The partial reply. Its text is append-only, and is a prefix of the final text."""
        request = self._scheduler.find_request(request_id)
        if request is None:
            raise InputError(f"request_id={request_id} is not in the engine: it has finished, or was never added.")
        return request.build_completion(self.chat, None)

    def step(self, cores: int = 1) -> list[tuple[int, Completion]]:
        """Decodes at least one token for every running request, and returns those that finished.

        It may run up to `cores` batch partitions even if torch has fewer threads. Unlike torch's threads, partition
        threads do not spin while another process occupies a core, and they use that core as soon as it is free.
        """
        if not self.busy:
            return []
        start_time = time.perf_counter()
        decodes, prefills = self._scheduler.schedule_step()
        partition_count = (
            max(torch.get_num_threads(), min(cores, MAX_PARTITIONS)) if self._network.kv_cache.is_cpu else 1
        )
        batch = BatchPartition([*decodes.values(), *self._scheduler.schedule_speculations(decodes)], prefills)
        self._threads.run_partitions(self._run_partition, partition_batch(batch, partition_count))

        completions = []
        for request_id, chunk in decodes.items():
            request = chunk.request
            self._decoded_tokens += len(request.reply_ids) - chunk.reply_index
            if chunk.reply_index == 0:
                self._prefilled_tokens += 1
                self._reused_tokens += max(0, len(request.symbols) - 1 - request.prefilled_count)
            if request.stop_reason:
                self._scheduler.remove(request_id)
                completions.append((request_id, request.build_completion(self.chat, request.stop_reason)))
        self._prefilled_tokens += sum(chunk.length for chunk in prefills)
        self._step_count += 1
        self._seconds += time.perf_counter() - start_time
        return completions

    def stats(self) -> EngineStats:
        scheduler, tree = self._scheduler, self._scheduler.tree
        return EngineStats(
            prefilled_tokens=self._prefilled_tokens,
            reused_tokens=self._reused_tokens,
            decoded_tokens=self._decoded_tokens,
            flops=self._network.flops,
            steps=self._step_count,
            seconds=self._seconds,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_tokens=tree.capacity - tree.free_slot_count - tree.idle_slot_count,
            kv_capacity=tree.capacity,
        )

    @torch.inference_mode()
    def _run_partition(self, partition: BatchPartition) -> None:
        states = self._forward(partition.decodes, partition.prefills)
        if not partition.decodes:
            return
        requests, reply_indices = zip(*((chunk.request, chunk.reply_index) for chunk in partition.decodes), strict=True)
        tokens = sample_tokens(requests, reply_indices, states, self._network.compute_logits)
        # A request's chunks are in order. Each after the first assumed that the previous token was the draft's.
        accepts_token = dict.fromkeys(requests, True)
        for request, token in zip(requests, tokens, strict=True):
            if accepts_token[request]:
                accepts_token[request] = request.append_token(token, self.chat)

    def _check_length(self, prompt_length: int, max_new_tokens: int) -> None:
        if prompt_length > self._max_prompt_tokens:
            raise TooLongError(
                f"The prompt has {prompt_length} tokens and engine.max_prompt_tokens is {self._max_prompt_tokens}. "
                "Shorten the prompt or raise the limit."
            )
        description = f"A prompt of {prompt_length} tokens and a reply of up to {max_new_tokens}"
        total_length = prompt_length + max_new_tokens
        if total_length > self.context_length:
            raise TooLongError(
                f"{description} exceed the model's context of {self.context_length} tokens. Shorten either."
            )
        if total_length - 1 > self._network.capacity:
            raise TooLongError(
                f"{description} exceed the KV memory of {self._network.capacity} tokens. Raise engine.kv_memory_mb."
            )
