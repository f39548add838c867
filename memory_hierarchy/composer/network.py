"""The interface of a composer's trained part."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...protocols.latents import ComposerInput, ComposerRequest, Placement


class ComposerNetwork(nn.Module):
    placement: Placement
    header: dict[str, Any]
    """The settings that shape the weights. A saved composer loads only if they are equal."""
    runtime_settings: tuple[Any, ...] = ()
    """Other settings that change the latents."""
    layer_fraction: float
    """The cost of an input token in `compute_latents_and_loss`, relative to a token of the whole model."""

    def prepare_inputs(self, requests: Sequence[ComposerRequest]) -> list[ComposerInput]:
        """Makes every discrete choice that is recorded, so that the latents follow from the result and the weights."""
        raise NotImplementedError

    def check_request(self, request: ComposerRequest) -> None:
        """Raises what `prepare_inputs` would raise for `request`."""
        self.prepare_inputs([request])

    def select_source(self, composer_input: ComposerInput) -> int | None:
        """The index of the one source whose reply initialises the latents, if there is one."""

    def count_latents(self, composer_input: ComposerInput) -> int:
        raise NotImplementedError

    def compute_latents_and_loss(
        self, inputs: Sequence[ComposerInput], replies: Sequence[Sequence[str]] = ()
    ) -> tuple[Sequence[Tensor], Tensor]:
        """Each input's float32 [latents, hidden], and the network's own loss, summed over each input's `replies`."""
        raise NotImplementedError

    def infer_latents(self, inputs: Sequence[ComposerInput], cache_key: str) -> Sequence[Tensor]:
        """The same latents, without gradients. Calls with equal `cache_key` may share work."""
        return self.compute_latents_and_loss(inputs)[0]


def sample_embeddings(embedding_table: Tensor) -> np.ndarray:
    """About 1,024 rows, equal in float32 and bfloat16."""
    return embedding_table[:: max(1, len(embedding_table) // 1024)].bfloat16().float().cpu().numpy()


def compute_embedding_scale(embedding_table: Tensor) -> float:
    return float(np.sqrt(np.square(sample_embeddings(embedding_table)).mean()))


def batch_inputs(inputs: Sequence[ComposerInput], max_tokens: int) -> Iterator[list[ComposerInput]]:
    """Batches the distinct inputs by about `max_tokens`, keeping roles that share their sources adjacent."""
    batch: list[ComposerInput] = []
    token_count, previous_prefix = 0, None
    for composer_input in sorted(dict.fromkeys(inputs), key=lambda composer_input: composer_input.token_ids):
        prefix = composer_input.token_ids[: composer_input.role_at]
        new_token_count = len(composer_input.token_ids) - (composer_input.role_at if prefix == previous_prefix else 0)
        if (
            batch
            and token_count + new_token_count > max_tokens
            and (prefix != previous_prefix or token_count > 2 * max_tokens)
        ):
            yield batch
            batch, token_count, new_token_count = [], 0, len(composer_input.token_ids)
        batch.append(composer_input)
        token_count, previous_prefix = token_count + new_token_count, prefix
    if batch:
        yield batch
