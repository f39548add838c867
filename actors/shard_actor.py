"""A bank shard, built inside its actor so that no other process imports FAISS."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..memory_hierarchy.bank.manifest import Manifest
from ..memory_hierarchy.bank.settings import BankSettings

if TYPE_CHECKING:
    from ..memory_hierarchy.bank.shard import Shard


def shard_actor(bank_directory: Path, index: int, manifest: Manifest, settings: BankSettings) -> Shard:
    from ..memory_hierarchy.bank.shard import Shard

    return Shard(bank_directory, index, manifest, settings)
