"""Each study's real-model path, with tiny random models. Their accuracy is arbitrary, so only counts are checked."""

import json

import pytest

from latenthive.cluster.studies import lag
from latenthive.cluster.studies.plan import plan_study
from latenthive.cluster.studies.runner import run_study
from latenthive.cluster.training.learners import Learners
from latenthive.cluster.training.progress import read_progress

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TINY_CONFIG = """
[all]
team.name = "solo"
memory.k = 1
composer.layers = 1
sampling.max_new_tokens = 2
warm_start.steps = 2
bank.shards = 1
run.test_limit = 4
"""


@pytest.fixture
def run_tiny_study(ray_cluster, tiny_model, tiny_embedder, tmp_path):
    def run_tiny_study(study, text, *overrides):
        (tmp_path / "study.toml").write_text(f'study = "{study}"\n{TINY_CONFIG}{text}')
        models = f"model.name={tiny_model}", f"memory.embedder={tiny_embedder}"
        return run_study(plan_study(tmp_path / "study.toml", [*models, *overrides]), tmp_path / study)

    return run_tiny_study


def read_directory_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_every_lag_cell_starts_from_same_warm_start(run_tiny_study, tmp_path, monkeypatch):
    first_steps = []

    class RecordingLearners(Learners):
        async def run_lmpo_step(self, *arguments):
            if not self._registry.progress.lmpo_steps:
                first_steps.append((self._registry.progress.checkpoint, self._registry.current.digest))
            return await super().run_lmpo_step(*arguments)

    monkeypatch.setattr(lag, "Learners", RecordingLearners)
    rows = run_tiny_study("lag", "lmpo = { steps = 4, groups_per_step = 1, group_size = 2, max_lag = [0, 2] }")
    assert [(row["steps"], row["mean_lag"]) for row in rows] == [(4, 0), (4, 1.25)]
    assert all(0 < row["learner_idle_share"] < 1 and 0 <= row["agents_idle_share"] < 1 for row in rows)
    (run_directory,) = (tmp_path / "lag/runs").iterdir()
    progress = read_progress(run_directory / "progress.json")
    assert first_steps == [(progress.checkpoint, progress.current)] * 2
    assert progress.lmpo_steps == 0 and (run_directory / "checkpoints" / progress.checkpoint).exists()


def test_memory_study_trains_once_and_reuses_existing_run(run_tiny_study, tmp_path):
    none, text, latent = run_tiny_study("memory", "lmpo.steps = 0", 'memory.design=["none", "text", "latent"]')
    assert latent["prompt_tokens"] < text["prompt_tokens"] and none["prompt_tokens"] < latent["prompt_tokens"]
    assert latent["composer_tokens"] > text["composer_tokens"] == 0 and latent["tasks"] == 4

    (run_directory,) = (tmp_path / "memory/runs").iterdir()
    before = read_directory_files(run_directory)
    (tmp_path / "tasks.csv").write_text("question,answer\n" + "".join(f"Is {n} a number?,yes\n" for n in range(30)))
    cases = """[sweeps.transfer.cases]
    camel = { team.name = "camel", workload.online = true }
    copy = { workload.neighbour = true }"""
    data = f"workload.tasks={tmp_path / 'tasks.csv'}", "workload.bank_limit=10"
    camel, copied = run_tiny_study("memory", cases, f"workload.run={run_directory}", *data)
    assert (camel["tasks"], camel["bank_tasks"], copied["accuracy"]) == (3, 10, 1) and camel["composer_tokens"] > 0
    assert read_directory_files(run_directory) == before and list((tmp_path / "memory/runs").iterdir()) == [
        run_directory
    ]


def test_staleness_study_scores_episodes_during_writes(run_tiny_study, tmp_path):
    text = """lmpo.steps = 0
    consistency.level = ["strong", "eventual"]
    faults.delay_seconds = 1
    workload = { topics = 1, seconds = 3, read_rate = 1, write_rate = 3 }"""
    strong, eventual = run_tiny_study("staleness", text)
    assert strong["episodes"] == strong["reads"] > 0 and not strong["simulated"]
    assert strong["differed_rate"] == 0 < eventual["differed_rate"] and eventual["accuracy_when_differed"] == 0
    charts = json.loads((tmp_path / "staleness/report.json").read_text())["charts"]
    assert charts[0]["title"].startswith("Accuracy against staleness")


def test_scaling_study_measures_and_projects_real_engine_time(run_tiny_study):
    workload = "workload = { entries = 8, queries = 64, warm_turns = 4, seconds = 1, project_to = 1 }"
    measured, projected = run_tiny_study("scaling", workload)
    assert measured["engine_busy_ms"] > 0 and measured["composer_busy_ms"] > 0 and not measured["simulated"]
    assert projected["projected"] and projected["turns_per_second"] >= measured["turns_per_second"]
