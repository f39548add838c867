import json
import subprocess
import sys

import pytest
from fakes import embed_texts
from typer.testing import CliRunner

from latenthive.cluster.commands.bank import app
from latenthive.cluster.storage import bank_admin
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.memory_hierarchy.bank.manifest import PROBE_TEXT
from latenthive.memory_hierarchy.models.embedding_process import EmbedderProcess
from latenthive.protocols.errors import InputError, ServiceError

TASKS = "question,answer\nWhere is my card?,card\nHow do I top up?,top_up\n[bold]Close\x1b[2J my account,close\n"


@pytest.fixture
def embedded_texts(monkeypatch):
    texts = []

    def embed(self, batch):
        texts.extend(text for text in batch if text != PROBE_TEXT)
        return embed_texts(batch)

    monkeypatch.setattr(bank_admin.EmbedderProcess, "embed_texts", embed)
    return texts


def capture_stdout(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def run_bank_command(*arguments):
    return json.loads(capture_stdout(*arguments, "--json"))


@pytest.fixture
def tasks_path(tmp_path):
    (tmp_path / "tasks.csv").write_text(TASKS)
    return tmp_path / "tasks.csv"


@pytest.fixture
def run_directory(tmp_path, tasks_path, embedded_texts):
    assert run_bank_command("add", tmp_path / "run", tasks_path)["added"] == 3
    embedded_texts.clear()
    return tmp_path / "run"


def test_repeated_add_stores_and_embeds_nothing(run_directory, tasks_path, embedded_texts):
    assert run_bank_command("add", run_directory, tasks_path) == {
        "added": 0,
        "skipped": 3,
        "without_answer": 0,
        "trajectories": 3,
        "evicted": 0,
    }
    assert not embedded_texts
    tasks_path.write_text(TASKS + "A new one?,new\n")
    assert run_bank_command("add", run_directory, tasks_path)["added"] == 1 and embedded_texts == ["A new one?"]


def test_add_counts_additions_separately_from_evictions(tmp_path, tasks_path, embedded_texts):
    result = run_bank_command("add", tmp_path / "run", tasks_path, "--set", "bank.capacity=2", "--set", "bank.shards=1")
    assert (result["added"], result["trajectories"]) == (3, 2)


def test_search_finds_entry_until_it_is_forgotten(run_directory, tasks_path):
    first, second = run_bank_command("search", run_directory, "where is my card", "--k", 2)
    assert (first["task"], first["answer"], first["score"]) == ("Where is my card?", "card", 1)
    assert first["provenance"]["origin"] == "demonstration" and second["score"] < 1
    output = capture_stdout("search", run_directory, "close")
    assert "[bold]Close" in output and "\x1b" not in output
    assert [run_bank_command("forget", run_directory, first["id"])["removed"] for _ in range(2)] == [1, 0]
    assert run_bank_command("add", run_directory, tasks_path)["added"] == 0
    assert first["id"] not in {row["id"] for row in run_bank_command("search", run_directory, "where is my card")}
    assert "Where is" not in capture_stdout("export", run_directory)


def test_commands_isolate_namespaces(run_directory, tasks_path):
    run_bank_command("add", run_directory, tasks_path, "--namespace", "def")
    assert [
        run_bank_command("stats", run_directory, *options)["trajectories"] for options in ([], ["--namespace", "def"])
    ] == [6, 3]
    assert run_bank_command("search", run_directory, "card", "--namespace", "de") == []
    id = run_bank_command("search", run_directory, "card")[0]["id"]
    with pytest.raises(InputError, match="has no entry"):
        run_bank_command("forget", run_directory, id, "--namespace", "def")
    assert {line.get("namespace") for line in run_bank_command("export", run_directory, "--namespace", "def")} == {
        None,
        "def",
    }


def test_grant_and_revoke_update_rights(run_directory):
    assert run_bank_command("revoke", run_directory, "team:agents") == {"rights": {}}
    assert run_bank_command("grant", run_directory, "team:red", "--rights", "read, cite") == {
        "rights": {"team:red": ["cite", "read"]}
    }
    assert run_bank_command("revoke", run_directory, "team:red", "--rights", "cite") == {
        "rights": {"team:red": ["read"]}
    }
    assert run_bank_command("stats", run_directory)["grants"] == [
        {"subject": "team:red", "namespace": "default", "right": "read"}
    ]


def test_export_import_reshard_backup_and_restore_preserve_entries(run_directory, tmp_path, embedded_texts):
    run_bank_command("export", run_directory, "--out", tmp_path / "all.jsonl", "--vectors")
    assert run_bank_command("import", tmp_path / "second", tmp_path / "all.jsonl")["added"] == 3
    assert run_bank_command("reshard", tmp_path / "second", 3) == {"shards": 3, "entries": 3}
    run_bank_command("backup", tmp_path / "second", tmp_path / "backup")
    assert run_bank_command("restore", tmp_path / "third", tmp_path / "backup") == {"entries": 3} and not embedded_texts
    assert run_bank_command("reshard", tmp_path / "third", 4, "--out", tmp_path / "copy") == {"shards": 4, "entries": 3}
    assert RunDirectory(tmp_path / "copy").load_config().bank.shards == 4
    assert RunDirectory(tmp_path / "third").load_config().bank.shards == 3
    assert run_bank_command("search", tmp_path / "third", "top up") == run_bank_command(
        "search", run_directory, "top up"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stats", "absent"], "is not a run"),
        (["add", "absent", "absent.csv"], "absent.csv"),
        (["add", "absent", "tasks.csv", "--namespace", ""], "cannot be a namespace"),
        (["add", "run", "tasks.csv", "--set", "memory.embedder=other"], "was embedded by"),
        (["search", "run", "card", "--set", "memory.embedder=other"], "was embedded by"),
        (["search", "run", "card", "--k", "0"], "k is 0"),
        (["search", "run", " "], "empty"),
        (["forget", "run", "0" * 32], "has no entry"),
        (["forget", "run", "x"], "has no entry"),
        (["export", "run", "--out", "absent/file"], "Cannot write"),
        (["import", "absent", "tasks.csv"], "bank add"),
        (["import", "absent", "absent.jsonl"], "Cannot read"),
        (["restore", "absent", "run"], "not a complete backup"),
        (["reshard", "run", "0"], "1 to 256"),
        (["reshard", "run", "0", "--out", "absent"], "1 to 256"),
        (["reshard", "run", "3", "--out", "run"], "already holds a run"),
        (["grant", "run", "bob"], "names nobody"),
        (["grant", "run", "everyone", "--rights", "fly"], "Choose from"),
    ],
)
def test_invalid_input_raises_and_creates_no_files(arguments, message, run_directory, monkeypatch):
    monkeypatch.chdir(run_directory.parent)
    with pytest.raises(InputError, match=message):
        run_bank_command(*arguments)
    assert sorted(path.name for path in run_directory.parent.iterdir()) == ["run", "tasks.csv"]


def test_unreachable_cluster_is_an_error_only_if_a_shard_is_missing(run_directory, tmp_path, monkeypatch, caplog):
    def fail_to_connect(address, timeout):
        raise ServiceError(f"Ray at {address} cannot be reached.")

    monkeypatch.setattr("latenthive.cluster.storage.bank_cluster.connect_other_nodes", fail_to_connect)
    directory = RunDirectory(run_directory)
    directory.save_config(directory.load_config({"cluster.ray_address": "127.0.0.1:6380"}))
    run_bank_command("backup", run_directory, tmp_path / "backup")
    assert run_bank_command("restore", tmp_path / "restored", tmp_path / "backup") == {"entries": 3}
    assert "written to this node" in caplog.text
    (directory.bank / "shard-0").rename(tmp_path / "shard-0")
    with pytest.raises(ServiceError, match=r"shards on other nodes.*cannot be reached"):
        run_bank_command("restore", run_directory, tmp_path / "backup", "--replace")


def test_locked_run_directory_is_rejected(run_directory):
    with RunDirectory(run_directory).hold_lock(), pytest.raises(InputError, match="in use"):
        run_bank_command("grant", run_directory, "everyone")


def test_add_does_not_import_torch_or_ray(tmp_path, tasks_path, tiny_embedder):
    program = (
        "import sys; from latenthive.cluster.commands.bank import app\n"
        "app(sys.argv[1:], standalone_mode=False); assert not {'torch', 'ray'} & set(sys.modules)"
    )
    arguments = ["add", tmp_path / "run", tasks_path, "--set", f"memory.embedder={tiny_embedder}", "--json"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["added"] == 3 and run_bank_command("stats", tmp_path / "run")["dimensions"] == 32


def test_embedder_process_error_propagates_to_parent(tmp_path):
    embedder = EmbedderProcess(str(tmp_path / "absent"))
    try:
        with pytest.raises(InputError, match="no embedder"):
            embedder.embed_texts(["text"])
    finally:
        embedder.close()
