"""The layout and locking of a run directory."""

import fcntl
import itertools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...memory_hierarchy.io.durable import remove_if_orphaned, write_durably
from ...protocols.errors import HiveError, InputError
from ..config import Config, Overrides, load_config


class RunDirectory:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.config = self.path / "config.toml"
        self.bank = self.path / "bank"
        self.checkpoints = self.path / "checkpoints"
        self.progress = self.path / "progress.json"
        self.metrics = self.path / "metrics.jsonl"
        self.results = self.path / "results.json"
        self.episodes = self.path / "episodes.jsonl"
        self.served_groups = self.path / "served-groups"
        self.history_parts = self.path / "history"
        self.history = self.path / "history.jsonl"
        self.report = self.path / "report.html"

    @property
    def exists(self) -> bool:
        return self.config.is_file()

    def require_exists(self) -> RunDirectory:
        if not self.exists:
            raise InputError(f"{self.path} is not a run directory. Create one with `latenthive run` or `bank add`.")
        return self

    def require_bank(self) -> RunDirectory:
        """Raises InputError if the bank is missing, so that an empty bank does not silently replace it."""
        from ...memory_hierarchy.bank.manifest import MANIFEST_FILE

        if not (self.require_exists().bank / MANIFEST_FILE).exists() and not (self.bank / ".next").exists():
            raise InputError(
                f"{self.path} has no bank: it was moved, or `bank restore` was interrupted. "
                "Put it back, or run `latenthive bank restore`."
            )
        return self

    def check_bank_is_not_lost(self) -> None:
        """Call before creating a bank. A progress file or a staging directory implies that one should exist."""
        from ...memory_hierarchy.bank.admin.staging import get_staging_directory

        if self.exists and (self.progress.exists() or get_staging_directory(self.bank).exists()):
            self.require_bank()

    def load_config(self, overrides: Overrides | None = None, path: Path | str | None = None) -> Config:
        """Loads the saved config, or the defaults if there is none, then applies `path` and `overrides`."""
        return load_config(path, overrides, saved_path=self.config if self.exists else None)

    def save_config(self, config: Config) -> None:
        """Creates the directory if needed. Raises InputError if it contains user files that a run would overwrite."""
        conflicting_paths = [path for path in vars(self).values() if path != self.path and path.exists()]
        if conflicting_paths and not self.exists:
            raise InputError(
                f"{self.path} is not a run directory, but holds {conflicting_paths[0].name}. Choose another directory."
            )
        self._create_directory()
        write_durably(self.config, config.to_toml().encode())

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Holds an exclusive lock on the directory until the block exits or the process dies."""
        self._create_directory()
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self.path} is in use. Wait for its other command to end, or stop it.") from None
            if self.exists:
                self._remove_orphans()
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def record_history(self) -> Iterator[Path]:
        """Yields a new directory for history parts, on any node. They are merged into `history.jsonl` on exit."""
        # The bank may change between two commands, so each command has a separate history.
        if self.exists:
            self._archive_history()
            for orphaned_parts in sorted(self.history_parts.glob("parts-*")):
                self._merge_history(orphaned_parts)
                self._archive_history()
        parts_directory = self.history_parts / f"parts-{time.time_ns()}"
        try:
            yield parts_directory
        finally:
            if parts_directory.exists():
                self._merge_history(parts_directory)

    def _merge_history(self, parts_directory: Path) -> None:
        """Merges all parts or none, because an incomplete history would show false violations."""
        from ...memory_hierarchy.io.history_files import merge
        from ..services.remote_files import gather_files, remove_on_all_nodes

        merged_marker = parts_directory / "merged"
        try:
            if not merged_marker.exists():
                gather_files(parts_directory)
                if not merge(parts_directory, self.history):
                    self.history.unlink()
                merged_marker.touch()
            for part in parts_directory.glob("*.part"):
                part.unlink()
            remove_on_all_nodes(parts_directory)
        except (HiveError, OSError) as error:
            logging.getLogger(__name__).warning(
                "The history in %s is left for the next run to merge: %s", parts_directory, error
            )

    def _archive_history(self) -> None:
        if self.history.exists():
            self.history_parts.mkdir(exist_ok=True)
            candidate_paths = (self.history_parts / f"earlier-{number}.jsonl" for number in itertools.count(1))
            self.history.rename(next(path for path in candidate_paths if not path.exists()))

    def _remove_orphans(self) -> None:
        """Deletes the temporary copies left by killed commands, which `forget` does not scrub."""
        copies = [path for path in self.path.glob("online-" + "?" * 8) if _contains_only_bank(path)]
        for path in (*copies, *self.path.glob(".*.unfinished"), *self.path.glob("checkpoints/.*.unfinished")):
            remove_if_orphaned(path)
        for path in self.served_groups.glob("*/.*.unfinished"):
            remove_if_orphaned(path)

    def _create_directory(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create the directory {self.path}: {error.strerror}. Choose another path."
            ) from None


def _contains_only_bank(directory: Path) -> bool:
    """Distinguishes a copy made by `eval --online` from a user directory with a matching name."""
    return directory.is_dir() and {path.name for path in directory.iterdir()} in ({"bank"}, {".bank.partial"})
