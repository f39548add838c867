"""Parses and validates request bodies and headers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError, from_json

from ...protocols import access
from ...protocols.levels import LEVELS, Level
from .errors import ApiError, make_invalid_value_error

HEADER_PREFIX = "x-latenthive-"
MAX_NAME_LENGTH = 256
MAX_GROUP_SIZE = 1024

_ANY = object()


class _Body(BaseModel):
    """A field counts as omitted if it is null, or if its value is in `noop_values` and so has no effect."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)
    noop_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_noop_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        supported_values = {}
        for name, value in values.items():
            noop_values = cls.noop_values.get(name, ())
            if value is None or _ANY in noop_values or value in noop_values:
                continue
            if name not in cls.model_fields:
                remedy = f"Leave it out, or send {json.dumps(noop_values[0])}" if noop_values else "Leave it out"
                raise PydanticCustomError("unsupported", "{remedy}", {"name": name[:100], "remedy": remedy})
            supported_values[name] = value
        return supported_values


class _TextPart(_Body):
    type: Literal["text"]
    text: str


class ChatMessage(_Body):
    noop_values = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[_TextPart] = Field(default=[], fail_fast=True)
    name: str = Field(default="", max_length=MAX_NAME_LENGTH)

    @field_validator("content", mode="before")
    @classmethod
    def _convert_to_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content)


class _StreamOptions(_Body):
    noop_values = {"include_obfuscation": (False,)}

    include_usage: bool = False


class ChatRequest(_Body):
    noop_values = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "store": (False,),
        "service_tier": ("auto", "default"),
        **dict.fromkeys(("parallel_tool_calls", "user", "metadata", "safety_identifier", "prompt_cache_key"), (_ANY,)),
    }

    model: str
    messages: list[ChatMessage] = Field(min_length=1, max_length=4096, fail_fast=True)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(default=1, ge=1, le=128)
    max_tokens: int | None = Field(default=None, ge=1, le=1 << 17)
    max_completion_tokens: int | None = Field(default=None, ge=1, le=1 << 17)
    temperature: float | None = Field(default=None, ge=0, le=10)
    top_p: float = Field(default=1.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=[], max_length=16, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)

    @field_validator("stop", mode="before")
    @classmethod
    def _convert_to_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class RewardRequest(_Body):
    reward: float = Field(ge=-1e6, le=1e6)
    success: bool | None = None
    """Only successes are recalled by the latent and text designs. Unset: whether the reward is at least 1."""


def read_body[Body: _Body](body_type: type[Body], data: bytes) -> Body:
    try:
        values = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    try:
        return body_type.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
    if first_error["type"] == "unsupported":
        param = ".".join(map(str, (*first_error["loc"], first_error.get("ctx", {})["name"])))
        raise ApiError(400, "unsupported_parameter", f"{param} is not supported. {first_error['msg']}.", param)
    param = ".".join(map(str, first_error["loc"]))
    raise make_invalid_value_error(param, f"{param}: {first_error['msg']}.")


@dataclass(frozen=True, slots=True)
class RequestLabels:
    """The optional headers. An empty string means that the header was not sent."""

    episode: str = ""
    task: str = ""
    group: str = ""
    group_size: int | None = None
    namespace: str = ""
    level: Level | None = None


def read_labels(headers: Mapping[str, str]) -> RequestLabels:
    max_lengths = {
        "episode": MAX_NAME_LENGTH,
        "task": None,
        "group": MAX_NAME_LENGTH,
        "group-size": 4,
        "namespace": access.MAX_NAME_LENGTH,
    }
    max_lengths["level"] = MAX_NAME_LENGTH
    values: dict[str, str] = {}
    for header, raw_value in headers.items():
        if not header.startswith(HEADER_PREFIX):
            continue
        name = header.removeprefix(HEADER_PREFIX)
        if name not in max_lengths:
            raise make_invalid_value_error(
                header, f"Unknown header {header}. Choose from {HEADER_PREFIX}{{{','.join(max_lengths)}}}."
            )
        try:
            text = unquote(raw_value.encode("latin-1").decode(), errors="strict").strip()
        except UnicodeError:
            raise make_invalid_value_error(header, f"{header} is not UTF-8. Percent-encode it.") from None
        max_length = max_lengths[name]
        if not text or name in values or (max_length and not (len(text) <= max_length and text.isprintable())):
            raise make_invalid_value_error(
                header, f"Send {header} once, with 1 to {max_length or 'many'} printable characters."
            )
        values[name] = text

    level: Any = values.pop("level", None)
    if level not in (None, *LEVELS):
        raise make_invalid_value_error(
            f"{HEADER_PREFIX}level", f"{level!r} is not a level. Choose from {', '.join(LEVELS)}."
        )
    size = values.pop("group-size", None)
    if size and not ("group" in values and size.isdecimal() and 2 <= int(size) <= MAX_GROUP_SIZE):
        raise make_invalid_value_error(
            f"{HEADER_PREFIX}group-size",
            f"{HEADER_PREFIX}group-size must be 2 to {MAX_GROUP_SIZE}, and requires {HEADER_PREFIX}group.",
        )
    if "group" in values and "episode" not in values:
        raise make_invalid_value_error(
            f"{HEADER_PREFIX}episode", f"{HEADER_PREFIX}group requires {HEADER_PREFIX}episode. Send both."
        )
    return RequestLabels(**values, group_size=int(size) if size else None, level=level)
