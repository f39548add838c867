"""The run directory's files, after crashes."""

import pytest

from latenthive.cluster.commands.rollback import roll_back_composer
from latenthive.cluster.config import Config, load_config
from latenthive.cluster.storage.metrics_log import append_metrics, read_metrics
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.cluster.training.progress import Progress, read_progress, write_progress
from latenthive.memory_hierarchy.io.history_files import Recorder, read_history
from latenthive.protocols.errors import InputError


@pytest.fixture
def run_directory(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.save_config(Config())
    return directory


def record_writes(parts_directory, *keys):
    for key in keys:
        recorder = Recorder(parts_directory)
        recorder.ok(recorder.invoke("writer", "write", key, 1))
        recorder.close()


def read_history_keys(path):
    return [event["key"] for event in read_history(path) if event["type"] == "invoke"]


def test_each_command_has_separate_history_and_orphaned_parts_are_merged(run_directory):
    with run_directory.record_history() as parts_directory:
        record_writes(parts_directory, "first")
    record_writes(run_directory.history_parts / "parts-1", "killed", "too")
    with run_directory.record_history() as parts_directory:
        record_writes(parts_directory, "last")
    archived_paths = sorted(run_directory.history_parts.iterdir())
    assert list(map(read_history_keys, [*archived_paths, run_directory.history])) == [
        ["first"],
        ["killed", "too"],
        ["last"],
    ]


def test_partially_deleted_parts_produce_no_history(run_directory):
    record_writes(run_directory.history_parts / "parts-1", "the rest")
    (run_directory.history_parts / "parts-1" / "merged").touch()
    with run_directory.record_history():
        pass
    assert not run_directory.history.exists() and not list(run_directory.history_parts.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "warning"), [("nodes.json", '["10.77.0.2"]', "is down"), ("cut.part", "\0\0\n", "is damaged")]
)
def test_incomplete_history_logs_warning_and_is_merged_later(run_directory, caplog, name, text, warning):
    with run_directory.record_history() as parts_directory:
        record_writes(parts_directory, "some")
        (parts_directory / name).write_text(text)
    assert warning in caplog.text and not run_directory.history.exists()
    (parts_directory / name).unlink()
    with run_directory.record_history():
        pass
    assert read_history_keys(run_directory.history_parts / "earlier-1.jsonl") == ["some"]


def test_recording_preserves_history_file_outside_run_directory(tmp_path):
    (tmp_path / "history.jsonl").write_text("mine")
    with RunDirectory(tmp_path).record_history():
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_repeated_or_truncated_metrics_row_is_read_once(run_directory):
    append_metrics(run_directory.metrics, "lmpo", 1, loss=1)
    with run_directory.metrics.open("a") as file:
        file.write('{"stage": "lmpo", "st')
    append_metrics(run_directory.metrics, "lmpo", 1, loss=2)
    assert read_metrics(run_directory.metrics) == [{"stage": "lmpo", "step": 1, "loss": 2}]


@pytest.mark.parametrize("text", ['{"format": 99}', '{"lmpo_st'])
def test_unreadable_progress_file_raises_input_error(run_directory, text):
    run_directory.progress.write_text(text)
    with pytest.raises(InputError, match="damaged, or from a later release"):
        read_progress(run_directory.progress)


def test_run_directory_lock_is_exclusive(run_directory):
    with run_directory.hold_lock(), pytest.raises(InputError, match="is in use"), run_directory.hold_lock():
        pass


def test_invalid_byte_in_metrics_skips_only_its_row(run_directory):
    run_directory.metrics.write_bytes(
        b'{"stage": "lmpo", "step": 1, "note": "\xff"}\n[]\n{"stage": "lmpo", "step": 2}\n'
    )
    assert read_metrics(run_directory.metrics) == [{"stage": "lmpo", "step": 2}]


def test_rollback_undoes_served_training(run_directory):
    run_directory.save_config(load_config())
    write_progress(run_directory.progress, Progress(current="served", latest="served", before_serving="best"))
    roll_back_composer(run_directory.path)
    assert read_progress(run_directory.progress).current == "best"
    with pytest.raises(InputError, match="nothing to undo"):
        roll_back_composer(run_directory.path)
