"""Tokenizes user text without parsing control tokens in it."""

import json
import re
from typing import Any

from tokenizers import Encoding, Tokenizer, models
from transformers import PreTrainedTokenizerFast

from ...protocols.errors import InputError

_MARKUP = re.compile(r"[<\[].+[>\]]", re.DOTALL)
_PUNCTUATION = re.compile(r"[^\w\s]")


def get_token_count(tokenizer: PreTrainedTokenizerFast) -> int:
    """One more than the highest token id. A model's embedding table may be padded past it."""
    return max(len(tokenizer), 1 + max(tokenizer.added_tokens_decoder, default=0))


def find_control_ids(tokenizer: PreTrainedTokenizerFast) -> frozenset[int]:
    """The added tokens that structure a conversation. The others are words that extend the vocabulary."""
    template = str(tokenizer.chat_template or "")
    return frozenset(
        token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        # `special` is not enough: Qwen's <think> and <tool_call> are added tokens without that flag.
        if token.special
        or _MARKUP.fullmatch(token.content.strip())
        or (token.content in template and _PUNCTUATION.search(token.content))
    )


def encode_text(backend: Tokenizer, text: str) -> Encoding:
    try:
        return backend.encode(text, add_special_tokens=False)
    except (TypeError, UnicodeError) as error:
        raise InputError(f"The text {text[:40]!a} is not valid Unicode. Remove its lone surrogates.") from error


class PlainTokenizer:
    """A tokenizer without its control tokens.

    With `is_continuation`, text is tokenized as it would be after other text: SentencePiece prepends no space.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, is_continuation: bool = False) -> None:
        original_backend, backend = tokenizer.backend_tokenizer, Tokenizer(models.BPE())
        backend.normalizer, backend.pre_tokenizer = original_backend.normalizer, original_backend.pre_tokenizer
        if is_continuation:
            backend = Tokenizer.from_str(json.dumps(json.loads(backend.to_str(), object_hook=_remove_prefix_space)))
        backend.model = original_backend.model
        control_ids = find_control_ids(tokenizer)
        vocabulary_tokens = {id: token for id, token in tokenizer.added_tokens_decoder.items() if id not in control_ids}
        backend.add_tokens(list(vocabulary_tokens.values()))
        self._backend = backend
        # Without the control tokens, the added words are numbered differently.
        self._original_ids = {backend.token_to_id(token.content): id for id, token in vocabulary_tokens.items()}

    def encode_ids(self, text: str) -> list[int]:
        return self.encode_with_offsets(text)[0]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = encode_text(self._backend, text)
        return [self._original_ids.get(id, id) for id in encoding.ids], encoding.offsets


def _remove_prefix_space(component: dict[str, Any]) -> dict[str, Any]:
    match component.get("type"):
        case "Metaspace":
            return component | {"prepend_scheme": "never"}
        case "ByteLevel" if "add_prefix_space" in component:
            return component | {"add_prefix_space": False}
        case "Prepend":
            return {"type": "Sequence", "normalizers": []}
        case _:
            return component
