"""Shared fixtures. Each imports its dependencies lazily, so that a test run loads only what it uses."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# Parallel workers share the cores, and an OpenMP thread that spins then delays the thread that it waits for.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# Without a GPU, the CUDA kernels run in Triton's interpreter. Triton reads this when it is imported.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


class RedisServer:
    """A per-test server. It restarts empty after `stop`, or with a snapshot's contents after `restore_snapshot`."""

    def __init__(self, directory):
        self.directory = directory
        self.url = f"unix://{directory}/redis.sock"
        self.process = None

    def start(self, *options):
        from latenthive.cluster.services.redis_binary import find_server

        if self.process is not None:
            return
        arguments = ["--port", "0", "--unixsocket", "redis.sock", "--save", "", *options]
        self.process = subprocess.Popen([find_server(), *arguments], cwd=self.directory, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while not self._is_responding():
            assert self.process.poll() is None and time.monotonic() < deadline, "Redis did not start"
            time.sleep(0.005)

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None

    def save_snapshot(self):
        """Returns the server's current contents, for `restore_snapshot`."""
        assert self._send_command(b"SAVE") == b"+OK\r\n"
        dump = (self.directory / "dump.rdb").read_bytes()
        (self.directory / "dump.rdb").unlink()
        return dump

    def restore_snapshot(self, dump):
        """Restarts the server with older contents, as a failover to a lagging replica does."""
        self.stop()
        (self.directory / "dump.rdb").write_bytes(dump)
        self.start()
        (self.directory / "dump.rdb").unlink()

    def _is_responding(self):
        try:
            return self._send_command(b"PING").startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False

    def _send_command(self, command):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(30)
            connection.connect(str(self.directory / "redis.sock"))
            connection.sendall(command + b"\r\n")
            return connection.recv(256)


@pytest.fixture(scope="session", autouse=True)
def redis_on_path():
    """Subprocesses with another HOME, or with no network, use the same Redis as this process."""
    from latenthive.cluster.services.redis_binary import find_server

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{os.path.dirname(find_server())}")
        yield


@pytest.fixture
def redis_server():
    # pytest's temporary directories are too long for a Unix socket path.
    server = RedisServer(Path(tempfile.mkdtemp(prefix="redis-", dir="/tmp")))
    try:
        server.start()
        yield server
    finally:
        server.stop()
        shutil.rmtree(server.directory)


@pytest.fixture(scope="session")
def ray_cluster():
    """A local Ray and an embedded Redis (`.redis_url`). `start_services` reuses them; stop the actors you spawn."""
    from latenthive.cluster.services.start import start_services

    with start_services() as services:
        yield services


@pytest.fixture(scope="session")
def data():
    directory = os.environ.get("LATENTHIVE_DATA")
    if not directory:
        pytest.skip("LATENTHIVE_DATA is not set to the directory of data sets")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny_models

    directory = tmp_path_factory.mktemp("model")
    tiny_models.save_tiny_model(directory, "llama")
    return directory


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    import tiny_models

    directory = tmp_path_factory.mktemp("embedder")
    tiny_models.save_tiny_embedder(directory)
    return directory
