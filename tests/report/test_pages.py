import json
import re

import numpy as np
import pytest
import typer
from history_scripts import HistoryBuilder
from simulated_histories import SimulatedBank, generate_register_history
from typer.testing import CliRunner

from latenthive.cluster.commands.report import generate_report
from latenthive.cluster.config import Config
from latenthive.cluster.report import curves, timeline
from latenthive.cluster.report.charts import Chart, Series
from latenthive.cluster.report.run import write_run_report
from latenthive.cluster.report.study import read_study, write_study_report
from latenthive.cluster.training.progress import Progress, write_progress
from latenthive.memory_hierarchy.io.history_files import write_history
from latenthive.protocols.checker import check, pair_events, staleness
from latenthive.protocols.errors import InputError


def read_page_body(path):
    """The page without its styles and scripts."""
    return path.read_text().partition("<body>")[2].partition("<footer>")[0]


def parse_figures(path):
    matches = re.findall(
        r'<h3>(.*?)</h3>.*?<script type="application/json">(.*?)</script>', read_page_body(path), re.DOTALL
    )
    return {title: json.loads(data) for title, data in matches}


def test_report_shows_all_outputs_of_finished_run(finished_run):
    path = write_run_report(finished_run)
    page, figure_data = read_page_body(path), parse_figures(path)
    assert "75.0%" in page and "59.8\u201385.8%" in page
    assert figure_data["Warm-start loss"]["series"][0]["y"] == [3, 1.5, 1]
    assert figure_data["Validation"]["marks"] == [{"x": 2, "label": "chosen"}]
    searches, latents = figure_data["Hits per tier"]["series"]
    assert (searches["x"], searches["y"], latents["y"]) == (["local", "bank", "composer"], [10, 4, 0], [0, 0, 6])
    assert set(figure_data["Read latency"]["series"][0]["y"]) == {250}
    assert figure_data["Reads and writes"]["faulty"] == [[3.0, 2]]
    assert "Violated" in page and "had been acknowledged before it began" in page
    assert "agent by ada · 5 min old" in page and "250 ms old in the cache" in page
    assert "<code>·card</code><code>\\n</code><code>&lt;b&gt;</code>" in page
    assert "not been scored again" not in page


def test_report_of_config_only_directory_has_no_results_or_verdict(new_run):
    page = read_page_body(write_run_report(new_run))
    assert "not been scored yet" in page and "nothing was checked" in page
    assert "No violation" not in page and "<figure" not in page


def test_report_of_unfinished_run_warns_of_missing_and_outdated_data(finished_run):
    write_progress(finished_run.progress, Progress(warm_steps=3, lmpo_steps=9))
    finished_run.history.unlink()
    with finished_run.record_history() as parts:
        parts.mkdir(parents=True)
        page = read_page_body(write_run_report(finished_run))
        parts.rmdir()
    assert "These results are from LMPO step 3" in page and "still going, or was killed" in page


def test_report_names_corrupt_history_and_gives_no_verdict(finished_run):
    finished_run.history.write_text("{\n")
    page = read_page_body(write_run_report(finished_run))
    assert "could not be checked: history.jsonl, line 1" in page and "No violation" not in page


@pytest.mark.parametrize("name", ["results", "episodes"])
def test_report_rejects_newer_file_format(finished_run, name):
    path = getattr(finished_run, name)
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match=f"{path.name} is damaged, or from a later release"):
        write_run_report(finished_run)


def test_report_redacts_password_in_saved_config(new_run):
    new_run.config.write_text('[cluster]\nredis_url = "redis://:hunter2secret@localhost:6379"\n')
    page = write_run_report(new_run).read_text()
    assert "redis://:***@localhost:6379" in page and "hunter2secret" not in page


def test_report_truncates_long_texts_with_note(finished_run):
    episode = json.loads(finished_run.episodes.read_text())
    episode["turns"] = [{**episode["turns"][0], "reply": "x" * 10_000}] * 50
    finished_run.episodes.write_text((json.dumps(episode) + "\n") * 24)
    page = read_page_body(write_run_report(finished_run))
    assert "6,000 more characters" in page and "of 24 in episodes.jsonl" in page and len(page) < 2e6


def test_timeline_samples_reads_and_marks_every_anomaly(new_run, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_TIMELINE_POINTS", 50)
    events = [{**event, "level": None} for event in SimulatedBank("eventual").generate_history(1500)]
    write_history(new_run.history, events)
    path = write_run_report(new_run)
    figure_data = parse_figures(path)["Reads and writes"]
    lines = {anomaly.line for anomaly in check(events, limit=None).anomalies}
    assert len(figure_data["reads"]) == 50 and "a random sample of 50 is drawn" in read_page_body(path)
    assert len(lines) > len(figure_data["explained"]) == timeline.MAX_EXPLAINED_PER_KIND
    assert sorted(timestamp for timestamp, _ in figure_data["faulty"]) == sorted(
        events[line - 1]["time"] for line in lines
    )
    assert len(figure_data["lanes"]) == timeline.MAX_TIMELINE_LANES and figure_data["lanes"][-1] == "9 others"


def test_timeline_latencies_and_operations_match_checker():
    events = SimulatedBank("causal").generate_history(600)
    history = timeline.analyse_history(events)
    for tier in ("local", "bank"):
        assert sorted(history.latencies[tier]) == sorted(row.latency for row in staleness(events) if row.tier == tier)
    ok_operations = [op for op in pair_events(events) if op.outcome == "ok" and op.f not in ("send", "receive")]
    points = [point for point in history.timeline.reads + history.timeline.writes if "unknown" not in point.label]
    assert sorted(point[:2] for point in points) == [(op.start_time, op.end_time) for op in ok_operations]


def test_timeline_sampling_keeps_lanes_of_alternating_agents(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_TIMELINE_POINTS", 20)
    script = HistoryBuilder()
    for turn in range(200):
        script.add_read("ab"[turn % 2], None)
    assert {point.lane for point in timeline.analyse_history(script.events).timeline.reads} == {0, 1}


def test_timeline_uses_line_numbers_without_timestamps():
    events = generate_register_history(40, sessions=3, unknown=0.2)
    for event in events:
        del event["time"]
    history = timeline.analyse_history(events)
    assert history.timeline.unit == "Line of the history" and not history.latencies
    assert all(events[int(point.start_time) - 1]["type"] == "invoke" for point in history.timeline.writes)


def test_learning_chart_averages_long_curve_with_note():
    rows = [{"stage": "warm_start", "step": step, "loss": step % 2} for step in range(1, 2001)]
    (chart,) = curves.build_learning_charts(rows, None)
    assert set(chart.series[0].y) == {0.5} and chart.series[0].x[-1] == 2000 and "mean of 2 steps" in chart.note


def test_series_rejects_mismatched_lengths():
    with pytest.raises(ValueError, match="one y for each x"):
        Series("short", [1, 2], [1])


def test_report_command_rebuilds_identical_study_report(tmp_path):
    chart = Chart("Stale reads", "delay", "rate", (Series("eventual", np.arange(2), (0.5, float("nan"))),))
    path = write_study_report(tmp_path, "Title", "About", [chart], [{"level": "strong"}, {"reads": np.int64(7)}])
    original_bytes = path.read_bytes()
    assert list(read_study(tmp_path).charts[0].series[0].y) == [0.5, None]
    assert "<td>strong</td><td></td>" in read_page_body(path) and "<td></td><td>7</td>" in read_page_body(path)
    path.unlink()
    app = typer.Typer()
    app.command()(generate_report)
    result = CliRunner().invoke(app, [str(tmp_path), "--json"])
    assert json.loads(result.stdout) == {"report": str(path), "bytes": len(original_bytes)}
    assert path.read_bytes() == original_bytes


def test_report_command_accepts_run_and_rejects_other_directories(new_run, tmp_path):
    generate_report(new_run.path)
    assert Config().model.name in read_page_body(new_run.report)
    with pytest.raises(InputError, match="neither a run nor a finished study"):
        generate_report(tmp_path / "missing")
