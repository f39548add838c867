"""The bank's commands on three machines with separate disks, with simulated models."""

import json
import subprocess
import sys

import pytest
from testbed import MACHINES, start_testbed
from tiny_runs import COMMAND

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# Writes entries, each with a reflection, until its input closes. Logs each id once it is acknowledged.
WRITER = """
import itertools, select, sys
from latenthive.cluster import Hive
from latenthive.protocols.trajectories import Trajectory

async def write_entry(session, number, answer):
    (id,) = await session.remember([Trajectory(f"task-{number}", f"question {number}", answer, 1.0, True)])
    await session.note(f"note {number}", f"about {answer}", sources=[id])
    return id

with Hive(sys.argv[1], overrides=sys.argv[3:]) as hive, open(sys.argv[2], "w", buffering=1) as log:
    session = hive.running.session
    hive.forget(hive.wait(write_entry(session, -1, "hunter2")))
    print("ready", flush=True)
    for number in itertools.count():
        print(hive.wait(write_entry(session, number, "padding " * 200)), file=log)
        if select.select([sys.stdin], [], [], 0.02)[0]:
            break
"""
SEARCHER = """
import sys
from latenthive.cluster import Hive

with Hive(sys.argv[1]) as hive:
    print(hive.search("question 0", k=1).hits[0].entry.id)
"""


def test_running_bank_is_backed_up_exported_restored_and_resharded(tmp_path):
    with start_testbed() as cluster:
        run, backup, restored, wider = (cluster.data_directory / name for name in ("run", "backup", "new", "wider"))

        def run_bank_command(*arguments):
            return json.loads(cluster.run_command(0, [*COMMAND, "bank", *arguments, "--json"]))

        def export_entries(directory):
            entries = {line["id"]: line for line in run_bank_command("export", directory) if line["type"] == "entry"}
            assert {id for line in entries.values() for id in line["provenance"]["sources"]} <= entries.keys()
            return entries

        def list_shards(directory):
            disks = [cluster.get_disk_path(machine) / directory.name for machine in MACHINES]
            return [sorted(path.name.removeprefix("shard-") for path in disk.glob("bank/*/")) for disk in disks]

        def read_acknowledged_ids():
            return (tmp_path / "ids").read_text().split("\n")[:-1]

        overrides = [f'cluster.ray_address="{cluster.ray_address}"', "simulation.enabled=true", "bank.shards=3"]
        command = [sys.executable, "-c", WRITER, run, tmp_path / "ids", *overrides]
        writer = cluster.start_command(0, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert writer.stdout.readline() == "ready\n"
        assert run_bank_command("stats", run)["shards"] == 3
        early_ids = set(read_acknowledged_ids())
        run_bank_command("backup", run, backup)
        assert early_ids and early_ids <= export_entries(run).keys()
        run_bank_command("reshard", run, 4, "--out", wider)
        assert writer.poll() is None and len(read_acknowledged_ids()) > len(early_ids)
        writer.stdin.close()
        assert writer.wait(120) == 0
        assert early_ids <= export_entries(wider).keys() and list_shards(wider) == [["0", "3"], ["1"], ["2"]]

        ids = read_acknowledged_ids()
        assert run_bank_command("reshard", run, 2) == {"shards": 2, "entries": 2 * len(ids)}
        assert list_shards(run) == [["0"], ["1"], []]
        assert run_bank_command("forget", run, ids[1])["removed"] == 2
        run_bank_command("restore", run, backup, "--replace")
        assert early_ids - export_entries(run).keys() == {ids[1]}

        run_bank_command("restore", restored, backup)
        assert early_ids <= export_entries(restored).keys()
        assert list_shards(run) == list_shards(restored) == [["0"], ["1"], ["2"]]
        assert cluster.run_command(0, [sys.executable, "-c", SEARCHER, restored]).split() == ids[:1]

        cluster.kill_machine(2)
        with pytest.raises(AssertionError, match=r"ended with 3:\s+error: Shard 2 .*down: 10\.77\.0\.3"):
            run_bank_command("backup", run, cluster.data_directory / "failed")
        paths = [path for machine in MACHINES for path in cluster.get_disk_path(machine).rglob("*")]
        assert not [path for path in paths if "failed" in path.name]
        assert not [path for path in paths if path.is_file() and b"hunter2" in path.read_bytes()]
