"""The training progress file. Replacing it atomically commits a step."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from ...memory_hierarchy.io.durable import write_durably
from ...protocols.errors import InputError
from ...protocols.latents import ComposerVersion
from ...protocols.settings import Settings


class Candidate(Settings):
    version: ComposerVersion
    step: int
    reward: float
    """The mean over the validation tasks."""


class Progress(Settings):
    format: Literal[1, 2] = 2
    """Format 2 adds the fields from `tasks` on."""
    filled: tuple[str, ...] = ()
    """Digests of the task lists whose episodes have seeded the bank."""
    warm_steps: int = 0
    lmpo_steps: int = 0
    groups: int = 0
    """The index of the next group in the task stream."""
    checkpoint: str | None = None
    """The file name of the learner checkpoint."""
    latest: str | None = None
    """Digest of the composer in that file."""
    current: str | None = None
    """Digest of the composer that agents use: the latest during training, and the best after it."""
    best: Candidate | None = None
    validated: str | None = None
    """Digest of the validation tasks that chose `best`."""
    tasks: str | None = None
    """Digest of the training tasks and their answers."""
    warm_offset: int = 0
    lmpo_offset: int = 0
    """How many of `warm_steps` and `lmpo_steps` were taken on earlier tasks."""
    drafter_steps: int = 0
    """Steps of the drafting composer's pointer network on the present tasks."""
    fallback_design: Literal["none", "text"] | None = None
    """The design that beat latent memory on the validation tasks, if one did."""
    baseline: Candidate | None = None
    """The composer that LMPO started from, until the best is chosen."""
    served_steps: int = 0
    """LMPO steps on the endpoint's groups. They are not counted in `lmpo_steps`."""
    served_groups: tuple[str, ...] = ()
    """The groups of the last served step, whose files may not have been deleted yet."""
    before_serving: str | None = None
    """Digest of the composer that served training started from; empty if it was untrained."""


def read_progress(path: Path) -> Progress:
    if not path.exists():
        return Progress()
    try:
        return Progress.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InputError(f"{path} is damaged, or from a later release. Restore it, or upgrade latenthive.") from None


def write_progress(path: Path, progress: Progress) -> None:
    write_durably(path, progress.model_copy(update={"format": 2}).model_dump_json(indent=2).encode())
