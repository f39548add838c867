"""The network of the `grounded`, `projection` and `prefix` read-outs: the model's first layers, then the read-out."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ...protocols.latents import ComposerInput, ComposerRequest
from ..models.linear import optimize_linear_layers
from .grounded import GroundedReadout
from .input_tokenizer import InputTokenizer
from .network import ComposerNetwork, compute_embedding_scale
from .readouts import EncodedInput, PrefixReadout, ProjectionReadout, Readout, ReadoutShape
from .settings import ComposerSettings
from .tree import PrefixKVCache, TokenTree, get_last_rows, run_tree

READOUTS: dict[str, type[Readout]] = {
    "grounded": GroundedReadout,
    "projection": ProjectionReadout,
    "prefix": PrefixReadout,
}


class EncodingNetwork(ComposerNetwork):
    def __init__(
        self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, settings: ComposerSettings
    ) -> None:
        super().__init__()
        self._latent_count = settings.max_latents
        self._input_tokenizer = InputTokenizer(tokenizer, settings)
        self.encoder = _copy_first_layers(backbone.base_model, settings.layers)
        embedding_table = self.encoder.embed_tokens.weight
        value_width = self.encoder.layers[-1].self_attn.v_proj.out_features
        shape = ReadoutShape(
            self._latent_count, embedding_table.shape[1], value_width, compute_embedding_scale(embedding_table)
        )
        self.readout = READOUTS[settings.readout](shape, tokenizer).to(embedding_table.device)
        if self.readout.reads_input:
            _add_adapters(self.encoder, settings)
        optimize_linear_layers(self.encoder)
        self.placement = self.readout.placement
        self.header = {
            "readout": settings.readout,
            "layers": len(self.encoder.layers),
            "latents": self._latent_count,
            **settings.model_dump(include={"role", "lora_rank", "lora_alpha"}),
        }
        self.layer_fraction = len(self.encoder.layers) / backbone.config.num_hidden_layers
        self._source_cache = PrefixKVCache(self.encoder, settings.cache_mb << 20)

    def prepare_inputs(self, requests: Sequence[ComposerRequest]) -> list[ComposerInput]:
        if not self.readout.reads_input:
            return [ComposerInput((), ())] * len(requests)
        return list(map(self._input_tokenizer.tokenize, requests))

    def select_source(self, composer_input: ComposerInput) -> int | None:
        return self.readout.select_source(composer_input)

    def count_latents(self, composer_input: ComposerInput) -> int:
        return self._latent_count

    def compute_latents_and_loss(
        self, inputs: Sequence[ComposerInput], replies: Sequence[Sequence[str]] = ()
    ) -> tuple[Sequence[Tensor], Tensor]:
        queries = self.readout.get_query_vectors()
        if not self.readout.reads_input:
            return [queries] * len(inputs), queries.new_zeros(())
        tree = TokenTree(self._build_sequences(inputs))
        states, keys_values = run_tree(self.encoder, tree, get_last_rows(tree, len(queries)), queries)
        latents, loss = self.readout(self._collect_encoded_inputs(inputs, tree, states, keys_values[-1]), replies)
        return latents.unbind(), loss

    def infer_latents(self, inputs: Sequence[ComposerInput], cache_key: str) -> Sequence[Tensor]:
        if not self.readout.reads_input:
            return super().infer_latents(inputs, cache_key)
        tree, states = self._source_cache.encode_sequences(
            self._build_sequences(inputs), cache_key, self.readout.get_query_vectors()
        )
        encoded_inputs = self._collect_encoded_inputs(inputs, tree, states, self._source_cache.keys_values[-1])
        return self.readout(encoded_inputs)[0].unbind()

    def _build_sequences(self, inputs: Sequence[ComposerInput]) -> list[tuple[int, ...]]:
        queries = tuple(~slot for slot in range(self._latent_count))
        return [composer_input.token_ids + queries for composer_input in inputs]

    def _collect_encoded_inputs(
        self, inputs: Sequence[ComposerInput], tree: TokenTree, states: Tensor, last_keys_values: Tensor
    ) -> list[EncodedInput]:
        embedding_table, latent_count = self.encoder.embed_tokens.weight, self._latent_count
        rows = torch.from_numpy(np.concatenate([path[:-latent_count] for path in tree.paths])).to(
            embedding_table.device
        )
        lengths = [len(composer_input.token_ids) for composer_input in inputs]
        values = last_keys_values.chunk(2, dim=1)[1].index_select(0, rows).flatten(1).float().split(lengths)
        token_ids = torch.tensor(
            [i for composer_input in inputs for i in composer_input.token_ids], device=embedding_table.device
        )
        embeddings = embedding_table.index_select(0, token_ids).float().split(lengths)
        return list(map(EncodedInput, inputs, states.float().split(latent_count), embeddings, values, strict=True))


def _copy_first_layers(decoder: Any, layer_count: int) -> Any:
    """Copies the module tree but shares the weights, so that adapters never modify the frozen model."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in chain(decoder.parameters(), decoder.buffers())}
    memo[id(decoder.layers)] = copy.deepcopy(decoder.layers[:layer_count], dict(memo))
    return copy.deepcopy(decoder, memo)


def _add_adapters(encoder: Any, settings: ComposerSettings) -> None:
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=["q_proj", "v_proj"],
    )
    inject_adapter_in_model(config, encoder)
    for weight in encoder.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()  # Small updates would vanish in bfloat16.
