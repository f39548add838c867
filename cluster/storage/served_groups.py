"""Persists the endpoint's rewarded episodes until they are trained on, one file each, to survive a restart."""

import shutil
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ...memory_hierarchy.io.durable import fsync_path, write_durably
from ...protocols.errors import InputError
from ...protocols.rollouts import Group, Sample


class StoredSample(BaseModel):
    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")

    format: Literal[1] = 1
    step: int
    """The count of served steps that had trained the group's composer."""
    wording: str
    sources: tuple[str, ...]
    """Scrubbing matches forgotten entries against these ids and `wording`."""
    group: Group
    """Contains only this sample."""


class ServedGroups:
    """Stores each group as a directory. Group names sort by creation time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def save_sample(self, group_name: str, sample: StoredSample) -> None:
        directory = self._directory / group_name
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        samples = tuple(map(Sample.strip_for_training, sample.group.samples))
        stored_sample = sample.model_copy(update={"group": replace(sample.group, samples=samples)})
        write_durably(directory / f"{uuid.uuid4().hex}.json", stored_sample.model_dump_json().encode())
        fsync_path(self._directory)
        fsync_path(self._directory.parent)

    def read_samples(self) -> Iterator[tuple[Path, StoredSample]]:
        """A file's parent directory identifies its group."""
        for path in sorted(self._directory.glob("*/*.json")):
            try:
                yield path, StoredSample.model_validate_json(path.read_bytes())
            except FileNotFoundError:  # Its group has just been trained on.
                continue
            except ValidationError:
                raise InputError(f"{path} is damaged, or from a later release. Delete it, or upgrade.") from None

    def delete_group(self, group_name: str) -> None:
        shutil.rmtree(self._directory / group_name, ignore_errors=True)
