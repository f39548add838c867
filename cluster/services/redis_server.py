"""The embedded Redis server, and the check of a configured one."""

import asyncio
import secrets
import socket
import subprocess
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from ...protocols.errors import InputError, ServiceError
from .redis_binary import find_server
from .settings import PASSWORD_VARIABLE, redact_password, resolve_password
from .supervisor import ProcessSupervisor, set_parent_death_signal, supervise_service

_START_TIMEOUT_SECONDS = 30
_CHECK_TIMEOUT_SECONDS = 5
# Redis is disposable: nothing is saved, and any key may be evicted.
_CONFIG = """
save ""
appendonly no
maxmemory 512mb
maxmemory-policy allkeys-lru
unixsocket redis.sock
unixsocketperm 700
"""


def launch_redis(host: str | None = None) -> ProcessSupervisor:
    """Starts a server on a private socket or, for other nodes to reach, on `host` with a random password."""
    return ProcessSupervisor("Redis", __name__, {"program": find_server(), "host": host}, {})


def check_redis(configured_url: str) -> str:
    """Connects to a configured Redis, and returns the URL for actors, with the password and any `+cluster` scheme."""
    # The caller's thread may already run an event loop.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, _probe_redis(resolve_password(configured_url))).result()


async def _probe_redis(url: str) -> str:
    # Imported here to reduce the memory use of the supervisor, which runs this module.
    from redis.exceptions import AuthenticationError, NoPermissionError

    from ...memory_hierarchy.cache.client import REDIS_ERRORS, create_redis_client, make_cluster_url

    try:
        async with create_redis_client(url.replace("+cluster://", "://", 1), _CHECK_TIMEOUT_SECONDS) as client:
            await client.ping()
            try:
                is_cluster = (await client.info("cluster")).get("cluster_enabled")
            except NoPermissionError:
                is_cluster = "+cluster://" in url
        if not is_cluster:
            return url.replace("+cluster://", "://", 1)
        async with create_redis_client(make_cluster_url(url), _CHECK_TIMEOUT_SECONDS):
            return make_cluster_url(url)
    except AuthenticationError:
        raise ServiceError(
            f"Redis at {redact_password(url)} refused the password. Set {PASSWORD_VARIABLE} to it."
        ) from None
    except REDIS_ERRORS as error:
        raise ServiceError(
            f"Redis at {redact_password(url)} cannot be reached: {str(error).rstrip('.')}. "
            "Start it, or unset cluster.redis_url to use an embedded server."
        ) from None
    except (TypeError, ValueError) as error:
        raise InputError(f"cluster.redis_url {redact_password(url)} has an invalid option: {error}") from None


def _run_redis_service(directory: Path, program: str, host: str | None) -> Generator[str]:
    if host is None:
        url, listen_config = f"unix://{quote(str(directory))}/redis.sock", "port 0"
    else:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family) as probe_socket:
            port = probe_socket.getsockname()[1]
        password = secrets.token_hex(32)
        url = f"redis://:{password}@{f'[{host}]' if ':' in host else host}:{port}"
        listen_config = f"bind {host}\nport {port}\nrequirepass {password}"
    (directory / "redis.conf").write_text(_CONFIG + listen_config)

    def start_server() -> subprocess.Popen[bytes]:
        return subprocess.Popen([program, "./redis.conf"], cwd=directory, preexec_fn=set_parent_death_signal)

    server, deadline = start_server(), time.monotonic() + _START_TIMEOUT_SECONDS
    while not (directory / "redis.sock").exists():
        if server.poll() is not None or time.monotonic() > deadline:
            last_log_line = (directory / "supervisor.log").read_text().strip().rpartition("\n")[2]
            raise ServiceError(f"{program} failed ({last_log_line}). Check that it is Redis 6.2 or later.")
        time.sleep(0.005)
    while True:
        yield url
        if server.poll() is not None:
            server = start_server()


if __name__ == "__main__":
    supervise_service(_run_redis_service)
