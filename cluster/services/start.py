"""The entry point for Ray and Redis: starts private instances, or connects to those in the config."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from ...protocols.errors import InputError
from .ray_node import NodeSpec, launch_node
from .redis_server import check_redis, launch_redis
from .settings import ClusterSettings


@dataclass(frozen=True)
class Services:
    redis_url: str = field(repr=False)
    """For `cache.client.connect`, in any actor. It may hold a password: never save or print it."""


class _SharedServices:
    """The services that this process started or joined. Reference-counted: the last block to exit stops them."""

    def __init__(self) -> None:
        self.reference_count = 0
        self.stack = ExitStack()
        self.ray_address: str | None = None
        self.embedded_url: str | None = None

    def ensure_services(self, settings: ClusterSettings) -> Services:
        configured_url = settings.redis_url and check_redis(settings.redis_url)
        self._ensure_ray(settings)
        return Services(configured_url or self._ensure_redis(settings))

    def _ensure_ray(self, settings: ClusterSettings) -> None:
        import ray

        from .ray_driver import connect_private_ray, connect_ray_cluster

        if ray.is_initialized():
            current_address = self.ray_address or ray.get_runtime_context().gcs_address
            if settings.ray_address not in (None, current_address):
                raise InputError(
                    f"cluster.ray_address is {settings.ray_address}, but this process already uses Ray at "
                    f"{current_address}. Unset it to use that one."
                )
        elif settings.ray_address:
            self.stack.enter_context(connect_ray_cluster(settings.ray_address))
            self.ray_address = settings.ray_address
        else:
            with ExitStack() as startup_stack:
                node = startup_stack.enter_context(launch_node(NodeSpec(metrics_port=settings.metrics_port)))
                startup_stack.enter_context(connect_private_ray(*node.wait_until_started()))
                self.stack.push(startup_stack.pop_all())

    def _ensure_redis(self, settings: ClusterSettings) -> str:
        import ray

        if self.embedded_url is None:
            is_multi_node = settings.ray_address or self.ray_address or len(ray.nodes()) > 1
            server = self.stack.enter_context(launch_redis(ray.util.get_node_ip_address() if is_multi_node else None))
            self.embedded_url, _ = server.wait_until_started()
        return self.embedded_url

    def stop(self) -> None:
        self.ray_address = self.embedded_url = None
        self.stack.close()


_lock = threading.Lock()
_shared_services = _SharedServices()


@contextmanager
def start_services(settings: ClusterSettings | None = None) -> Iterator[Services]:
    """Inside the block, Ray is connected and Redis is reachable. Only services started here are stopped on exit.

    An existing Ray connection is reused. Any thread may call this, and calls may nest.
    """
    with exit_on_sigterm(), ExitStack() as stack:
        with _lock:
            _shared_services.reference_count += 1
            stack.callback(_release_services)
            services = _shared_services.ensure_services(settings or ClusterSettings())
        yield services


def _release_services() -> None:
    with _lock:
        _shared_services.reference_count -= 1
        if not _shared_services.reference_count:
            _shared_services.stop()


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM raise SystemExit, which unwinds the stack, unless the program has its own handler."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _raise_system_exit)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _raise_system_exit(signal_number: int, _: object) -> None:
    raise SystemExit(128 + signal_number)
