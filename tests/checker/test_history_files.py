import json
import signal
import subprocess
import sys

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from latenthive.cluster.commands.check import check_history_file as check_command
from latenthive.memory_hierarchy.io.history_files import ClockReading, Recorder, merge, read_history, write_history
from latenthive.protocols.checker import check, pair_events
from latenthive.protocols.errors import InputError

WRITE_INVOKE = '{"process":0,"type":"invoke","f":"write","key":"x","value":1}'
WRITE_OK = '{"process":0,"type":"ok","f":"write","key":"x","value":1}'
READ_INVOKE = '{"process":1,"type":"invoke","f":"read","key":"x","value":null}'
STALE_READ_OK = '{"process":1,"type":"ok","f":"read","key":"x","value":null}'
FRESH_READ_OK = '{"process":1,"type":"ok","f":"read","key":"x","value":1}'

KILLED_RECORDER_PROGRAM = """
import os, signal, sys
from latenthive.memory_hierarchy.io.history_files import Recorder
recorder = Recorder(sys.argv[1])
recorder.ok(recorder.invoke("victim", "write", "x", 1))
recorder.invoke("victim", "write", "x", 2)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_killed_recorder_keeps_events_and_leaves_unknown_outcome(tmp_path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED_RECORDER_PROGRAM, tmp_path / "parts"], timeout=60).returncode
        == -signal.SIGKILL
    )
    with open(next((tmp_path / "parts").iterdir()), "a") as part:
        part.write('{"process":"victim","ty')
    recorder = Recorder(tmp_path / "parts")
    recorder.ok(recorder.invoke("survivor", "read", "x"), 2)
    recorder.close()
    events = merge(tmp_path / "parts", tmp_path / "history.jsonl")
    assert events == read_history(tmp_path / "history.jsonl")
    assert (events[0]["format"], events[0]["time"]) == (1, 0)
    assert [op.outcome for op in pair_events(events)] == ["ok", "info", "ok"]
    assert check(events).ok is True
    assert (tmp_path / "history.jsonl").stat().st_mode & 0o077 == 0


FULL_DISK_PROGRAM = """
import resource, sys
from latenthive.memory_hierarchy.io.history_files import Recorder
from latenthive.protocols.errors import ServiceError
recorder = Recorder(sys.argv[1])
call = recorder.invoke("writer", "write", "x", 1)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (recorder.path.stat().st_size + 10, limits[1]))
try:
    recorder.ok(call)
except ServiceError:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    recorder.ok(recorder.invoke("reader", "read", "x"), 1)
"""


def test_part_stays_readable_when_disk_fills_in_mid_record_and_recovers(tmp_path):
    subprocess.run([sys.executable, "-B", "-c", FULL_DISK_PROGRAM, tmp_path / "parts"], timeout=60, check=True)
    events = merge(tmp_path / "parts", tmp_path / "history.jsonl")
    assert [op.outcome for op in pair_events(events)] == ["info", "ok"]


class SimulatedClocks:
    """A simulated true time, which each host's clock reports with a separate offset and rate."""

    def __init__(self, directory):
        self.directory = directory
        self.now = 0.0

    def make_recorder(self, name, offset=0.0, rate=1.0):
        return Recorder(self.directory, lambda: ClockReading(name, offset + rate * self.advance_time()))

    def advance_time(self, seconds=1e-5):
        self.now += seconds
        return self.now

    async def read_reference_clock(self):
        answer = ClockReading("head", self.advance_time(0.001))
        self.advance_time(0.004)
        return answer

    def merge_history(self):
        return merge(self.directory, self.directory / "history.jsonl")


@pytest.mark.parametrize("offset", [-1000.0, 1000.0])
@pytest.mark.parametrize(("gap", "reader", "level", "ok"), [
    (0.1, "b", "strong", False),
    (0.0001, "b", "strong", True),  # Below the handshake's resolution.
    (0.0001, "a", "causal", False),  # Order within a session needs no handshake.
])  # fmt: skip
async def test_merge_orders_hosts_by_handshakes(tmp_path, offset, gap, reader, level, ok):
    clocks = SimulatedClocks(tmp_path)
    recorders = {"a": clocks.make_recorder("far", offset), "b": clocks.make_recorder("head")}
    await recorders["a"].align(clocks.read_reference_clock)
    recorders["a"].ok(
        recorders["a"].invoke("a", "remember", None, [{"id": "e", "namespace": "n", "text": ""}]),
        [{"shard": 0, "seq": 1}],
    )
    clocks.advance_time(gap)
    call = recorders[reader].invoke(reader, "retrieve", None, {"text": "", "k": 1, "namespaces": ["n"]})
    recorders[reader].ok(call, {"shards": [0], "sources": []})
    assert check(clocks.merge_history(), level).ok is ok


@pytest.mark.parametrize("rate", [0.9995, 1.0005, 0.5, 2.0])
async def test_merge_adds_no_false_order_under_clock_skew(tmp_path, rate):
    clocks = SimulatedClocks(tmp_path)
    recorders = [
        clocks.make_recorder("head"),
        clocks.make_recorder("one", 77.0, rate),
        clocks.make_recorder("two", -5.0, 1 / rate),
    ]
    for index in range(300):
        recorder = recorders[index % 3]
        if index % 50 < 3:
            await recorder.align(clocks.read_reference_clock)
        recorder.ok(recorder.invoke(f"agent {index % 3}", "write", "x", index))
        clocks.advance_time(0.05 * (index % 7) ** 2)
    operations = pair_events(clocks.merge_history())
    ordered_pairs = [(a.argument, b.argument) for a in operations for b in operations if a.end < b.start]
    assert len(ordered_pairs) > len(operations) ** 2 / 4
    assert all(earlier < later for earlier, later in ordered_pairs)


def test_merge_rejects_unaligned_clocks(tmp_path):
    clocks = SimulatedClocks(tmp_path)
    for name in ("head", "far"):
        clocks.make_recorder(name).invoke(name, "read", "x")
    with pytest.raises(InputError, match="not aligned"):
        clocks.merge_history()


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.recursive(st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)))
def test_history_file_round_trips_any_value(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    events = [{"process": "\u2028\r", "type": "invoke", "f": "write", "key": value, "value": value}]
    write_history(path, events)
    assert read_history(path) == events


def run_check_command(path, capsys, **options):
    try:
        check_command(path, **options)
    except typer.Exit as exit_signal:
        return exit_signal.exit_code, capsys.readouterr().out
    return 0, capsys.readouterr().out


@pytest.mark.parametrize(("last", "options", "status", "ok", "word"), [
    (FRESH_READ_OK, {}, 0, True, "ok:"),
    (STALE_READ_OK, {}, 1, False, "violation:"),
    (STALE_READ_OK, {"level": "eventual"}, 0, True, "ok:"),
    (STALE_READ_OK, {"level": "bounded", "versions": 1}, 0, True, "ok:"),
    (FRESH_READ_OK, {"budget": 0}, 4, None, "undecided:"),
])  # fmt: skip
def test_check_command_reports_verdict_and_exit_code(tmp_path, capsys, last, options, status, ok, word):
    path = tmp_path / "history.jsonl"
    path.write_text("\n".join([WRITE_INVOKE, WRITE_OK, READ_INVOKE, last]))
    code, output = run_check_command(path, capsys, as_json=True, **options)
    verdict = json.loads(output)
    assert (code, verdict["ok"], len(verdict["anomalies"])) == (status, ok, status == 1)
    assert run_check_command(path, capsys, **options)[1].startswith(word)


def test_read_history_keeps_line_numbers_with_bom_and_crlf(tmp_path):
    path = tmp_path / "history.jsonl"
    path.write_bytes(
        "\r\n".join([WRITE_INVOKE, WRITE_OK, "", " ", READ_INVOKE, STALE_READ_OK, "", ""]).encode("utf-8-sig")
    )
    assert check(read_history(path)).anomalies[0].witness == (1, 2, 5, 6)


@pytest.mark.parametrize(("line", "cause"), [
    ('{"process":1,', "one JSON object"),
    ("[1]", "one JSON object"),
    ("[" * 5000, "one JSON object"),
    ('{"process":1,"type":"begin","f":"read"}', "`type` is"),
    ('{"process":1,"type":"invoke","f":["read"]}', "`f` is"),
    ('{"type":"invoke","f":"read"}', "`process` is required"),
    ('{"process":1,"type":"invoke","f":"read","time":"noon"}', "`time` must be"),
    ('{"process":1,"type":"invoke","f":"read","format":2}', "format 2"),
    ('{"process":1,"type":"invoke","f":"read","level":{"name":"quick"}}', "`level.name`"),
    ('{"process":1,"type":"invoke","f":"cas","value":3}', r"\[expected, new\]"),
    ('{"process":1,"type":"invoke","f":"write"}', "needs a `value`"),
    ('{"process":1,"type":"invoke","f":"recall","value":{"text":"q","namespaces":[]}}', "`value.k`"),
    ('{"process":1,"type":"invoke","f":"forget"}', "needs a `key`"),
    (FRESH_READ_OK, "completes nothing"),
    (WRITE_INVOKE, "still in flight"),
    ('{"process":0,"type":"ok","f":"write","key":"y"}', "differs"),
])  # fmt: skip
def test_check_command_reports_malformed_line_number(tmp_path, line, cause):
    path = tmp_path / "history.jsonl"
    path.write_text("\n".join([WRITE_INVOKE, "", line]))
    with pytest.raises(InputError, match=f"history.jsonl.* line 3: .*{cause}"):
        check_command(path)


@pytest.mark.parametrize(("content", "options", "cause"), [
    (None, {}, "Cannot read"),
    (WRITE_INVOKE.encode("utf-16"), {}, "UTF-8"),
    (b"\n", {}, "no events"),
    (WRITE_INVOKE.encode(), {"level": "Strong"}, "no level"),
    ("\n".join([WRITE_INVOKE, WRITE_OK, READ_INVOKE, STALE_READ_OK]).encode(), {"level": "bounded"}, "--versions"),
])  # fmt: skip
def test_check_command_rejects_invalid_file_or_options(tmp_path, content, options, cause):
    path = tmp_path / "history.jsonl"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        check_command(path, **options)
