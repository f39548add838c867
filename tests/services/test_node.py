import signal
import socket
import subprocess
import sys

import pytest
from processes import MonitoredProcess
from testbed import NODE_COMMAND

from latenthive.cluster.commands.node import start_node
from latenthive.protocols.errors import InputError, ServiceError


@pytest.fixture
def bound_port(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the token")
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def test_node_startup_errors_name_the_cause(bound_port, monkeypatch, tmp_path):
    with pytest.raises(InputError, match="an IP address of this machine"):
        start_node("my-machine")
    with pytest.raises(InputError, match="a free --port"):
        start_node("127.0.0.1", port=bound_port)
    with pytest.raises(InputError, match="host:port"):
        start_node("127.0.0.1", join="head")
    with pytest.raises(ServiceError, match="cannot be reached"):
        start_node("127.0.0.1", join=f"127.0.0.1:{bound_port}")
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "absent"))
    with pytest.raises(InputError, match="needs a secret token"):
        start_node("127.0.0.1", join=f"127.0.0.1:{bound_port}")


def test_head_outlives_drivers_and_stops_on_sigterm():
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    token_environment = {"RAY_AUTH_TOKEN": "0123abcd"}
    program = f"""
from latenthive.cluster.services.start import ClusterSettings, start_services
with start_services(ClusterSettings(ray_address="127.0.0.1:{port}")):
    import ray
    print(ray.cluster_resources()["CPU"])
"""
    with MonitoredProcess(
        [*NODE_COMMAND, "127.0.0.1", f"--port={port}", "--cpus=7"], token_environment, stderr=subprocess.PIPE
    ) as head:
        assert f"127.0.0.1:{port}" in head.process.stderr.readline()
        with MonitoredProcess([sys.executable, "-c", program], token_environment, stdout=subprocess.PIPE) as driver:
            assert driver.process.communicate(timeout=120)[0] == "7.0\n"
            assert not driver.list_leaked_processes()
        assert "raylet" in {process.name() for process in head.list_live_processes()}
        head.process.send_signal(signal.SIGTERM)
        assert not head.list_leaked_processes()
        assert not head.list_leaked_files()
