"""Three machines in network namespaces with no external route, each with a Ray node and a Redis Cluster node.

with start_testbed() as cluster:
    cluster.run_command(0, [sys.executable, "job.py", cluster.ray_address, cluster.redis_url])
    cluster.kill_machine(2); cluster.restart_machine(2); cluster.partition_machine(1); cluster.heal_partition(1)

Machine 0 is Ray's head. Commands get the secrets in their environment. Each machine has its own processes, and its own
disk at `cluster.data_directory` (from outside: `cluster.get_disk_path(n)`). The rest of the file system is shared.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

MACHINES = range(3)
NODE_COMMAND = [
    sys.executable,
    "-c",
    "import typer; from latenthive.cluster.commands.node import start_node; typer.run(start_node)",
]
_REDIS_CONFIG = """
port 0
tls-port 7000
bind {ip}
tls-cert-file {root}/tls.crt
tls-key-file {root}/tls.key
tls-ca-cert-file {root}/tls.crt
tls-auth-clients no
tls-cluster yes
cluster-enabled yes
cluster-node-timeout 3000
cluster-require-full-coverage no
requirepass "{password}"
dir {data}/redis
save ""
"""
# A machine's init process. When its stdin closes, also if the tests are killed, all of the machine's processes exit.
_INIT_SCRIPT = 'mount --bind "$1" "$2" && mount --bind "$3" /var/tmp && echo up && read -r'


def require_namespaces(*programs):
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("network namespaces need root on Linux")
    for program in ("ip", "unshare", *programs):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    if subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("this container is not permitted to create namespaces")


@contextmanager
def start_testbed(node_prefix=lambda machine: ()):
    """`node_prefix(machine)` is put before the command of that machine's Ray node."""
    require_namespaces("nsenter", "openssl", "redis-server", "redis-cli")
    with ExitStack() as stack:
        cluster = Testbed(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bed-", dir="/tmp"))), node_prefix
        )
        cluster.build_cluster(stack)
        yield cluster


start_testbed.__test__ = False


class Testbed:
    __test__ = False

    def __init__(self, root, node_prefix):
        self.root = root
        self.data_directory = root / "data"
        self.ray_address = f"{self.get_ip(0)}:6380"
        self.redis_url = f"rediss://{self.get_ip(0)}:7000?ssl_ca_certs={root}/tls.crt"
        self.redis_password = f"p@ss/{secrets.token_hex(8)}"
        self.environment = os.environ | {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "LATENTHIVE_REDIS_PASSWORD": self.redis_password,
            "REDISCLI_AUTH": self.redis_password,
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": "/var/tmp",
        }
        self._node_prefix = node_prefix
        self._switch_namespace = f"{root.name}-switch"
        self._init_processes = {}
        self._processes = {machine: [] for machine in MACHINES}

    def get_ip(self, machine):
        return f"10.77.0.{machine + 1}"

    def get_disk_path(self, machine):
        return self.root / f"disk{machine}"

    def read_log(self, machine):
        return (self.root / f"node{machine}.log").read_text()

    def start_command(self, machine, command, env=None, **popen_options):
        """Starts a command on a machine; it is killed with the machine. Returns the `nsenter` wrapper process."""
        nsenter_command = [
            "nsenter",
            f"--target={self._init_processes[machine].pid}",
            "--net",
            "--mount",
            "--pid",
            f"--wd={self.root}",
        ]
        environment = self.environment | (env or {})
        process = subprocess.Popen([*nsenter_command, *map(str, command)], env=environment, text=True, **popen_options)
        self._processes[machine].append(process)
        return process

    def run_command(self, machine, command, timeout=240, env=None):
        """Runs a command on a machine, and returns its standard output."""
        process = self.start_command(machine, command, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=timeout)
        assert process.returncode == 0, f"{command} ended with {process.returncode}:\n{output}\n{errors}"
        return output

    def kill_machine(self, machine):
        """Simulates a power failure: kills all of the machine's processes and keeps its disk."""
        if init_process := self._init_processes.pop(machine, None):
            init_process.kill()
        while self._processes[machine]:
            with self._processes[machine].pop() as process:
                process.wait(60)

    def restart_machine(self, machine):
        self.kill_machine(machine)
        self._boot_machine(machine)
        self._wait_for_node(machine)
        self.wait_for_redis()

    def partition_machine(self, machine):
        """Drops every packet between a machine and the others."""
        _run_ip("-n", self._switch_namespace, "link", "set", f"port{machine}", "nomaster")

    def heal_partition(self, machine):
        _run_ip("-n", self._switch_namespace, "link", "set", f"port{machine}", "master", "hub")

    def wait_for_redis(self):
        for machine in self._init_processes:
            self._wait_until(lambda m=machine: "cluster_state:ok" in self._run_redis_cli(m, "cluster", "info"), machine)

    def build_cluster(self, stack):
        self.data_directory.mkdir()
        subject_alt_names = ",".join(f"IP:{self.get_ip(machine)}" for machine in MACHINES)
        openssl_command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=testbed"
        )
        openssl_command += f" -keyout tls.key -out tls.crt -addext subjectAltName={subject_alt_names}"
        subprocess.run(openssl_command.split(), cwd=self.root, check=True, capture_output=True)
        self._create_network(stack)
        for machine in MACHINES:
            stack.callback(self.kill_machine, machine)
            self._boot_machine(machine)
            if machine == 0:
                self._wait_for_node(0)
        for machine in MACHINES:
            self._wait_for_node(machine)
            self._wait_until(lambda m=machine: "PONG" in self._run_redis_cli(m, "ping"), machine)
        self._run_redis_cli(0, "--cluster", "create", *(f"{self.get_ip(m)}:7000" for m in MACHINES), "--cluster-yes")
        self.wait_for_redis()

    def wait_for_node_removal(self, machine):
        self._wait_until(lambda: "lost the cluster" in self.read_log(machine), machine, timeout=600)

    def _create_network(self, stack):
        # The bridge has its own namespace, so the host's network is not modified.
        for namespace in (self._switch_namespace, *map(self._get_namespace, MACHINES)):
            _run_ip("netns", "add", namespace)
            stack.callback(_run_ip, "netns", "delete", namespace)
        _run_ip("-n", self._switch_namespace, "link", "add", "name", "hub", "up", "type", "bridge")
        for machine in MACHINES:
            namespace, port = self._get_namespace(machine), f"port{machine}"
            _run_ip(
                "-n",
                self._switch_namespace,
                "link",
                "add",
                port,
                "up",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                namespace,
            )
            _run_ip("-n", namespace, "addr", "add", f"{self.get_ip(machine)}/24", "dev", "eth0")
            _run_ip("-n", namespace, "link", "set", "eth0", "up")
            _run_ip("-n", namespace, "link", "set", "lo", "up")
            self.heal_partition(machine)

    def _get_namespace(self, machine):
        return f"{self.root.name}-{machine}"

    def _boot_machine(self, machine):
        temp_directory = self.root / f"temp{machine}"
        temp_directory.mkdir(exist_ok=True)
        (self.get_disk_path(machine) / "redis").mkdir(parents=True, exist_ok=True)
        unshare_command = [
            "ip",
            "netns",
            "exec",
            self._get_namespace(machine),
            "unshare",
            "--pid",
            "--fork",
            "--mount-proc",
        ]
        init_command = [
            "bash",
            "-c",
            _INIT_SCRIPT,
            "boot",
            self.get_disk_path(machine),
            self.data_directory,
            temp_directory,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        unshare_process = subprocess.Popen([*unshare_command, *init_command], text=True, **pipes)
        self._processes[machine].append(unshare_process)
        assert (first_line := unshare_process.stdout.readline()) == "up\n", first_line
        (self._init_processes[machine],) = psutil.Process(unshare_process.pid).children()

        config = self.root / f"redis{machine}.conf"
        values = {
            "ip": self.get_ip(machine),
            "root": self.root,
            "data": self.data_directory,
            "password": self.redis_password,
        }
        config.write_text(_REDIS_CONFIG.format(**values))
        node_command = [*NODE_COMMAND, self.get_ip(machine), *(["--join", self.ray_address] if machine else [])]
        with open(self.root / f"node{machine}.log", "w") as log:
            self.start_command(machine, ["redis-server", config], stdout=log, stderr=log)
            self.start_command(machine, [*self._node_prefix(machine), *node_command], stdout=log, stderr=log)

    def _run_redis_cli(self, machine, *arguments):
        connection_options = ["--tls", "--cacert", self.root / "tls.crt", "-h", self.get_ip(machine), "-p", 7000]
        process = self.start_command(
            machine, ["redis-cli", *connection_options, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        return process.communicate(timeout=60)[0]

    def _wait_for_node(self, machine):
        self._wait_until(lambda: "is up" in self.read_log(machine), machine)

    def _wait_until(self, condition, machine, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out on machine {machine}:\n{self.read_log(machine)}"
            time.sleep(0.2)


def _run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)
