"""The config of the bank."""

from pydantic import Field

from ...protocols.settings import Settings
from .index.settings import IndexSettings


class BankSettings(Settings):
    shards: int = Field(default=2, ge=1, le=256)
    """How many shards a new bank has. An existing bank keeps its own number until it is resharded."""
    index: IndexSettings = Field(default_factory=IndexSettings)
    """When and how search turns from exact to approximate."""
    capacity: int | None = Field(default=None, ge=1, le=1 << 40)
    """If set, the most entries on a shelf of a namespace; replaced entries go first, demonstrations last."""
    lease_seconds: float = Field(default=2.0, ge=0.01, le=600)
    """How long a cache may serve without hearing from the bank, and so the longest that forgetting waits for one."""
