"""Gives actors on any node access to the run directory's checkpoints."""

import asyncio
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from ..memory_hierarchy.io.durable import write_durably
from ..memory_hierarchy.io.history_files import ClockReading, read_clock
from ..protocols.errors import InputError


def format_composer_filename(digest: str) -> str:
    return f"composer-{digest}.safetensors"


def format_learner_filename(digest: str, step_count: int) -> str:
    return f"learner-{step_count}-{digest}.safetensors"


def is_composer_file(name: str) -> bool:
    return fnmatchcase(name, format_composer_filename("*"))


@contextmanager
def annotate_checkpoint_error(name: str | None) -> Iterator[None]:
    """Adds the file's name to an InputError from loading it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"checkpoints/{name}: {error}") from error


class Checkpoints:
    """Runs on the driver's node. File names contain the content digest, so a superseded learner overwrites nothing."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # One thread: a write continues after its caller is cancelled, and the next write must not overlap it.
        self._writer = ThreadPoolExecutor(1)

    async def put(self, name: str, blob: bytes) -> None:
        await asyncio.wrap_future(self._writer.submit(self._write_file, name, blob))

    async def get(self, name: str) -> bytes:
        try:
            return await asyncio.to_thread((self._directory / name).read_bytes)
        except FileNotFoundError:
            raise InputError(f"The checkpoint {self._directory / name} is missing. Restore it from a backup.") from None

    async def prune_except(self, names: Collection[str]) -> None:
        await asyncio.wrap_future(self._writer.submit(self._prune_files, names))

    async def read_clock(self) -> ClockReading:
        """The reference clock for histories recorded on other hosts."""
        return read_clock()

    def _write_file(self, name: str, blob: bytes) -> None:
        self._directory.mkdir(exist_ok=True)
        write_durably(self._directory / name, blob)

    def _prune_files(self, names: Collection[str]) -> None:
        for pattern in (format_composer_filename("*"), "learner-*.safetensors"):
            for path in self._directory.glob(pattern):
                if path.name not in names:
                    path.unlink()
