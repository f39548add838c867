import os
import subprocess
import sys

import pytest

from latenthive.cluster.services import redis_binary
from latenthive.protocols.errors import ServiceError

PRINT_SERVER = "from latenthive.cluster.services.redis_binary import find_server; print(find_server())"


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="downloads from conda-forge")
def test_concurrent_first_runs_download_once_and_later_runs_need_no_channel(empty_cache, monkeypatch):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-P", "-c", PRINT_SERVER], **pipes) for _ in range(2)]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0, 0], errors
    assert "".join(errors).count("Downloading") == 1
    monkeypatch.setattr(redis_binary, "_CHANNEL", (empty_cache / "absent").as_uri())
    executable = redis_binary.find_server()
    assert outputs == (f"{executable}\n",) * 2
    assert executable.startswith(str(empty_cache))
    assert "Redis server" in subprocess.check_output([executable, "--version"], text=True)


def test_failed_download_gives_the_install_command(empty_cache, monkeypatch):
    monkeypatch.setattr(redis_binary, "_CHANNEL", (empty_cache / "absent").as_uri())
    with pytest.raises(ServiceError, match="apt install redis-server"):
        redis_binary.find_server()
    assert not list(empty_cache.rglob("installed"))
