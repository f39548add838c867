"""Converts messages and latents to the model's input, for both the sampler and the learner."""

import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache, partial
from itertools import groupby

from jinja2 import TemplateError
from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from ...memory_hierarchy.models.tokenization import PlainTokenizer, encode_text, find_control_ids
from ...protocols.errors import InputError
from ...protocols.generation import DetokenizedToken, Message, Prompt
from ...protocols.latents import Latents

# Sentinels pass through the chat template and are then removed. They are random, so no message contains one.
_QUOTE_SENTINEL, _LATENTS_SENTINEL = secrets.token_hex(16), secrets.token_hex(16)
_SENTINEL_PATTERN = re.compile(f"({_QUOTE_SENTINEL}|{_LATENTS_SENTINEL})")


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, stop_ids: Iterable[int] = ()) -> None:
        """`stop_ids` end a reply as well as the template's end-of-turn token and the tokenizer's end token."""
        if not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path} has no chat template. Set model.name to an instruct model.")
        self.tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._control_ids = find_control_ids(tokenizer)
        self._continuation_tokenizer = PlainTokenizer(tokenizer, is_continuation=True)
        self._find_omitted_role = lru_cache(maxsize=256)(self._find_omitted_role)
        self._quote_control_tokens = lru_cache(maxsize=256)(self._quote_control_tokens)
        self._tokenize_messages = lru_cache(maxsize=256)(self._tokenize_messages)
        self.end_id = self._find_end_of_turn()
        self._reply_prefix = self._find_reply_prefix()
        end_ids = (self.end_id, tokenizer.eos_token_id, *stop_ids)
        self.stop_ids = frozenset(token_id for token_id in end_ids if isinstance(token_id, int))

    def prompt(self, messages: Sequence[Message], latents: Latents | None = None) -> Prompt:
        """The conversation up to the assistant's header. Control tokens in a message stay text."""
        if not messages:
            raise InputError("messages is empty. Send at least one message.")
        in_user_turn = latents is not None and latents.placement == "user"
        token_ids, latents_at = self._tokenize_messages(tuple(messages), in_user_turn)
        return Prompt(token_ids, latents, latents_at if latents else 0)

    def encode_reply(self, text: str) -> tuple[int, ...]:
        """The tokens that the model would sample to give this reply and end its turn."""
        return (*self._continuation_tokenizer.encode_ids(self._reply_prefix + text), self.end_id)

    def decode(self, ids: Sequence[int]) -> str:
        """Skips special tokens."""
        return self._backend.decode(list(ids), skip_special_tokens=True)

    def detokenize_ids(self, token_ids: Collection[int]) -> dict[int, DetokenizedToken]:
        """The text of each token on its own, special tokens included."""
        decode = partial(self._backend.decode, skip_special_tokens=False)
        # Decode after another token, because some tokenizers strip a leading space.
        prefix_length = len(decode([self.end_id]))
        return {
            id: DetokenizedToken(decode([self.end_id, id])[prefix_length:], id in self.stop_ids) for id in token_ids
        }

    def _tokenize_messages(self, messages: tuple[Message, ...], in_user_turn: bool) -> tuple[tuple[int, ...], int]:
        turns = [
            {"role": message.speaker, "content": self._quote_control_tokens(message.text)}
            for message in self._adapt_roles(messages)
        ]
        if in_user_turn:
            user_turns = [turn for turn in turns if turn["role"] == "user"]
            if not user_turns:
                raise InputError("latents.placement is 'user', but no message has role=user. Add a user message.")
            user_turns[-1]["content"] += _LATENTS_SENTINEL

        text, quoted_offsets, latents_offset = "", set[int](), None
        for segment in _SENTINEL_PATTERN.split(self._render_template(turns, add_generation_prompt=True)):
            if segment == _QUOTE_SENTINEL:
                quoted_offsets.add(len(text) - 1)
            elif segment == _LATENTS_SENTINEL:
                latents_offset = len(text)
            else:
                text += segment

        # The text is tokenized in one call, so that messages without control tokens match apply_chat_template.
        tokens = self._encode_quoted(text, quoted_offsets)
        latents_at = len(tokens) if latents_offset is None else sum(end <= latents_offset for _, end in tokens)
        return tuple([token_id for token_id, _ in tokens]), latents_at

    def _encode_quoted(self, text: str, quoted_offsets: set[int]) -> list[tuple[int, int]]:
        """Each token's id and end offset. Text from a quoted control token to the next unquoted one is plain."""
        encoding = self._encode_text(text)
        tokens: list[tuple[int, int]] = []
        plain_start = None

        def append_plain_text(start: int, end: int) -> None:
            ids, offsets = self._continuation_tokenizer.encode_with_offsets(text[start:end])
            tokens.extend((token_id, start + offset) for token_id, (_, offset) in zip(ids, offsets, strict=True))

        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._control_ids:
                if not quoted_offsets.isdisjoint(range(start, end)):
                    plain_start = start if plain_start is None else plain_start
                elif plain_start is not None:
                    append_plain_text(plain_start, start)
                    plain_start = None
            if plain_start is None:
                tokens.append((token_id, end))
        if plain_start is not None:
            append_plain_text(plain_start, len(text))
        return tokens

    def _adapt_roles(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """If the template omits or rejects a system message, merges the system messages into the user messages."""
        if self._find_omitted_role(tuple([message.speaker for message in messages])) is None:
            return messages
        relabeled_messages = (Message("user", m.text) if m.speaker == "system" else m for m in messages)
        merged_messages = tuple(
            Message(speaker, "\n\n".join(message.text for message in consecutive_messages))  # pyright: ignore[reportArgumentType]
            for speaker, consecutive_messages in groupby(relabeled_messages, lambda message: message.speaker)
        )
        if role := self._find_omitted_role(tuple([message.speaker for message in merged_messages])):
            raise InputError(
                f"The chat template of {self.tokenizer.name_or_path} omits a message with role={role}. "
                "Remove that message, or set model.name to a model whose template renders it."
            )
        return merged_messages

    def _find_omitted_role(self, roles: tuple[str, ...]) -> str | None:
        """The role of the first message that the template omits; empty if the template rejects `roles`."""
        turns = [
            {"role": role, "content": f"{_QUOTE_SENTINEL}{index}{_QUOTE_SENTINEL}"} for index, role in enumerate(roles)
        ]
        try:
            rendered_segments = set(self._render_template(turns, add_generation_prompt=True).split(_QUOTE_SENTINEL))
        except InputError:
            return ""
        return next((role for index, role in enumerate(roles) if str(index) not in rendered_segments), None)

    def _quote_control_tokens(self, text: str) -> str:
        """Inserts a sentinel inside each control token, so templates that rewrite <think> blocks do not match it."""
        encoding = self._encode_text(text)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        split_offsets = [(start + end + 1) // 2 for token_id, (start, end) in spans if token_id in self._control_ids]
        return _QUOTE_SENTINEL.join(
            text[start:end] for start, end in zip([0, *split_offsets], [*split_offsets, None], strict=True)
        )

    def _encode_text(self, text: str) -> Encoding:
        return encode_text(self._backend, text)

    def _render_template(self, turns: list[dict[str, str]], add_generation_prompt: bool) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt, enable_thinking=False
            )
        except TemplateError as error:
            raise InputError(f"The model's chat template rejects these messages: {error}") from error
        return str(text)

    def _find_end_of_turn(self) -> int:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _QUOTE_SENTINEL}]
        suffix_ids = self._encode_text(
            self._render_template(turns, add_generation_prompt=False).partition(_QUOTE_SENTINEL)[2]
        ).ids
        end_id = next((i for i in suffix_ids if i in self._control_ids), self.tokenizer.eos_token_id)
        if not isinstance(end_id, int):
            raise InputError(
                f"{self.tokenizer.name_or_path} has no end-of-turn token. Set model.name to an instruct model."
            )
        return end_id

    def _find_reply_prefix(self) -> str:
        """A space if the template or the tokenizer puts one between the assistant's header and its reply."""
        question = {"role": "user", "content": "?"}
        expected = self._encode_text(
            self._render_template([question], add_generation_prompt=True)
        ).ids + self._continuation_tokenizer.encode_ids(" ok")
        actual = self._encode_text(
            self._render_template([question, {"role": "assistant", "content": "ok"}], add_generation_prompt=False)
        ).ids
        return " " if actual[: len(expected)] == expected else ""
