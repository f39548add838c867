"""Texts to unit vectors, by a sentence-transformers model."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors import SafetensorError
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from transformers.utils.hub import cached_file

from ...protocols.errors import InputError
from ..io.text_parts import MAX_WINDOWS, embed_unknown_words, split_long_text
from .hub import make_model_options
from .linear import PackedLinear, optimize_linear_layers

# A model reads only its first few hundred tokens, so the rest of a huge text need not be tokenized.
_CHARACTERS_PER_TOKEN = 64
_CHARACTERS_PER_WINDOW_TOKEN = 8
_BATCH_SIZE = 4096
_UNKNOWN_WORD_WEIGHT = 0.7
"""The weight of the n-gram vector in a text that has only unknown words."""


class Embedder:
    """Returns the normalised vectors of `SentenceTransformer.encode` for a text that the model can encode in full.

    For any other text, `version` 2 also embeds the parts that the model would truncate or has no token for.
    """

    def __init__(self, name: str, device: str = "auto", version: int = 2) -> None:
        self.name = name
        model = _load_model(name, None if device == "auto" else device)
        max_length = int(min(model.max_seq_length or 1 << 15, 1 << 15))
        self._max_characters = _CHARACTERS_PER_TOKEN * max_length
        self._tokenizer = None
        # A static embedding model has no length limit, and its tokenizer is not transformers'.
        if version > 1 and isinstance(model.tokenizer, transformers.PreTrainedTokenizerFast):
            self._tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            self._unknown_id = model.tokenizer.unk_token_id
            self._window_tokens = max_length - model.tokenizer.num_special_tokens_to_add()
            self._max_characters = _CHARACTERS_PER_WINDOW_TOKEN * MAX_WINDOWS * max_length
        self._encode_pooled: Callable[[list[str]], Any] = (
            _PackedBert(model)
            if _PackedBert.supports_model(model)
            else partial(
                optimize_linear_layers(model.requires_grad_(False)).encode,
                convert_to_tensor=True,
                show_progress_bar=False,
            )
        )
        self.dimensions: int = self._encode_texts(["a"]).shape[1]

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """[texts, dimensions]. A text that is given twice is embedded once."""
        rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        # Tokenizers reject lone surrogates, and some return no token for an empty text.
        unique_texts = [self._truncate_text(text).encode(errors="replace").decode() or " " for text in rows]
        vectors = np.empty((len(unique_texts), self.dimensions), np.float32)
        for start in range(0, len(unique_texts), _BATCH_SIZE):
            vectors[start : start + _BATCH_SIZE] = self._embed_batch(unique_texts[start : start + _BATCH_SIZE])
        return vectors if len(rows) == len(texts) else vectors[[rows[text] for text in texts]]

    def _truncate_text(self, text: str) -> str:
        if len(text) <= self._max_characters or self._tokenizer is None:
            return text[: self._max_characters]
        return f"{text[: self._max_characters // 2]}\n{text[-self._max_characters // 2 :]}"

    def _embed_batch(self, texts: list[str]) -> NDArray[np.float32]:
        if self._tokenizer is None:
            return self._encode_texts(texts)
        # A short ASCII text has no unknown token, and at most one token per character.
        indices = [index for index, text in enumerate(texts) if len(text) > self._window_tokens or not text.isascii()]
        if not indices:
            return self._encode_texts(texts)
        parts = [[(text, 1.0)] for text in texts]
        unknown_offsets = {}
        for index in indices:
            encoding = self._tokenizer.encode(texts[index], add_special_tokens=False)
            if len(encoding) > self._window_tokens:
                parts[index] = split_long_text(texts[index], encoding.offsets, self._window_tokens)
            if self._unknown_id in (ids := encoding.ids):
                unknown_offsets[index] = list(compress(encoding.offsets, (id == self._unknown_id for id in ids)))

        # A preamble that many texts share is encoded once.
        rows = {
            part: row for row, part in enumerate(dict.fromkeys(part for text_parts in parts for part, _ in text_parts))
        }
        part_vectors = self._encode_texts(list(rows))
        vectors = np.stack(
            [
                sum((weight * part_vectors[rows[part]] for part, weight in text_parts), np.float32(0))
                for text_parts in parts
            ]
        )
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        for index, offsets in unknown_offsets.items():
            ngrams, unknown_fraction = embed_unknown_words(texts[index], offsets, self.dimensions)
            weighted_sum = (1 - _UNKNOWN_WORD_WEIGHT * unknown_fraction) * vectors[
                index
            ] + _UNKNOWN_WORD_WEIGHT * unknown_fraction**0.5 * ngrams
            vectors[index] = weighted_sum / np.linalg.norm(weighted_sum)
        return vectors

    @torch.inference_mode()
    def _encode_texts(self, texts: list[str]) -> NDArray[np.float32]:
        return functional.normalize(self._encode_pooled(texts).float(), dim=1).cpu().numpy()


class _PackedBert:
    """A BERT encoder over concatenated texts: no padding, no masks, and one product for queries, keys and values."""

    @staticmethod
    def supports_model(model: Any) -> bool:
        """Whether the model is a plain BERT with mean or first-token pooling, as MiniLM, BGE, GTE and E5 are."""
        names = [type(module).__name__ for module in model]
        return (
            names in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
            and type(model[0].auto_model) is transformers.BertModel
            and not model[0].auto_model.config.is_decoder
            and getattr(model[1], "pooling_mode", None) in ("mean", "cls")
            and not getattr(model[0], "processing_kwargs", None)
            and not model.default_prompt_name
            and not model.truncate_dim
        )

    def __init__(self, model: Any) -> None:
        bert = model[0].auto_model.requires_grad_(False)
        self.tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(model.max_seq_length)
        self.uses_mean_pooling = model[1].pooling_mode == "mean"
        self.device = bert.device
        self.max_batch_tokens = 512 if bert.device.type == "cpu" else 32768  # On a CPU, sized to fit its cache.
        self.embeddings = bert.embeddings
        self.layers = [_Layer(layer) for layer in bert.encoder.layer]

    def __call__(self, texts: list[str]) -> Tensor:
        tokens = [encoding.ids or [0] for encoding in self.tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda row: len(tokens[row]))
        pooled = torch.cat([self._encode_batch(batch) for batch in self._split_batches([tokens[row] for row in order])])
        return pooled[torch.tensor(order).argsort()]

    def _split_batches(self, texts: list[list[int]]) -> Iterator[list[list[int]]]:
        batch, token_count = [], 0
        for text in texts:
            if batch and token_count + len(text) > self.max_batch_tokens:
                yield batch
                batch, token_count = [], 0
            batch.append(text)
            token_count += len(text)
        yield batch

    def _encode_batch(self, texts: list[list[int]]) -> Tensor:
        shapes = [(len(list(group)), length) for length, group in groupby(map(len, texts))]
        ids = torch.tensor([list(chain.from_iterable(texts))], device=self.device)
        positions = torch.tensor([[position for text in texts for position in range(len(text))]], device=self.device)
        states = self.embeddings(ids, torch.zeros_like(ids), positions)[0]  # [tokens, width]
        for layer in self.layers:
            states = layer(states, shapes)
        return torch.cat(
            [group.mean(dim=1) if self.uses_mean_pooling else group[:, 0] for group in _split_by_length(states, shapes)]
        )


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention = layer.attention.self
        self.heads = attention.num_attention_heads
        self.project = _pack_linears(attention.query, attention.key, attention.value)
        self.merge, self.first_norm = _pack_linears(layer.attention.output.dense), layer.attention.output.LayerNorm
        self.up, self.activation = _pack_linears(layer.intermediate.dense), layer.intermediate.intermediate_act_fn
        self.down, self.second_norm = _pack_linears(layer.output.dense), layer.output.LayerNorm

    def __call__(self, states: Tensor, shapes: list[tuple[int, int]]) -> Tensor:
        attention_outputs = []
        for group in _split_by_length(self.project(states), shapes):
            query, key, value = group.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            attention_output = functional.scaled_dot_product_attention(query, key, value)
            attention_outputs.append(attention_output.transpose(1, 2).reshape(-1, states.shape[1]))
        states = self.first_norm(self.merge(torch.cat(attention_outputs)).add_(states))
        return self.second_norm(self.down(self.activation(self.up(states))).add_(states))


def _split_by_length(states: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Views of [tokens, width] as one [texts, length, width] for each run of texts of one length."""
    groups = states.split([count * length for count, length in shapes])
    return [group.unflatten(0, shape) for group, shape in zip(groups, shapes, strict=True)]


def _pack_linears(*linears: Any) -> PackedLinear:
    return PackedLinear(torch.cat([part.weight for part in linears]), torch.cat([part.bias for part in linears]))


def _load_model(name: str, device: str | None) -> SentenceTransformer:
    """Loads from the disk, and downloads from the hub only if files are missing."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    remedy = "Set memory.embedder to the hub name or the directory of a sentence-transformers model in safetensors."
    is_path = Path(name).exists() or name.startswith(("/", ".", "~"))
    if not name or (is_path and not Path(name).is_dir()):
        raise InputError(f"There is no embedder in {name!r}. {remedy}")
    load_model = partial(SentenceTransformer, name, device=device, model_kwargs=make_model_options())
    try:
        try:
            model = load_model(local_files_only=True)
        except OSError, ValueError:
            if is_path:
                raise
            model = load_model()
        missing_weights = _find_missing_weights(model)
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"Cannot load the embedder {name}: {cause} {remedy}") from error
    if missing_weights:
        raise InputError(f"The embedder {name} lacks the weight {missing_weights[0]}, which would be random. {remedy}")
    return model.eval()


def _find_missing_weights(model: Any) -> list[str]:
    """sentence-transformers discards the loading report, so each checkpoint is read again. Its weights are mapped."""
    name = getattr(getattr(model[0], "auto_model", None), "name_or_path", None)
    if name is None:
        return []
    modules_path = cached_file(
        name,
        "modules.json",
        local_files_only=True,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    subfolders = [module["path"] for module in json.loads(Path(modules_path).read_bytes())] if modules_path else [""]
    missing_keys = []
    for module, subfolder in zip(model, subfolders, strict=False):
        if (encoder := getattr(module, "auto_model", None)) is not None:
            options = {
                "config": encoder.config,
                "subfolder": subfolder,
                "local_files_only": True,
                "use_safetensors": True,
            }
            _, loading_info = type(encoder).from_pretrained(name, output_loading_info=True, **options)
            # Pooling skips it.
            missing_keys += [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]
    return sorted(missing_keys)
