"""The records that the job writes and the report reads."""

import dataclasses
import json
import subprocess
import sys

import pytest

from latenthive.cluster.report.page import parse_json_record
from latenthive.cluster.report.run import write_run_report
from latenthive.cluster.storage.result_records import EpisodeRecord, ResultsRecord


@pytest.mark.parametrize(("name", "record_type"), [("results", ResultsRecord), ("episodes", EpisodeRecord)])
def test_record_keeps_stored_keys_and_their_order(finished_run, name, record_type):
    path = getattr(finished_run, name)
    record = parse_json_record(record_type, path.read_bytes(), path)
    assert json.dumps(dataclasses.asdict(record)) == path.read_text().strip()


def test_report_loads_results_without_keys_added_later(finished_run):
    results = json.loads(finished_run.results.read_text())
    del results["evicted"]
    for row in results["table"].values():
        del row["oversized"], row["truncated"], row["memory"]
    finished_run.results.write_text(json.dumps(results))
    assert "59.8\u201385.8%" in write_run_report(finished_run).read_text()


def test_report_does_not_import_ray():
    program = "import sys, latenthive.cluster.report.run; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program]).returncode == 0
