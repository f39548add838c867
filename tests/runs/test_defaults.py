"""Default behaviour of a hive with tiny real models. The tests share one run directory, and run in order."""

import asyncio
import json
from dataclasses import replace

import pytest
from endpoints import parse_error, start_endpoint
from polling import wait_until
from tiny_runs import read_stage_metrics, write_config, write_tasks

from latenthive.actors.checkpoints import format_composer_filename
from latenthive.actors.tasks.builtin import builtin_tasks
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.questions import Question
from latenthive.cluster import Hive
from latenthive.cluster.commands.collect import _write_rollouts
from latenthive.cluster.job import check_default_tasks, run_job
from latenthive.cluster.report.run import write_run_report
from latenthive.cluster.storage.partial_rollouts import PartialRollouts
from latenthive.cluster.training import validation
from latenthive.protocols.errors import InputError

pytestmark = pytest.mark.timeout(600)
SECRET = Question("thing zebra-crossing", ["xylophone"])
SETTINGS = {
    "team.name": "solo",
    "memory.k": 32,
    "composer.max_tokens": 400,
    "lmpo.steps": 2,
    "lmpo.group_size": 2,
    "lmpo.lr": 0.003,
    "serve.train": True,
    "bank.shards": 1,
    "run.controls": False,
}


@pytest.fixture(scope="module")
def hive(ray_cluster, tmp_path_factory, tiny_model, tiny_embedder):
    base_directory = tmp_path_factory.mktemp("defaults")
    # Ray refuses a metric tag that is not ASCII, and the run's name is one.
    with Hive(
        base_directory / "été", write_config(base_directory, tiny_model, tiny_embedder, SETTINGS), history=True
    ) as hive:
        yield hive


def test_untrained_composer_falls_back_to_text_memory_with_warning(hive, caplog):
    hive.remember({"thing 900": "a"})
    assert hive.generate("thing 901").completion.prompt.latents is None
    assert hive.evaluate([Question("thing 901", "a")]).to_json()["memory"] == "text"
    assert "untrained" in caplog.text
    assert hive.collect([Question("thing 901", "a")])[0][0].turns[0].completion.prompt.latents


def test_truncated_composer_error_names_its_file(hive):
    async_hive, digest = hive.running, "0" * 32
    directory = async_hive.run_directory.checkpoints
    path = directory / format_composer_filename(digest)
    path.write_bytes((directory / format_composer_filename(async_hive.versions.current.digest)).read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{path.name}.*damaged"):
        hive.wait(async_hive.deployment.composers.load_checkpoint(digest))
    path.unlink()


def test_builtin_tasks_are_rejected_for_bank_of_other_tasks(hive):
    with pytest.raises(InputError, match="--tasks"):
        hive.wait(check_default_tasks(hive.running, builtin_tasks("train")))


def test_reply_limit_scales_with_answer_length_and_truncations_are_counted(hive):
    overrides = {"sampling.max_new_tokens": None, "sampling.ignore_stop_tokens": True}
    scores = [hive.evaluate([Question("thing", answer)], overrides=overrides) for answer in ("é", "é" * 20)]
    assert [(score.reply_tokens, score.truncated) for score in scores] == [(32, 1), (82, 1)]


def test_repeated_task_gets_new_rollouts(hive):
    def collect_replies():
        return [episode.trajectory.answer for group in hive.collect([SECRET] * 3) for episode in group]

    replies = collect_replies()
    assert len(set(replies)) == 6 and collect_replies() == replies


def test_interrupted_collect_resumes_after_last_complete_group(hive, tmp_path):
    partial, tasks = PartialRollouts(tmp_path / "rollouts.jsonl"), [SECRET, Question("thing 1", "a"), SECRET]

    def collect_rows(tasks):
        summary = hive.wait(_write_rollouts(hive.running, tasks, partial))
        rows = map(json.loads, partial.path.read_text().splitlines())
        return summary["resumed"], [(row["task_id"], row["turns"][0]["reply_ids"]) for row in rows]

    partial.path.touch()
    _, expected = collect_rows(tasks)
    partial.path.write_bytes(partial.path.read_bytes()[:-20])
    assert collect_rows(tasks) == (4, expected)
    assert collect_rows(tasks[:1]) == (0, expected[:2])
    assert len((tmp_path / "rollouts.jsonl.partial.1").read_text().splitlines()) == 6


def test_job_tolerates_oversized_input_and_forget_scrubs_every_file(hive, caplog):
    run_directory = hive.running.run_directory
    oversized_task = Question("thing " * 200, "a")
    tasks = [*load_tasks(hive.config.run.tasks[0]), SECRET, oversized_task]
    hive.remember({"thing 7 and more": "long reply " * 5000})
    test_tasks = [Question("thing zebra-crossing again", "a"), oversized_task, Question("thing 5 again", "a")]
    results = hive.wait(run_job(hive.running, tasks, test_tasks))
    assert (results["tasks"], results["table"]["latent memory"]["oversized"]) == (2, [oversized_task.id])
    assert f"Skipping task {oversized_task.id}" in caplog.text
    with pytest.raises(InputError, match=r"Every task exceeds.*composer\.max_tokens"):
        hive.evaluate([oversized_task])
    assert [len(group) for group in hive.collect([oversized_task, test_tasks[-1]])] == [0, 2]

    def find_files_with_secret():
        files = (path for path in run_directory.path.rglob("*") if path.is_file())
        return {path.name for path in files if b"xylophone" in (data := path.read_bytes()) or b"zebra" in data}

    write_run_report(run_directory)
    assert {"episodes.jsonl", "report.html"} < find_files_with_secret()
    hive.forget(hive.search(SECRET.question, 1).ids[0])
    assert not find_files_with_secret() and run_directory.report.exists()
    hive.train(tasks)
    assert not find_files_with_secret(), "the resumed run filled the bank with it again"


def test_design_that_won_validation_is_served_with_warning_and_both_are_reported(hive, caplog, monkeypatch):
    async def choose_none(*_):
        return "none"

    monkeypatch.setattr(validation, "choose_fallback_design", choose_none)
    tasks = [*load_tasks(hive.config.run.tasks[0]), SECRET, Question("thing " * 200, "a")]
    hive_with_controls = replace(hive.running, config=hive.config.override({"run.controls": True}))
    results = hive.wait(run_job(hive_with_controls, tasks, [Question("thing 5 again", "a")]))
    assert (results["memory"], results["table"]["latent memory"]["memory"]) == ("no memory", "latent")
    assert "memory.design=none beat latent memory" in caplog.text
    assert hive.generate("thing 901").completion.prompt.latents is None


def test_new_tasks_continue_from_current_composer_and_concurrent_training_is_rejected(hive, tmp_path):
    async def train_twice(path):
        return await asyncio.gather(hive.running.train(path), hive.running.train(path), return_exceptions=True)

    first_digest, path = hive.running.versions.current.digest, write_tasks(tmp_path / "new.jsonl", range(200, 208))
    progress, error = hive.wait(train_twice(path))
    assert isinstance(error, InputError) and "already being trained" in str(error)
    assert (progress.warm_steps, progress.lmpo_steps) == (6, 4) and progress.latest != first_digest
    trained_ids = {
        id for row in read_stage_metrics(hive.running.run_directory.path, "lmpo")[2:] for id in row["task_ids"]
    }
    assert trained_ids and trained_ids <= {task.id for task in load_tasks(path)}


def test_served_training_starts_from_served_composer_and_counts_steps_separately(hive, tmp_path):
    versions, run_directory = hive.running.versions, hive.running.run_directory
    served_digest = next(digest for digest in reversed(versions._recent) if digest != versions.progress.latest)
    hive.wait(versions.switch_composer(served_digest))
    with start_endpoint(hive) as client:
        assert parse_error(client.post_chat(labels={"episode": "x", "group": "x"}, top_p=0.5)) == (400, "top_p")
        assert versions.current.digest == served_digest
        with pytest.raises(InputError, match="already being trained"):
            hive.train([SECRET])
        # Equal rewards change no weight, so the step publishes the composer that it started from.
        for episode in ("a0", "a1", "b0", "b1"):
            client.post_chat(f"thing {episode[0]}", labels={"episode": episode, "group": episode[0]})
            client.post_reward(episode, 0.0)
            assert episode != "a1" or len(list(run_directory.served_groups.glob("*/*.json"))) == 2
        wait_until(lambda: not client.get_status()["untrained_groups"], 120)
    progress = versions.progress
    assert (progress.served_steps, progress.lmpo_steps, progress.latest) == (1, 4, served_digest)
    assert progress.before_serving == served_digest and not list(run_directory.served_groups.iterdir())
