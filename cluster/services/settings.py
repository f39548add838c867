"""The `cluster` section of the config."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlsplit

from pydantic import ConfigDict, Field, field_serializer, field_validator

from ...protocols.errors import InputError
from ...protocols.settings import Settings

PASSWORD_VARIABLE = "LATENTHIVE_REDIS_PASSWORD"
_PASSWORD_MASK = "***"
_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster", "unix")
_CREDENTIALS = re.compile(r"(?<=://)(?P<user>[^:/@]*):(?P<password>.*)@", re.DOTALL)


class ClusterSettings(Settings):
    model_config = ConfigDict(hide_input_in_errors=True)

    agents: int | None = Field(default=None, ge=1, le=1_000_000)
    """The number of agents. Unset: one per role of the team and node."""
    agent_actors: int | None = Field(default=None, ge=1, le=10_000)
    """How many Ray actors host the agents. Unset: one per agent up to a limit, above which agents share actors."""
    engines: int = Field(default=1, ge=1, le=1024)
    """How many copies of the frozen model generate replies."""
    composers: int = Field(default=1, ge=1, le=1024)
    """The number of actors that compose latents."""
    embedders: int = Field(default=0, ge=0, le=1024)
    """The number of actors that only embed text. With 0, the composers' actors embed."""
    learners: int = Field(default=1, ge=1, le=256)
    """How many actors train the composer together."""
    ray_address: str | None = Field(default=None, max_length=300)
    """`host:port` of the Ray head node to join. Unset: a private Ray on this machine."""
    redis_url: str | None = Field(default=None, max_length=4096)
    """`redis://`, `rediss://` (TLS) or `unix://` URL of a Redis or Redis Cluster. Unset: an embedded server."""
    metrics_port: int | None = Field(default=None, ge=1024, le=65535)
    """The loopback port on which a private Ray exports Prometheus metrics. Unset: no export."""
    deadline: float = Field(default=600.0, gt=0, le=86_400)
    """Seconds that an actor may go without progress on its calls before it counts as lost."""

    @field_validator("ray_address")
    @classmethod
    def _check_ray_address(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address)
        return address

    @field_validator("redis_url")
    @classmethod
    def _check_redis_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        try:
            parts = urlsplit(url)
            has_location = parts.path if parts.scheme == "unix" else parts.hostname and parts.port != 0
            is_valid = (
                has_location and parts.scheme in _SCHEMES and "@" not in parts.path + parts.query + parts.fragment
            )
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError(
                "expected redis://host:port, rediss://host:port or unix:///path, with any password percent-encoded"
            )
        if "password" in urlsplit(url).query:
            raise ValueError(f"give the password in {PASSWORD_VARIABLE}, not in the URL's query")
        return url

    @field_serializer("redis_url")
    def _dump_redis_url(self, url: str | None) -> str | None:
        return url and redact_password(url)

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        yield from self.model_dump().items()


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"\[?([\w.:%-]+?)\]?:(\d{4,5})", address)
    if match is None or not 1024 <= int(match[2]) <= 65535:
        raise ValueError("expected host:port, with a port from 1024 to 65535, such as 10.0.0.1:6380")
    return match[1], int(match[2])


def redact_password(url: str) -> str:
    """Returns `url` with its password masked, for display or storage."""
    return _CREDENTIALS.sub(rf"\g<user>:{_PASSWORD_MASK}@", url, count=1)


def resolve_password(url: str) -> str:
    """Returns `url` for connecting. A missing or redacted password is read from the environment."""
    parts = urlsplit(url)
    if parts.password and parts.password != _PASSWORD_MASK:
        return url
    password = os.environ.get(PASSWORD_VARIABLE)
    if not password:
        if parts.password == _PASSWORD_MASK:
            raise InputError(f"The password of {url} is never saved with a run. Set {PASSWORD_VARIABLE} to it.")
        return url
    credentials = f"{parts.username or ''}:{quote(password, safe='')}"
    return url.replace(f"://{parts.netloc}", f"://{credentials}@{parts.netloc.rpartition('@')[2]}", 1)
