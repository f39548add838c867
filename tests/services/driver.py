"""A user program for the startup tests. Each scenario prints only JSON lines."""

import asyncio
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import ray  # Deliberately imported before startup: Ray reads its environment on import.

from latenthive.actors.runtime.rpc import spawn_actor
from latenthive.cluster.services.ray_driver import connect_private_ray
from latenthive.cluster.services.ray_node import NodeSpec, launch_node
from latenthive.cluster.services.settings import ClusterSettings
from latenthive.cluster.services.start import start_services
from latenthive.cluster.storage.metrics_log import append_metrics
from latenthive.memory_hierarchy.cache.client import create_redis_client


class ProbeActor:
    async def probe_environment(self, url):
        import user_plugin

        print("worker output", flush=True)
        self.child = psutil.Popen(["sleep", "600"], start_new_session=True)
        async with create_redis_client(url) as redis:
            return {"redis": await redis.ping(), "home": os.environ["HOME"], "plugin": user_plugin.NAME}


def print_json(**fields):
    print(json.dumps(fields), flush=True)


def get_process_state():
    return dict(os.environ), signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)


def run_until_input():
    """Runs an actor, and waits for a line or a signal."""
    sys.path.append(os.path.abspath("plugins"))
    initial_state = get_process_state()
    try:
        with start_services() as services:
            actor = spawn_actor(ProbeActor, label="The probe actor")
            print_json(
                **asyncio.run(actor.probe_environment(services.redis_url)), ray=ray.get_runtime_context().gcs_address
            )
            sys.stdin.readline()
    finally:
        print_json(unchanged=get_process_state() == initial_state, children=len(psutil.Process().children()))


def restart_services():
    """Starts services from a short-lived thread, nests and stops them; then starts them with an existing Ray."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as executor:
            outer_services = executor.submit(stack.enter_context, start_services()).result()
        with start_services() as inner_services:
            is_reused = inner_services == outer_services
        # Ray prints a notice when a worker dies.
        with suppress(ray.exceptions.WorkerCrashedError):
            ray.get(ray.remote(max_retries=0)(lambda: os._exit(1)).remote(), timeout=60)
        print_json(reused=is_reused, answer=ray.get(ray.remote(lambda: 1).remote(), timeout=60))
    print_json(connected=ray.is_initialized(), children=len(psutil.Process().children()))
    with launch_node(NodeSpec()) as node, connect_private_ray(*node.wait_until_started()):
        with start_services() as new_services:
            print_json(new_redis=new_services != outer_services, private=new_services.redis_url.startswith("unix://"))
        print_json(connected=ray.is_initialized(), children=len(psutil.Process().children()))


def export_metrics():
    """Writes one step's metrics, and scrapes them as Prometheus would: with the token, and then without."""
    import requests

    url, auth_headers = "http://127.0.0.1:9109/metrics", {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    with start_services(ClusterSettings(metrics_port=9109)):
        append_metrics(Path("plugins/metrics.jsonl"), "lmpo", 7, mean_reward=0.25, lag=0)
        deadline, gauge_lines = time.monotonic() + 90, []
        while not gauge_lines and time.monotonic() < deadline:
            time.sleep(1)
            with suppress(requests.ConnectionError):
                lines = requests.get(url, headers=auth_headers, timeout=30).text.splitlines()
                gauge_lines = [line for line in lines if line.startswith("ray_latenthive_")]
        print_json(gauges=gauge_lines, unauthenticated_status=requests.get(url, timeout=30).status_code)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    {"run_until_input": run_until_input, "restart_services": restart_services, "export_metrics": export_metrics}[
        sys.argv[1]
    ]()
