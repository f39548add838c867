import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from processes import MonitoredProcess, build_strace_prefix, is_loopback, read_traced_addresses
from testbed import require_namespaces

from latenthive.cluster.services.ray_driver import connect_ray_cluster
from latenthive.cluster.services.settings import ClusterSettings
from latenthive.cluster.services.start import start_services
from latenthive.protocols.errors import InputError, ServiceError

DRIVER = str(Path(__file__).with_name("driver.py"))


def start_driver(scenario, directory, wrapper=()):
    (directory / "plugins").mkdir()
    (directory / "plugins" / "user_plugin.py").write_text("NAME = 'mine'")
    (directory / "home").mkdir()
    return MonitoredProcess(
        [*wrapper, sys.executable, DRIVER, scenario],
        env={"HOME": str(directory / "home")},
        cwd=directory,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def test_local_services_are_private_silent_and_cleaned_up(tmp_path):
    with start_driver("run_until_input", tmp_path) as driver:
        status = json.loads(driver.process.stdout.readline())
        driver.sample_sockets()
        assert driver.list_leaked_files(), "no service directory was found, so the cleanup check would pass vacuously"
        remaining_output, _ = driver.process.communicate("\n", timeout=60)

        assert (status["redis"], status["home"], status["plugin"]) == (True, str(tmp_path / "home"), "mine")
        assert int(status["ray"].rpartition(":")[2]) in {port for _, port in driver.listeners}
        assert not driver.list_exposed_listeners()
        assert driver.peers and all(map(is_loopback, driver.peers))
        assert json.loads(remaining_output) == {"unchanged": True, "children": 0}
        assert not driver.list_leaked_processes(timeout=0)
        assert not driver.list_leaked_files()
        assert not list((tmp_path / "home").iterdir())


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda signal_number: signal_number.name
)
def test_no_process_outlives_signalled_driver(tmp_path, signal_number):
    with start_driver("run_until_input", tmp_path) as driver:
        driver.process.stdout.readline()
        assert {"raylet", "gcs_server", "sleep"} <= {process.name() for process in driver.list_live_processes()}
        os.killpg(driver.process.pid, signal_number)
        driver.process.wait(60)
        assert not driver.list_leaked_processes()
        assert not driver.list_leaked_files()
        if signal_number != signal.SIGKILL:
            assert json.loads(driver.process.stdout.read()) == {"unchanged": True, "children": 0}


def test_start_services_supports_threads_nesting_restart_and_existing_ray(tmp_path):
    with start_driver("restart_services", tmp_path) as driver:
        output, _ = driver.process.communicate(timeout=200)
        assert list(map(json.loads, output.splitlines())) == [
            {"reused": True, "answer": 1},
            {"connected": False, "children": 0},
            {"new_redis": True, "private": True},
            {"connected": True, "children": 1},
        ]


def build_trace_prefix(trace_file):
    """Returns a strace prefix that runs in a new network namespace, with a LAN address and a dead-end default route."""
    require_namespaces("strace")
    network_setup = (
        "ip link set lo up && ip link add name near type veth peer name far && ip addr add 10.9.0.2/24 dev near && "
        'ip link set near up && ip link set far up && ip route add default via 10.9.0.1 && exec "$@"'
    )
    return ["unshare", "--net", "sh", "-c", network_setup, "sh", *build_strace_prefix(trace_file)]


@pytest.mark.slow
def test_local_services_use_only_loopback_addresses(tmp_path):
    with start_driver("run_until_input", tmp_path, build_trace_prefix(tmp_path / "trace")) as driver:
        driver.process.communicate("\n", timeout=200)
        assert driver.process.returncode == 0
    addresses = read_traced_addresses(tmp_path / "trace")
    assert addresses and all(map(is_loopback, addresses)), addresses


@pytest.mark.slow
def test_metrics_are_served_on_loopback_and_require_token(tmp_path, monkeypatch):
    pytest.importorskip("opencensus", reason="needs the metrics extra")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a token of the test's")
    with start_driver("export_metrics", tmp_path, build_trace_prefix(tmp_path / "trace")) as driver:
        scrape_result = json.loads(driver.process.communicate(timeout=200)[0])
    values = {line.partition("{")[0]: float(line.rpartition(" ")[2]) for line in scrape_result["gauges"]}
    assert values == {"ray_latenthive_lmpo_step": 7, "ray_latenthive_reward": 0.25, "ray_latenthive_lag": 0}
    assert all('run="plugins"' in line for line in scrape_result["gauges"])
    assert scrape_result["unauthenticated_status"] in (401, 403)
    addresses = read_traced_addresses(tmp_path / "trace")
    assert addresses and all(map(is_loopback, addresses)), addresses


def test_local_ray_requires_token(ray_cluster):
    import ray

    program = "import sys, latenthive.cluster.services.ray_driver as d; d.connect_ray_cluster(sys.argv[1]).__enter__()"
    result = subprocess.run(
        [sys.executable, "-c", program, ray.get_runtime_context().gcs_address],
        env=os.environ | {"RAY_AUTH_TOKEN": "another token"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "Set RAY_AUTH_TOKEN" in result.stderr.splitlines()[-1]
    assert result.stdout == ""


@pytest.fixture
def closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def test_unreachable_ray_raises_service_error(closed_port):
    with pytest.raises(ServiceError, match="cannot be reached"), connect_ray_cluster(f"127.0.0.1:{closed_port}"):
        pass


def test_unreachable_redis_error_omits_password(closed_port):
    settings = ClusterSettings(redis_url=f"redis://:hunter2@127.0.0.1:{closed_port}")
    with pytest.raises(ServiceError, match="cannot be reached") as error_info, start_services(settings):
        pass
    assert "hunter2" not in str(error_info.value)


def test_configured_redis_is_used_and_left_running(ray_cluster, redis_server):
    with start_services(ClusterSettings(redis_url=redis_server.url)) as services:
        assert services.redis_url == redis_server.url
    assert redis_server.process.poll() is None


def test_second_ray_address_is_rejected(ray_cluster, closed_port):
    settings = ClusterSettings(ray_address=f"127.0.0.1:{closed_port}")
    with pytest.raises(InputError, match="already uses Ray"), start_services(settings):
        pass
