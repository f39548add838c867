"""The study runner, with a StudyKind that only records its calls."""

import contextlib
import csv
import json

import pytest
import typer
from typer.testing import CliRunner

from latenthive.cluster.commands.study import run_study_command
from latenthive.cluster.config import Config
from latenthive.cluster.studies import runner
from latenthive.cluster.studies.base import Measurement, StudyKind
from latenthive.cluster.studies.plan import plan_study
from latenthive.cluster.studies.plots import build_curve_chart, build_sweep_chart
from latenthive.cluster.studies.registry import STUDY_KINDS
from latenthive.protocols.errors import InputError, ServiceError
from latenthive.protocols.settings import Settings


class Workload(Settings):
    violations: int = 0


class RecordingStudy(StudyKind):
    title = description = "Recording"
    summary_columns = ("score",)
    workload = Workload

    def __init__(self):
        self.measured_ks, self.open_count, self.failing_k = [], 0, None

    def get_hive_config(self, cell):
        return Config(bank=cell.config.bank)

    @contextlib.asynccontextmanager
    async def open(self, config, cells, context):
        self.open_count += 1
        yield self.measure_cell

    async def measure_cell(self, cell):
        k, seed = cell.config.memory.k, cell.config.seed
        if k == self.failing_k:
            raise ServiceError("lost")
        self.measured_ks.append(k)
        return Measurement({"score": k - 2 * seed, "violations": cell.workload.violations}, {"line": [(0, seed)]})

    def build_charts(self, sweep):
        self.last_charts = [build_sweep_chart(sweep, "score", "Score"), build_curve_chart(sweep, "line", "X", "Y")]
        return self.last_charts


@pytest.fixture
def kind(monkeypatch, tmp_path):
    monkeypatch.setitem(STUDY_KINDS, "recording", RecordingStudy())
    monkeypatch.setattr(runner, "start_services", lambda _: contextlib.nullcontext())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study.toml").write_text('study = "recording"\n[sweeps.k]\nmemory.k = [1, 2, 3]')
    return STUDY_KINDS["recording"]


def run_test_study(*overrides):
    return runner.run_study(plan_study("study.toml", overrides), "out")


def test_failed_study_reports_partial_results_and_resumes(kind, tmp_path):
    kind.failing_k = 3
    with pytest.raises(ServiceError):
        run_test_study()
    assert [row["score"] for row in json.loads((tmp_path / "out/results.json").read_text())] == [1, 2]
    assert "2 of 3 cells" in (tmp_path / "out/report.html").read_text()
    kind.failing_k = None
    assert [row["score"] for row in run_test_study()] == [1, 2, 3]
    assert [row["score"] for row in run_test_study("memory.k=[4,2]")] == [4, 2]
    assert kind.measured_ks == [1, 2, 3, 4]


def test_cells_with_equal_hive_config_share_hive(kind):
    rows = run_test_study("bank.shards=[1,2]")
    assert kind.open_count == 2
    assert [(row["memory.k"], row["bank.shards"]) for row in rows[:3]] == [(1, 1), (1, 2), (2, 1)]


def test_charts_pool_seeds(kind):
    run_test_study("seed=[0,1]")
    (scores,), lines = kind.last_charts[0].series, kind.last_charts[1].series
    assert (scores.x, scores.y, scores.low, scores.high) == ((1, 2, 3), (0, 1, 2), (-1, 0, 1), (1, 2, 3))
    assert [(line.name, line.y) for line in lines] == [(f"k {k}", (0.5,)) for k in (1, 2, 3)]


def test_csv_escapes_formulas_but_not_numbers(kind, tmp_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", 'plain, "quoted"\n=1']
    rows = run_test_study("memory.k=1", "seed=1", f"tasks.instructions={json.dumps(texts)}")
    assert [row["tasks.instructions"] for row in rows] == texts
    for name in ("curves.csv", "results.csv"):
        with open(tmp_path / "out" / name, newline="") as file:
            lines = list(csv.DictReader(file))
        assert [line["tasks.instructions"] for line in lines] == [*(f"'{text}" for text in texts[:-1]), texts[-1]]
    assert lines[0]["score"] == "-1"


def test_outputs_exclude_redis_password(kind, tmp_path):
    run_test_study("cluster.redis_url=unix://:hunter2hunter2@/nowhere.sock")
    assert not [path for path in tmp_path.glob("out/**/*.*") if "hunter2hunter2" in path.read_text()]


def test_run_study_rejects_unrelated_results_and_corrupt_cell_file(kind, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.json").write_text("mine")
    with pytest.raises(InputError, match="not a study directory"):
        run_test_study()
    assert (tmp_path / "out/results.json").read_text() == "mine"
    (tmp_path / "out/results.json").unlink()
    (tmp_path / f"out/cells/{run_test_study()[0]['cell']}.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        run_test_study()


def test_study_command_prints_rows_and_exits_1_on_violation(kind, tmp_path):
    app = typer.Typer()
    app.command()(run_study_command)

    def invoke_command(*arguments):
        return CliRunner().invoke(app, arguments)

    ok_result = invoke_command("study.toml", "--out", "out", "--json")
    assert ok_result.exit_code == 0
    assert json.loads(ok_result.stdout) == json.loads((tmp_path / "out/results.json").read_text())
    violation_result = invoke_command("study.toml", "--out", "out", "--set", "workload.violations=1")
    assert violation_result.exit_code == 1 and "score" in violation_result.stdout
    (tmp_path / "copy.toml").write_text(invoke_command("scaling", "--show").stdout)
    assert plan_study("copy.toml") == plan_study("scaling")
