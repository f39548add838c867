"""What the benchmarks compare with: plain generation through transformers, and the machine's matrix-product limit."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from latenthive.memory_hierarchy.models.linear import HAS_ONEDNN, PackedLinear
from latenthive.protocols.generation import Prompt


@torch.inference_mode()
def generate_replies(
    model: Any, prompts: Sequence[Prompt], reply_lengths: Sequence[int], batch_size: int, temperature: float = 1.0
) -> list[tuple[int, ...]]:
    """Replies of `reply_lengths` tokens, by `model.generate` on left-padded embeddings. `model` is from load_backbone.

    Prompts are batched in the order given, and a batch runs until its longest reply ends.
    """
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    replies = []
    for start in range(0, len(prompts), batch_size):
        inputs = [_embed_prompt(model, prompt) for prompt in prompts[start : start + batch_size]]
        lengths = reply_lengths[start : start + batch_size]
        masks = [torch.ones(len(rows), dtype=torch.long, device=model.device) for rows in inputs]
        tokens = model.generate(
            inputs_embeds=pad_sequence(inputs, batch_first=True, padding_side="left"),
            attention_mask=pad_sequence(masks, batch_first=True, padding_side="left"),
            max_new_tokens=max(lengths),
            eos_token_id=None,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
            **{"do_sample": False} | sampling,
        )
        replies += [tuple(row[:length]) for row, length in zip(tokens.tolist(), lengths, strict=True)]
    return replies


def _embed_prompt(model: Any, prompt: Prompt) -> Tensor:
    token_embeddings = model.get_input_embeddings()(torch.tensor(prompt.token_ids, device=model.device))
    if prompt.latents is None:
        return token_embeddings
    latents = torch.frombuffer(bytearray(prompt.latents.data), dtype=torch.float32).view(prompt.latents.count, -1)
    return torch.cat(
        (token_embeddings[: prompt.latents_at], latents.to(token_embeddings), token_embeddings[prompt.latents_at :])
    )


def measure_matmul_limit(int8: bool = False, device: str = "cpu") -> float:
    """Operations per second of torch's fastest kernel on a large matrix product, at the current thread count.

    float32 or int8 on a CPU, bfloat16 on a GPU.
    """
    size = 1024 if device == "cpu" else 8192
    x = torch.randn(size, size, device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    if int8:
        int8_matrix, scales, zero = (x * 20).to(torch.int8), torch.ones(size), torch.zeros(1, dtype=torch.int64)
        kernels = [lambda: torch._int_mm(int8_matrix, int8_matrix.t())]
        if HAS_ONEDNN:
            packed_weight = torch.ops.onednn.qlinear_prepack(int8_matrix, None)
            product = torch.ops.onednn.qlinear_pointwise
            options = (None, 1.0, 0, torch.float32, "none", [], "")
            kernels.append(
                lambda: product(int8_matrix.view(torch.uint8), 1.0, 0, packed_weight, scales, zero, *options)
            )
    else:
        linear = PackedLinear(x)
        kernels = [lambda: x @ x.t(), lambda: linear(x)]
    return 2 * size**3 / min(_time_kernel(kernel) for kernel in kernels for _ in range(10))


def _time_kernel(kernel: Callable[[], Tensor]) -> float:
    start_time = time.perf_counter()
    kernel()[0, 0].item()  # Waits for a GPU.
    return time.perf_counter() - start_time
