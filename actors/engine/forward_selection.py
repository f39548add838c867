"""Selects the fused forward pass on a GPU, if it compiles there and agrees with the plain one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...protocols.generation import Prompt, Sampling
from .network import Network
from .request import Request
from .scheduler import Chunk, Scheduler

type Forward = Callable[[Sequence[Chunk], Sequence[Chunk]], Tensor]

MAX_RELATIVE_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.1}
"""Of a step's final states. Rounding to bfloat16 alone gives a few percent after 36 layers."""
PROBE_TEXT = "The ferry leaves from pier 4 at noon, stops at two islands, and returns before sunset. " * 8
_PROBE_STEPS = 2


def select_forward(network: Network, probe_ids: Sequence[int], max_batch: int) -> tuple[Forward, str]:
    """Returns the forward pass, and a warning for the user if a GPU has to use the plain one."""
    try:
        from .fused_forward import FusedForward

        fused = FusedForward(network)
        fused.capture_graphs(max_batch)
        verify_forward(fused, network, probe_ids)
    except Exception as error:  # Triton raises many types: no C compiler, an old GPU, too little shared memory.
        cause = str(error).strip().rpartition("\n")[2][:300]
        return network.forward, (
            f"The fused CUDA kernels failed ({type(error).__name__}: {cause}), so the engine uses the slower plain "
            "path. They need an Ampere or later GPU, a C compiler, and a head size that is a power of two."
        )
    return fused, ""


@torch.inference_mode()
def verify_forward(forward: Forward, network: Network, probe_ids: Sequence[int]) -> None:
    """Runs prefill and decode steps through `forward` and `network.forward`. Raises ArithmeticError if they differ."""
    scheduler = Scheduler(network.capacity, max_batch=3, prefill_budget=network.capacity)
    max_length = min(len(probe_ids), network.capacity // 4)
    for request_id, length in enumerate((max_length, max_length // 2, 2)):
        prompt = Prompt(tuple(probe_ids[: max(1, length)]))
        scheduler.add(request_id, Request(prompt, Sampling(_PROBE_STEPS), network.vocabulary_size, network.hidden_size))
    for step in range(_PROBE_STEPS):
        decodes, prefills = scheduler.schedule_step()
        chunks = list(decodes.values())
        # `forward` runs first, so that the plain pass cannot mask a missing KV cache write.
        actual, expected = forward(chunks, prefills).float(), network.forward(chunks, prefills).float()
        error = float((actual - expected).norm() / expected.norm())
        if not error <= MAX_RELATIVE_ERROR[network.kv_cache.dtype]:
            raise ArithmeticError(f"the final states differ from the plain path's by a relative error of {error:.2g}")
        for chunk in chunks:
            chunk.request.reply_ids.append(probe_ids[step])
