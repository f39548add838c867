"""From the encoder's states to latents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from ...protocols.latents import ComposerInput, Placement


@dataclass(frozen=True, slots=True)
class EncodedInput:
    """One input after the encoder, in float32."""

    input: ComposerInput
    queries: Tensor
    """The learned queries' final states: [latents, hidden]."""
    embeddings: Tensor
    """The input's own token embeddings: [tokens, hidden]."""
    values: Tensor
    """The tokens in context, as the last layer's attention values: [tokens, width]."""


@dataclass(frozen=True, slots=True)
class ReadoutShape:
    latent_count: int
    hidden_size: int
    value_width: int
    embedding_scale: float
    """The root mean square of the embedding table."""


class Readout(nn.Module):
    placement: ClassVar[Placement] = "user"
    reads_input: ClassVar[bool] = True

    def __init__(self, shape: ReadoutShape, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__()
        self.shape = shape
        self.queries = nn.Parameter(torch.randn(shape.latent_count, shape.hidden_size))

    def get_query_vectors(self) -> Tensor:
        return self.queries * self.shape.embedding_scale

    def select_source(self, composer_input: ComposerInput) -> int | None:
        """The index of the source whose reply initialises the latents, or None."""
        return None

    def forward(self, batch: Sequence[EncodedInput], replies: Sequence[Sequence[str]] = ()) -> tuple[Tensor, Tensor]:
        """Latents [batch, latents, hidden], and any loss of its own, summed over each input's demonstrated replies."""
        raise NotImplementedError


class ProjectionReadout(Readout):
    """The paper's read-out: standard normal queries, and one linear layer over their final states."""

    placement = "assistant"

    def __init__(self, shape: ReadoutShape, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__(shape, tokenizer)
        self.project = nn.Linear(shape.hidden_size, shape.hidden_size)

    def get_query_vectors(self) -> Tensor:
        return self.queries

    def forward(self, batch: Sequence[EncodedInput], replies: Sequence[Sequence[str]] = ()) -> tuple[Tensor, Tensor]:
        latents = self.project(torch.stack([encoded.queries for encoded in batch]))
        return latents, latents.new_zeros(())


class PrefixReadout(Readout):
    """The control: the queries themselves are the latents, whatever was recalled."""

    reads_input = False
