"""Checkpoints of earlier releases, with their model. Add a directory for each new format, and never regenerate one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from fakes import open_fake_memory
from lmpo_helpers import EXAMPLES, make_trainer

from latenthive.actors.checkpoints import format_composer_filename
from latenthive.cluster.config import load_config
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.cluster.storage.scrubbing import scrub_run_directory
from latenthive.cluster.training.progress import read_progress
from latenthive.protocols.errors import InputError

FIXTURES = Path(__file__).parent.parent / "fixtures"


def compose_latents(trainer):
    (latents,) = trainer.composer.compose([EXAMPLES[0].request])
    return np.frombuffer(latents.data, "<f4")


@pytest.fixture(params=["run-1"])
def saved_run(request):
    run_directory = FIXTURES / request.param
    composer = load_config(run_directory / "config.toml").composer.model_dump()
    trainer = make_trainer(str(run_directory / "model"), composer, perturb=False)
    expected = json.loads((run_directory / "expected.json").read_text())
    return trainer, run_directory / "checkpoints", read_progress(run_directory / "progress.json"), expected


def test_saved_composer_reproduces_latents(saved_run):
    trainer, checkpoints, progress, expected = saved_run
    assert compose_latents(trainer) != pytest.approx(expected["latents"], abs=1e-4)
    trainer.composer.load((checkpoints / format_composer_filename(progress.current)).read_bytes())
    assert compose_latents(trainer) == pytest.approx(expected["latents"], abs=1e-4)


def test_saved_learner_resumes_with_expected_latents(saved_run):
    trainer, checkpoints, progress, expected = saved_run
    trainer.restore_checkpoint((checkpoints / progress.checkpoint).read_bytes())
    trainer.run_warm_start_step(EXAMPLES, progress.warm_steps)
    assert compose_latents(trainer) == pytest.approx(expected["latents_a_step_later"], abs=1e-3)


def test_corrupt_saved_composer_is_rejected(saved_run):
    trainer, checkpoints, progress, _ = saved_run
    blob = (checkpoints / format_composer_filename(progress.current)).read_bytes()
    with pytest.raises(InputError, match="damaged"):
        trainer.composer.load(blob[: len(blob) // 2].ljust(len(blob), b"\0"))


async def test_scrubbing_removes_reply_text_from_saved_learner(tmp_path):
    run_directory = RunDirectory(shutil.copytree(FIXTURES / "run-1", tmp_path / "run"))
    path = run_directory.checkpoints / read_progress(run_directory.progress).checkpoint
    original_blob = path.read_bytes()
    trainer = make_trainer(str(run_directory.path / "model"), run_directory.load_config().composer.model_dump())
    async with open_fake_memory(run_directory.bank) as memory:
        await scrub_run_directory(run_directory, memory.bank, "a wording key")
    assert b"Or blue" in original_blob and b"Or blue" not in path.read_bytes()
    checkpoints = []
    for blob in (original_blob, path.read_bytes()):
        trainer.restore_checkpoint(blob)
        checkpoints.append(trainer.checkpoint())
    assert checkpoints[0] == checkpoints[1]
