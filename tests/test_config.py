import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from latenthive.cluster.cli import app
from latenthive.cluster.config import Config, iterate_config_keys, load_config
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.protocols.errors import InputError


def test_load_config_applies_preset_then_file_then_overrides(tmp_path):
    file = tmp_path / "config.toml"
    file.write_text('preset = "paper"\nseed = 3\n[memory]\nk = 2\n')
    config = load_config(file, ["seed=4"])
    assert (config.composer.readout, config.memory.k, config.seed) == ("projection", 2, 4)


def test_reapplying_preset_keeps_saved_overrides(tmp_path):
    run_directory = RunDirectory(tmp_path)
    run_directory.save_config(load_config("paper", ["memory.k=7"]))
    assert run_directory.load_config(path="paper").memory.k == 7


@given(st.text(st.characters(codec="utf-8"), min_size=1, max_size=50), st.booleans())
def test_config_round_trips_through_toml(text, paper):
    values = {"team.instructions": {text: text}, "tasks.question_column": text, "team.edges": [[1, 2]]}
    config = load_config("paper" if paper else None, values)
    assert Config.model_validate(tomllib.loads(config.to_toml())) == config


def test_every_key_has_description():
    assert [key for key, field in iterate_config_keys() if not field.description] == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lmpo.step=3", "Did you mean lmpo.steps"),
        ("Memory.K=3", "Did you mean memory.k"),
        ("memory.k=0", "memory.k = '0'"),
        ("lmpo.lr=nan", "lmpo.lr"),
        ("memory.k", "key=value"),
        ("team.also=[camel", "not valid TOML"),
    ],
)
def test_invalid_override_error_names_cause(override, message):
    with pytest.raises(InputError, match=message):
        load_config(None, [override])


def test_override_is_parsed_by_key_type_and_empty_value_unsets():
    config = load_config(None, ["tasks.question_column=2024", "cluster.agents=4", "engine.int8=true"])
    assert (config.tasks.question_column, config.cluster.agents, config.engine.int8) == ("2024", 4, True)
    assert config.override(["cluster.agents="]).cluster.agents is None


def test_load_config_accepts_bom_and_crlf(tmp_path):
    file = tmp_path / "config.toml"
    file.write_bytes(b"\xef\xbb\xbf\r\n[memory]\r\n\r\nk = 2\r\n")
    assert load_config(file).memory.k == 2


def test_password_is_preserved_by_overrides_and_redacted_in_output():
    config = load_config(None, ["cluster.redis_url=redis://:hunter2@127.0.0.1:1"]).override(["seed=1"])
    assert "hunter2" in config.cluster.redis_url
    assert "hunter2" not in config.to_toml() + repr(config)
    with pytest.raises(InputError) as error_info:
        load_config(None, ["cluster.redis_url=http://:hunter2@127.0.0.1"])
    assert "hunter2" not in str(error_info.value)


def test_save_config_rejects_directory_with_unrelated_files(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(InputError, match=r"holds results\.json"):
        RunDirectory(tmp_path).save_config(Config())


@pytest.mark.parametrize(("key", "typo"), [("memory.design", "Text"), ("team.name", "camel.")])
def test_config_command_rejects_unknown_plugin_name(key, typo):
    result = CliRunner().invoke(app, ["config", "--set", f"{key}={typo}"])
    assert isinstance(result.exception, InputError)
    assert f"{typo!r}. Choose from" in str(result.exception)


def test_installed_command_imports_plugin_from_working_directory(tmp_path):
    (tmp_path / "my_designs.py").write_text("from latenthive.memory_hierarchy.designs.text import Text")
    command = [Path(sys.executable).with_name("latenthive"), "config", "--set", "memory.design=my_designs:Text"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr == ""


def test_defaults_neither_train_while_serving_nor_lag_by_more_than_one_step():
    config = load_config()
    assert (config.serve.train, config.lmpo.max_lag, config.sampling.max_new_tokens) == (False, 1, None)
