"""The composer: maps recalled runs, a task and a role to a few latents."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...protocols.errors import InputError
from ...protocols.latents import ComposerInput, ComposerRequest, Latents
from ..model_settings import ModelSettings
from ..models.backbone import load_backbone, load_tokenizer
from .blob_headers import make_damage_error
from .blobs import pack_blob, unpack_blob
from .network import ComposerNetwork, batch_inputs, sample_embeddings
from .settings import ComposerSettings

BATCH_TOKENS = {"cpu": 512, "cuda": 8192}
"""Tokens per `compose` batch, by device. A larger batch is no faster on a CPU, and uses more memory."""
_MAX_EXPECTED_ZEROS = 16


class Composer(nn.Module):
    """Not thread-safe: one caller at a time."""

    def __init__(
        self, model: ModelSettings, settings: ComposerSettings, seed: int, backbone: PreTrainedModel | None = None
    ) -> None:
        super().__init__()
        # Each network imports a large library that the other does not need.
        if settings.is_drafting:
            from .drafting.network import DraftingNetwork as Network
        else:
            from .encoding_network import EncodingNetwork as Network

        self.settings = settings
        self.tokenizer = load_tokenizer(model.name)
        if backbone is None:
            backbone = load_backbone(model, 1 if settings.is_drafting else settings.layers)
        embedding_layer: Any = backbone.get_input_embeddings()
        self._embedding_table: Tensor = embedding_layer.weight.detach()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.network: ComposerNetwork = Network(backbone, self.tokenizer, settings)
        self.eval()
        self.trained = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        self._header = {
            "embeddings": hashlib.sha256(sample_embeddings(self._embedding_table)).hexdigest()[:16],
            "settings": self.network.header,
        }
        self._identity = repr(
            (model.name, self._embedding_table.dtype, self._header, *self.network.runtime_settings)
        ).encode()
        self._digest = ((), "")
        self._random_names = [
            name for name, weight in self.trained.items() if weight.count_nonzero() > weight.numel() / 2
        ]

    def tokenize(self, request: ComposerRequest) -> ComposerInput:
        """The record from which `forward` computes the latents."""
        return self.network.prepare_inputs([request])[0]

    def forward(self, inputs: Sequence[ComposerInput]) -> Sequence[Tensor]:
        """Each input's differentiable float32 latents: [latents, hidden]."""
        return self.network.compute_latents_and_loss(inputs)[0]

    @torch.no_grad()
    def compose(self, requests: Sequence[ComposerRequest]) -> list[Latents]:
        inputs = self.network.prepare_inputs(requests)
        keys = [(request.cache_salt, composer_input) for request, composer_input in zip(requests, inputs, strict=True)]
        latents_by_key: dict[tuple[str, ComposerInput], Latents] = {}
        max_tokens = BATCH_TOKENS[self._embedding_table.device.type]
        for cache_salt in dict.fromkeys(salt for salt, _ in keys):
            for batch in batch_inputs(
                [composer_input for salt, composer_input in keys if salt == cache_salt], max_tokens
            ):
                batch_latents = self.network.infer_latents(batch, self.digest + cache_salt)
                for composer_input, latents in zip(batch, batch_latents, strict=True):
                    data = latents.cpu().numpy().astype("<f4").tobytes()
                    latents_by_key[cache_salt, composer_input] = Latents(
                        data, len(latents), self.network.placement, composer_input
                    )
        return [latents_by_key[key] for key in keys]

    @property
    def digest(self) -> str:
        """A hash of the model's name, the dtype, the settings that shape the latents, and the weights."""
        weight_versions = tuple(weight._version for weight in self.trained.values())  # torch counts in-place changes.
        if weight_versions != self._digest[0]:
            digest = hashlib.sha256(self._identity)
            for weight in self.trained.values():
                digest.update(weight.detach().cpu().numpy().data)
            self._digest = (weight_versions, digest.hexdigest()[:32])
        return self._digest[1]

    def copy_weights(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.trained.values()]

    @torch.no_grad()
    def set_weights(self, weights: Sequence[Tensor], digest: str) -> None:
        """Takes the result of `copy_weights` and the `digest` at that time. Unlike `load`, it checks nothing."""
        for weight, saved_weight in zip(self.trained.values(), weights, strict=True):
            weight.copy_(saved_weight)
        self._digest = (tuple(weight._version for weight in self.trained.values()), digest)

    def export(self) -> bytes:
        """Every trained part, as one safetensors blob."""
        return pack_blob("composer", self.trained, self._header)

    @torch.no_grad()
    def load(self, blob: bytes) -> None:
        """Loads the weights of an export. An incompatible blob raises InputError and changes nothing."""
        weights, header = unpack_blob("composer", blob)
        if header.get("embeddings") != self._header["embeddings"]:
            raise InputError("The saved composer was trained for another model. Set model.name to that model.")
        saved_settings: Mapping[str, Any] = header.get("settings", {})
        for key, value in self._header["settings"].items():
            if saved_settings.get(key) != value:
                raise InputError(
                    f"The saved composer has composer.{key}={saved_settings.get(key)}, not {value}. "
                    "Use the saved value, or train again."
                )
        if {name: w.shape for name, w in weights.items()} != {name: w.shape for name, w in self.trained.items()}:
            raise InputError("The saved composer's weight shapes do not match this model. Train it again.")
        # Format 1 has no checksum. A lost page reads as zeros, which are rare in a randomly initialised weight.
        if header["format"] == 1 and any(
            (weights[name] == 0).sum() > _MAX_EXPECTED_ZEROS for name in self._random_names
        ):
            raise make_damage_error("composer")
        for name, weight in self.trained.items():
            weight.copy_(weights[name])

    @torch.no_grad()
    def nearest_tokens(self, latents: Latents, n: int) -> list[list[str]]:
        """For each latent, the `n` tokens whose embeddings are closest to it by cosine."""
        embedding_table = self._embedding_table[: len(self.tokenizer)]
        if len(latents.data) != 4 * latents.count * embedding_table.shape[1]:
            raise InputError("These latents were made for another model. Set model.name to that model.")
        vectors = (
            torch.tensor(np.frombuffer(latents.data, "<f4")).view(-1, embedding_table.shape[1]).to(embedding_table)
        )
        nearest_ids = (
            (vectors @ embedding_table.T / embedding_table.norm(dim=1).clamp(min=1e-6))
            .topk(min(n, len(embedding_table)))
            .indices
        )
        decode = self.tokenizer.backend_tokenizer.decode
        return [[decode([token_id], skip_special_tokens=False) for token_id in row] for row in nearest_ids.tolist()]
