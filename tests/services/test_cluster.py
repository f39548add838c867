import json
import subprocess
import sys
from pathlib import Path

import pytest
from processes import build_strace_prefix, is_loopback, read_traced_addresses
from testbed import MACHINES, require_namespaces, start_testbed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
JOB = Path(__file__).with_name("cluster_job.py")


@pytest.fixture(scope="module")
def cluster():
    with start_testbed() as started_cluster:
        yield started_cluster


def start_job(cluster, *redis_url):
    command = [sys.executable, JOB, cluster.data_directory, cluster.ray_address, *redis_url]
    return cluster.start_command(0, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def request_status(job):
    print(file=job.stdin, flush=True)
    return json.loads(job.stdout.readline())


def build_expected_status(cluster, scheme):
    reports = [[cluster.get_ip(machine), [f"shard{machine}"]] for machine in MACHINES]
    return {"redis": scheme, "reports": reports, "found": [cluster.get_ip(machine) for machine in reversed(MACHINES)]}


def test_all_nodes_reach_embedded_redis_without_redis_url(cluster):
    with start_job(cluster) as job:
        assert request_status(job) == build_expected_status(cluster, "redis")
    assert job.returncode == 0


def test_actors_and_redis_cluster_recover_from_node_kill_and_partition(cluster):
    with start_job(cluster, cluster.redis_url) as job:
        assert request_status(job) == build_expected_status(cluster, "rediss+cluster")

        cluster.restart_machine(2)
        assert request_status(job) == build_expected_status(cluster, "rediss+cluster")

        cluster.partition_machine(1)
        cluster.wait_for_node_removal(1)
        cluster.heal_partition(1)
        assert request_status(job) == build_expected_status(cluster, "rediss+cluster")
    assert job.returncode == 0


def test_nodes_contact_no_address_outside_their_cluster(tmp_path):
    require_namespaces("strace")
    with start_testbed(node_prefix=lambda machine: build_strace_prefix(tmp_path / f"trace{machine}")) as traced_cluster:
        command = [
            *build_strace_prefix(tmp_path / "trace"),
            sys.executable,
            JOB,
            traced_cluster.data_directory,
            traced_cluster.ray_address,
        ]
        traced_cluster.start_command(0, command, stdin=subprocess.PIPE).communicate("\n", timeout=240)
    addresses = {address for trace in tmp_path.glob("trace*") for address in read_traced_addresses(trace)}
    remote_addresses = {address.removeprefix("::ffff:") for address in addresses if not is_loopback(address)}
    assert remote_addresses - {"::", "0.0.0.0"} == {traced_cluster.get_ip(machine) for machine in MACHINES}
