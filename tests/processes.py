"""Runs a command and monitors all of its descendant processes, including detached ones.

with MonitoredProcess([sys.executable, "-m", ...]) as run:
    run.monitor_until_exit()          # or wait for a line of run.process.stdout, then run.sample_sockets()
    assert run.listeners and not run.list_exposed_listeners()
    assert not run.list_leaked_processes() and not run.list_leaked_files()
"""

import ipaddress
import os
import re
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

_MARKER_VARIABLE = "LATENTHIVE_TEST_MARK"


class MonitoredProcess:
    def __init__(self, command, env=None, **popen_options):
        self._marker = uuid.uuid4().hex
        # Short enough for Unix socket paths.
        self.temp_directory = Path(tempfile.mkdtemp(prefix="w", dir="/tmp"))
        environment = os.environ | (env or {}) | {_MARKER_VARIABLE: self._marker, "TMPDIR": str(self.temp_directory)}
        self.process = psutil.Popen(command, env=environment, start_new_session=True, text=True, **popen_options)
        self.known_processes = {self.process}
        self.listeners = set()
        """(ip, port) of each TCP listener or bound UDP socket seen so far."""
        self.peers = set()
        """The remote address of each connection seen so far."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.list_live_processes():
            with suppress(psutil.Error):
                process.kill()
        with self.process:
            shutil.rmtree(self.temp_directory, ignore_errors=True)

    def list_live_processes(self):
        # Match by marker and by ancestry: a process may overwrite its environment, and an orphan is reparented.
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARKER_VARIABLE) == self._marker:
                    self.known_processes.add(process)
        with suppress(psutil.Error):
            self.known_processes.update(self.process.children(recursive=True))
        return [process for process in self.known_processes if _is_running(process)]

    def sample_sockets(self):
        """Records the current processes and sockets."""
        for process in self.list_live_processes():
            with suppress(psutil.Error):
                for connection in process.net_connections("inet"):
                    if connection.raddr:
                        self.peers.add(connection.raddr.ip)
                    elif connection.status in (psutil.CONN_LISTEN, psutil.CONN_NONE):
                        self.listeners.add(tuple(connection.laddr))

    def monitor_until_exit(self, timeout=280, until=lambda: False):
        """Samples until the command exits or `until()` is true. Redirect long output to a file, not a pipe."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and not until():
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.process.args, timeout)
            self.sample_sockets()
            time.sleep(0.5)

    def list_exposed_listeners(self):
        """The listeners that another machine could reach."""
        return {(ip, port) for ip, port in self.listeners if not is_loopback(ip)}

    def list_leaked_processes(self, timeout=30):
        deadline = time.monotonic() + timeout
        while (live_processes := self.list_live_processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return live_processes

    def list_leaked_files(self):
        """The services' temporary directories that still exist."""
        return [*self.temp_directory.glob("latenthive-*"), *self.temp_directory.glob("ray")]


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def build_strace_prefix(file):
    """A command prefix that records every address that is bound, connected to or sent to."""
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-e", "signal=none", "-o", str(file)]


def read_traced_addresses(file):
    return set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', file.read_text()))


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
