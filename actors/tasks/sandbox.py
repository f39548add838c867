"""Runs a Python program under bubblewrap, with no network, none of the user's files, and limits."""

import contextlib
import os
import selectors
import shutil
import site
import subprocess
import sys
import sysconfig
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from ...protocols.errors import ServiceError
from .settings import SandboxSettings

DEFAULT_TIMEOUT_SECONDS = 10.0
_NOBODY_ID = "65534"
_POLL_INTERVAL_SECONDS = 0.1
_START_TIMEOUT_SECONDS = 30
_READY = b"ready\n"
# Not all of /usr or of Python's prefix: user projects may be in /usr/src or inside virtual environments.
_SYSTEM_PATHS = (
    *("/bin", "/sbin", "/lib", "/lib64", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/local/lib"),
    *("/usr/share/zoneinfo", "/usr/share/fonts", "/etc/ld.so.cache", "/etc/alternatives"),
)
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin:/usr/sbin:/sbin:/run/bin",
    "HOME": "/tmp",
    "USER": "nobody",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "MPLBACKEND": "Agg",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# The process limit is set inside the sandbox, where the kernel counts only the sandbox's processes against it.
_PRELUDE = """\
import os, resource, site, sys
for name, value in {limits!r}.items():
    kind = getattr(resource, name)
    ceiling = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (value if ceiling == resource.RLIM_INFINITY else min(value, ceiling),) * 2)
for path, text in ("/proc/self/oom_score_adj", "1000"), ("/tmp/.hosts", "127.0.0.1 localhost"):
    with open(path, "w") as file:
        print(text, file=file)
sys.path += {libraries!r}
site.setquit()
os.write(1, {ready!r})
"""


@dataclass(frozen=True, slots=True)
class SandboxResult:
    stdout: bytes
    stderr: bytes
    stop_reason: str
    """The limit that terminated the program, or empty if it exited by itself."""


def run_in_sandbox(
    program: str, stdin: bytes, limits: SandboxSettings, cancel_event: threading.Event | None = None
) -> SandboxResult:
    """Blocks until the program and its children exit. Raises ServiceError if the sandbox is unavailable."""
    pipe = subprocess.PIPE
    try:
        # bubblewrap's own environment can be read from inside, so it too gets none of the user's.
        process = subprocess.Popen(
            _build_command(program, limits), stdin=pipe, stdout=pipe, stderr=pipe, env=_ENVIRONMENT, cwd="/", bufsize=0
        )
    except OSError as error:
        raise _make_unavailable_error(str(error)) from None
    with process:
        try:
            result = _monitor_process(process, stdin, limits, cancel_event or threading.Event())
        finally:
            _kill_sandbox(process)
    if not result.stdout.startswith(_READY):
        raise _make_unavailable_error(result.stderr.decode(errors="replace").strip()[-300:] or "it did not start")
    if not result.stop_reason and process.returncode < 0:
        raise ServiceError(f"The sandbox was killed externally, by signal {-process.returncode}. Try again.")
    return SandboxResult(result.stdout.removeprefix(_READY), result.stderr, result.stop_reason)


def _kill_sandbox(process: subprocess.Popen[bytes]) -> None:
    """Kills the sandbox's init first, which terminates every process in its namespace and leaves no zombie."""
    if process.poll() is None:
        with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
            for init in psutil.Process(process.pid).children():
                init.kill()
                process.wait(_START_TIMEOUT_SECONDS)
        process.kill()


def _make_unavailable_error(cause: str) -> ServiceError:
    return ServiceError(
        f"Cannot run code tasks, because the sandbox is unavailable: {cause}. It needs Linux with "
        "user namespaces allowed, and bubblewrap 0.8 or later (apt install bubblewrap)."
    )


def _find_executable(name: str) -> str:
    if path := shutil.which(name):
        return os.path.realpath(path)
    raise _make_unavailable_error(f"{name} is not on PATH")


def _build_command(program: str, limits: SandboxSettings) -> list[str]:
    bwrap, python = _find_executable("bwrap"), os.path.realpath(sys.executable)
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    libraries = [os.path.realpath(path) for path in (*user_site, *site.getsitepackages())]
    python_paths = map(os.path.realpath, (python, f"{sys.base_prefix}/lib", sysconfig.get_path("stdlib")))
    visible_paths = [
        path for path in dict.fromkeys((*_SYSTEM_PATHS, *python_paths, *libraries)) if os.path.exists(path)
    ]
    disk_bytes = limits.disk_mb << 20
    rlimits = {
        "RLIMIT_DATA": limits.memory_mb << 20,
        "RLIMIT_NPROC": limits.processes + 1,  # One is bubblewrap's init.
        "RLIMIT_FSIZE": disk_bytes,
        "RLIMIT_NOFILE": 256,
        "RLIMIT_CORE": 0,
    }
    return [
        *(_build_drop_root_command(bwrap, visible_paths) if os.getuid() == 0 else ()),
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--new-session"),
        *("--hostname", "localhost", "--proc", "/proc", "--dev", "/dev", "--symlink", "/tmp/.hosts", "/etc/hosts"),
        *("--size", str(disk_bytes), "--tmpfs", "/tmp", "--size", str(16 << 20), "--tmpfs", "/dev/shm"),
        *_build_read_only_binds(visible_paths),
        *("--symlink", python, "/run/bin/python"),  # Published tests call it by this name.
        *("--dir", "/tmp/work", "--chdir", "/tmp/work", "--remount-ro", "/dev", "--remount-ro", "/"),
        *(python, "-S", "-B", "-c", _PRELUDE.format(limits=rlimits, libraries=libraries, ready=_READY) + program),
    ]


def _build_read_only_binds(paths: list[str]) -> list[str]:
    return [argument for path in paths for argument in ("--ro-bind", path, path)]


def _build_drop_root_command(bwrap: str, visible_paths: list[str]) -> list[str]:
    """The kernel exempts root from the process limit, even in a user namespace, so the sandbox starts as nobody."""
    setpriv = _find_executable("setpriv")
    setpriv_command = [setpriv, "--reuid", _NOBODY_ID, "--regid", _NOBODY_ID, "--clear-groups", "--inh-caps=-all"]
    blocking_directories = {
        path: str(private_parents[-1])
        for path in (*visible_paths, bwrap)
        if (private_parents := [directory for directory in Path(path).parents if not directory.stat().st_mode & 0o001])
    }
    if not blocking_directories:
        return setpriv_command
    # Python is under a directory such as /root. A private mount namespace exposes only the required paths in it.
    return [
        # bubblewrap's parent-death signal cannot kill another user's process, but the exit of a PID namespace does.
        *(setpriv, "--pdeathsig", "KILL", _find_executable("unshare"), "--pid", "--kill-child", "--mount-proc"),
        *(bwrap, "--dev-bind", "/", "/"),
        *(argument for directory in sorted(set(blocking_directories.values())) for argument in ("--tmpfs", directory)),
        *(argument for path in blocking_directories for argument in ("--dir", os.path.dirname(path))),
        *_build_read_only_binds(list(blocking_directories)),
        *setpriv_command,
    ]


def _monitor_process(
    process: subprocess.Popen[bytes], stdin: bytes, limits: SandboxSettings, cancel_event: threading.Event
) -> SandboxResult:
    assert process.stdin and process.stdout and process.stderr
    stdout, stderr, pending_input = bytearray(), bytearray(), memoryview(stdin)
    os.set_blocking(process.stdin.fileno(), False)
    stop_reason, has_started, timeout = "", False, limits.seconds or DEFAULT_TIMEOUT_SECONDS
    deadline, next_poll = time.monotonic() + _START_TIMEOUT_SECONDS, time.monotonic() + _POLL_INTERVAL_SECONDS
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdin, selectors.EVENT_WRITE)
        selector.register(process.stdout, selectors.EVENT_READ, stdout)
        selector.register(process.stderr, selectors.EVENT_READ, stderr)
        # bubblewrap holds the pipes open, so they close only when it has ended.
        while selector.get_map() and not stop_reason:
            for key, _ in selector.select(_POLL_INTERVAL_SECONDS):
                if key.data is None:
                    try:
                        pending_input = pending_input[os.write(key.fd, pending_input) :]
                    except BrokenPipeError:
                        pending_input = pending_input[:0]
                    if not pending_input:
                        selector.unregister(process.stdin)
                        process.stdin.close()
                elif chunk := os.read(key.fd, 1 << 16):
                    key.data.extend(chunk)
                else:
                    selector.unregister(key.fileobj)
            now = time.monotonic()
            if not has_started and stdout.startswith(_READY):
                has_started, deadline = True, now + timeout
            if len(stdout) + len(stderr) > limits.output_kb << 10:
                stop_reason = f"it printed more than {limits.output_kb} KB"
            elif now > deadline:
                stop_reason = f"it ran for more than {timeout:.3g} s"
            elif has_started and cancel_event.is_set():
                stop_reason = "it was cancelled"
            elif now > next_poll:
                next_poll = now + _POLL_INTERVAL_SECONDS
                if _exceeds_memory(process.pid, limits.memory_mb << 20):
                    stop_reason = f"it used more than {limits.memory_mb} MB of memory"
    if not stop_reason:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_START_TIMEOUT_SECONDS)
    return SandboxResult(bytes(stdout), bytes(stderr), stop_reason)


def _exceeds_memory(pid: int, limit_bytes: int) -> bool:
    """Checks the total memory of all descendants; RLIMIT_DATA applies only per process."""
    sizes: dict[psutil.Process, int] = {}
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                sizes[child] = child.memory_info().rss
    if sum(sizes.values()) > limit_bytes:
        # RSS counts pages shared by forked processes repeatedly. PSS is slow, so read it only if RSS exceeds the limit.
        for child in sizes:
            with contextlib.suppress(psutil.Error):
                sizes[child] = getattr(child.memory_full_info(), "pss", sizes[child])
    return sum(sizes.values()) > limit_bytes
