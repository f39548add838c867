"""The bank's commands after a kill, under process limits, and with a changed embedder."""

import json
import subprocess

import pytest
from fakes import embed_texts
from testbed import require_namespaces
from tiny_runs import COMMAND
from typer.testing import CliRunner

from latenthive.cluster.commands.bank import app
from latenthive.cluster.storage import bank_admin
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.memory_hierarchy.bank import admin
from latenthive.memory_hierarchy.io.durable import replace_atomically
from latenthive.protocols.errors import InputError


def run_bank_command(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)


def run_in_shell(setup, *arguments, prefix=()):
    command = [*prefix, "bash", "-c", f'{setup} && exec "$@"', "bash", *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(bank_admin.EmbedderProcess, "embed_texts", lambda _, texts: embed_texts(texts))
    (tmp_path / "tasks.csv").write_text("question,answer\nWhere is my card?,hunter2\nHow do I top up?,top_up\n")
    run_bank_command("add", tmp_path / "run", tmp_path / "tasks.csv", "--set", "memory.k=3")
    return tmp_path / "run"


def test_concurrent_file_replacements_are_atomic(tmp_path):
    with replace_atomically(tmp_path / "export") as first:
        first.write(b"first " * 10_000)
        with replace_atomically(tmp_path / "export") as second:
            second.write(b"second")
        assert (tmp_path / "export").read_bytes() == b"second"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first " * 10_000]


def test_changed_embedder_weights_are_rejected_until_reembed(directory, monkeypatch):
    initial_hit = run_bank_command("search", directory, "Where is my card?")[0]
    monkeypatch.setattr(bank_admin.EmbedderProcess, "embed_texts", lambda _, texts: embed_texts(texts)[:, ::-1].copy())
    with pytest.raises(InputError, match=r"weights have changed.*bank reembed"):
        run_bank_command("search", directory, "Where is my card?")
    run_bank_command("reembed", directory)
    assert run_bank_command("search", directory, "Where is my card?")[0] == initial_hit


def test_reembed_changes_only_the_embedder(directory, monkeypatch):
    run_bank_command("grant", directory, "team:red")
    config, stats = RunDirectory(directory).load_config(), run_bank_command("stats", directory)
    monkeypatch.setattr(bank_admin.EmbedderProcess, "embed_texts", lambda _, texts: embed_texts(texts, 24))
    run_bank_command("reembed", directory, "other/model")
    assert run_bank_command("stats", directory) == stats | {"embedder": "other/model", "dimensions": 24}
    assert RunDirectory(directory).load_config().list_differing_keys(config) == ["memory.embedder"]
    assert run_bank_command("search", directory, "How do I top up?")[0]["score"] == 1


def test_adding_an_earlier_answer_again_makes_it_current(directory, tmp_path):
    (tmp_path / "changed.csv").write_text("question,answer\nwhere is my card,elsewhere\n")
    for name, expected in (("changed.csv", "elsewhere"), ("tasks.csv", "hunter2")):
        assert run_bank_command("add", directory, tmp_path / name)["added"] == 1
        assert [row["answer"] for row in run_bank_command("search", directory, "Where is my card?")] == [
            expected,
            "top_up",
        ]


def test_interrupted_restore_is_rejected_as_run_and_can_be_retried(directory, tmp_path):
    run_bank_command("backup", directory, tmp_path / "backup")
    restored_directory = tmp_path / "restored"
    run_bank_command("restore", restored_directory, tmp_path / "backup")
    # Simulates a crash before the final rename.
    (restored_directory / "bank").rename(restored_directory / ".bank.partial")
    result = run_in_shell("true", "eval", restored_directory, "--test", tmp_path / "tasks.csv")
    assert result.returncode == 2 and "bank restore" in result.stderr
    with pytest.raises(InputError, match="has no bank"):
        run_bank_command("add", restored_directory, tmp_path / "tasks.csv")
    assert run_bank_command("restore", restored_directory, tmp_path / "backup") == {"entries": 2}


def test_forget_removes_copies_left_by_killed_commands(directory):
    admin.copy_bank(directory / "bank", directory / "online-abcd1234" / "bank")
    (directory / ".episodes.jsonl.0123abcd.unfinished").write_text("hunter2")
    (directory / "online-my_notes").mkdir()
    (directory / "online-my_notes" / "notes.txt").write_text("the user's own")
    run_bank_command("forget", directory, run_bank_command("search", directory, "Where is my card?")[0]["id"])
    assert not [path for path in directory.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert (directory / "online-my_notes" / "notes.txt").exists()


def test_read_commands_work_on_read_only_mount(directory, tmp_path):
    require_namespaces("mount")
    mount, prefix = f"mount --bind -o ro {directory} {directory}", ("unshare", "--mount")
    for arguments in (["stats"], ["export"], ["backup", tmp_path / "backup"]):
        result = run_in_shell(mount, "bank", arguments[0], directory, *arguments[1:], prefix=prefix)
        assert result.returncode == 0, result.stderr
    assert run_bank_command("restore", tmp_path / "restored", tmp_path / "backup") == {"entries": 2}
    result = run_in_shell(mount, "bank", "grant", directory, "everyone", prefix=prefix)
    assert result.returncode == 3 and "not writable" in result.stderr


def test_low_open_file_limit_is_reported(directory, tmp_path):
    for limit, arguments in (
        (1024, ["bank", "reshard", directory, 256]),
        (64, ["eval", directory, "--test", tmp_path / "tasks.csv"]),
    ):
        result = run_in_shell(f"ulimit -n {limit}", *arguments)
        assert result.returncode == 3 and f"the limit is {limit}. Raise it with `ulimit -n`" in result.stderr
    assert run_in_shell("ulimit -Sn 64", "bank", "reshard", directory, 20).returncode == 0
