"""The `serve` section of the config."""

from typing import Annotated

from pydantic import Field

from ...protocols.access import MAX_NAME_LENGTH, RIGHTS, Right
from ...protocols.settings import Settings

_KeyName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
_RoleName = Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]


class KeySettings(Settings):
    namespaces: tuple[Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)], ...] = Field(
        min_length=1, max_length=256
    )
    """The namespaces in which the key has its rights. The first is the default for requests."""
    rights: tuple[Right, ...] = RIGHTS
    """Completions require `read` and `act`; rewards also require `write` and `cite`."""
    trains: bool = False
    """Whether its groups train the composer, which all keys share."""


class ServeSettings(Settings):
    keys: dict[_KeyName, KeySettings] = Field(default={}, max_length=1024)
    """Additional keys, each with `namespaces`, `rights` and `trains`. The secret of `a` is in LATENTHIVE_API_KEY_A."""
    roles: dict[_RoleName, Annotated[str, Field(min_length=1, max_length=500)]] = Field(default={}, max_length=1024)
    """Roles in addition to the teams' roles: each name maps to a one-line description for the composer."""
    train: bool = False
    """Whether groups of rewarded episodes train the composer."""
    max_request_kb: int = Field(default=1024, ge=1, le=1 << 16)
    """A larger request gets 413."""
    max_replies: int = Field(default=512, ge=1, le=1 << 16)
    """The maximum number of concurrent requests, each counted `n` times. Further requests get 429."""
    episode_seconds: float = Field(default=600.0, gt=0, le=7 * 86_400)
    """The idle timeout of an episode without a reward, and of a group with missing episodes."""
    episode_megabytes: float = Field(default=256.0, gt=0, le=1 << 20)
    """The memory limit of one key's open episodes and groups. Above it, new episodes and turns get 429."""
    pace_seconds: float = Field(default=60.0, ge=0, le=3600)
    """How long a new group waits for the learner to come within `lmpo.max_lag`, before it gets 429."""
