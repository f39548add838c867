"""Converts a prompt with latents to the inputs of a user's transformers model."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ...protocols.errors import InputError
from ...protocols.generation import Message, TokenSegment
from ...protocols.latents import Latents
from .chat import ChatFormat

_get_chat_format = lru_cache(maxsize=4)(ChatFormat)


def model_inputs(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, messages: Sequence[Message], latents: Latents | None
) -> dict[str, Tensor]:
    """Arguments for `model(...)` or `model.generate(...)`: the engine's own input, as a batch of one.

    Latents are valid only for the model that their composer was trained with.
    """
    prompt = _get_chat_format(tokenizer).prompt(messages, latents)
    embeddings = torch.cat([_embed_segment(model, segment) for segment in prompt.segments])
    return {
        "inputs_embeds": embeddings[None],
        "attention_mask": embeddings.new_ones((1, len(embeddings)), dtype=torch.long),
    }


def _embed_segment(model: PreTrainedModel, segment: TokenSegment | Latents) -> Tensor:
    embedding: Any = model.get_input_embeddings()
    if not isinstance(segment, Latents):
        return embedding(torch.tensor(segment, device=model.device))
    vectors = torch.frombuffer(bytearray(segment.data), dtype=torch.float32).view(segment.count, -1)
    hidden_size = embedding.weight.shape[1]
    if vectors.shape[1] != hidden_size:
        raise InputError(
            f"The latents have width {vectors.shape[1]}, but the model has hidden_size={hidden_size}. "
            "Load the run's model.name."
        )
    return vectors.to(embedding.weight)
