"""Tracks the current composer. A version is published only once its weights and the progress file are durable."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...actors.checkpoints import format_composer_filename
from ...protocols.errors import InputError
from ...protocols.latents import ComposerVersion
from ..deployment.deployment import Deployment
from ..storage.run_directory import RunDirectory
from .progress import read_progress, write_progress

RECENT_VERSION_COUNT = 16
"""How many versions stay on disk for reads that pin no version and may be stale."""


class ComposerRegistry:
    def __init__(self, deployment: Deployment, run_directory: RunDirectory, current: ComposerVersion) -> None:
        self._deployment = deployment
        self._run_directory = run_directory
        self.progress = read_progress(run_directory.progress)
        self.current = current
        self._epoch: int | None = None
        self._pin_counts = Counter[str]()
        self._recent = [current.digest]
        self._is_training = False

    @classmethod
    async def open(cls, deployment: Deployment, run_directory: RunDirectory) -> ComposerRegistry:
        """Writes nothing to the bank. `current` can be pinned at once; other reads need `publish` first."""
        digest = await deployment.composers.load_checkpoint(read_progress(run_directory.progress).current)
        published_version = await deployment.bank.get_composer_version()
        if published_version is None or published_version.digest != digest:
            published_version = ComposerVersion(published_version.number + 1 if published_version else 0, digest)
        return cls(deployment, run_directory, published_version)

    def commit_progress(self, **changes: Any) -> None:
        progress = self.progress.model_copy(update=changes)
        write_progress(self._run_directory.progress, progress)
        self.progress = progress

    @contextmanager
    def claim_training(self) -> Iterator[None]:
        """Two trainers would overwrite each other's progress, and prune each other's checkpoints."""
        if self._is_training:
            raise InputError(
                "The composer is already being trained, by `train` or by the endpoint. Wait for it to end."
            )
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False

    def begin_tasks(self, tasks_digest: str, has_new_files: bool) -> bool:
        """Records the training tasks, and returns whether they replace others. Training then starts a new phase.

        Progress of format 1 has no digest, so there `has_new_files` decides.
        """
        progress = self.progress
        is_new = progress.tasks != tasks_digest if progress.tasks else has_new_files and progress.current is not None
        if is_new:
            phase = {"warm_offset": progress.warm_steps, "lmpo_offset": progress.lmpo_steps, "groups": 0}
            self.commit_progress(
                tasks=tasks_digest,
                checkpoint=self.find_start_checkpoint(),
                latest=progress.current,
                baseline=None,
                drafter_steps=0,
                fallback_design=None,
                **phase,
            )
        elif progress.tasks is None:
            self.commit_progress(tasks=tasks_digest)
        return is_new

    def find_start_checkpoint(self) -> str | None:
        """The checkpoint from which to train the current composer: the learner's, if it matches, else the weights."""
        progress = self.progress
        if progress.current == progress.latest:
            return progress.checkpoint
        return progress.current and format_composer_filename(progress.current)

    async def read_bank_version(self) -> tuple[int, ...]:
        return (await self._deployment.bank.get_stats("")).version.shards

    def get_version_number(self, digest: str) -> int:
        """The version number under which `digest` would be published."""
        return self.current.number + (digest != self.current.digest)

    async def publish(self, digest: str | None = None) -> None:
        """Publishes `digest`, or the current weights. Earlier weights also get a new version number."""
        bank = self._deployment.bank
        if self._epoch is None:
            self._epoch = await bank.claim_learner()
        digest = digest or self.current.digest
        version = ComposerVersion(self.get_version_number(digest), digest)
        if version != self.current or version != await bank.get_composer_version():
            await bank.publish_composer(version, self._epoch)
            await self._deployment.memory.broadcast_version()
            self._recent = [*self._recent[-RECENT_VERSION_COUNT:], version.digest]
        self.current = version

    async def switch_composer(self, digest: str) -> None:
        """Makes the stored weights of `digest` the current composer, for this run and later ones."""
        self.commit_progress(current=digest)
        await self.publish(await self._deployment.composers.load_checkpoint(digest))

    @contextmanager
    def pin_version(self) -> Iterator[ComposerVersion]:
        """The current version, whose weights stay on disk until the block ends."""
        version = self.current
        self._pin_counts[version.digest] += 1
        try:
            yield version
        finally:
            self._pin_counts -= Counter([version.digest])

    async def prune_checkpoints(self) -> None:
        progress = self.progress
        candidate_digests = [candidate.version.digest for candidate in (progress.best, progress.baseline) if candidate]
        digests = {
            *self._pin_counts,
            *self._recent,
            *candidate_digests,
            progress.latest,
            progress.current,
            progress.before_serving,
        }
        file_names = {format_composer_filename(digest) for digest in digests if digest}
        await self._deployment.checkpoints.prune_except({*file_names, progress.checkpoint or ""})
