"""Finds a Redis server executable, or downloads conda-forge's build into the user's cache."""

import asyncio
import platform
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from ...protocols.errors import ServiceError

_CHANNEL = "conda-forge"
_PACKAGE_SPEC = "redis-server >=7"
_DOWNLOAD_TIMEOUT_SECONDS = 300


def find_server() -> str:
    """Returns the path of `redis-server` or `valkey-server` on PATH, or else of the cached download."""
    return shutil.which("redis-server") or shutil.which("valkey-server") or str(_get_cached_server())


def _get_cached_server() -> Path:
    # Machines of different architectures may share a home directory.
    prefix = user_cache_path("latenthive") / f"redis-{sys.platform}-{platform.machine()}"
    executable, completion_marker = prefix / "bin" / "redis-server", prefix / "installed"
    if completion_marker.exists() and executable.exists():
        return executable
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not (completion_marker.exists() and executable.exists()):
                print(f"No redis-server is on PATH. Downloading {_CHANNEL}'s, once, into {prefix}", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)  # An interrupted download may have left a partial prefix.
                # The calling thread may already run an event loop.
                with ThreadPoolExecutor(1) as executor:
                    executor.submit(asyncio.run, _install_server(prefix)).result()
                completion_marker.touch()
    except Exception as error:  # rattler's exceptions have no common base class.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ServiceError(
            f"No redis-server is on PATH, and downloading it into {prefix} failed: {cause}. "
            "Install one (`sudo apt install redis-server`, `brew install redis`, or "
            "`conda install -c conda-forge redis-server`), or set cluster.redis_url to a running server."
        ) from error
    return executable


async def _install_server(prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    with tempfile.TemporaryDirectory(dir=prefix.parent) as download_directory:
        async with asyncio.timeout(_DOWNLOAD_TIMEOUT_SECONDS):
            gateway = Gateway(cache_dir=Path(download_directory))
            records = await solve(
                [_CHANNEL], [_PACKAGE_SPEC], gateway=gateway, virtual_packages=VirtualPackage.detect()
            )
            await install(records, prefix, cache_dir=Path(download_directory), show_progress=False)
