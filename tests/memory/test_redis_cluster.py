import asyncio
import contextlib
import signal
import socket
import subprocess

import pytest
from memory_harness import CRITIC, QUERY, SOLVER, MemoryHarness, get_answers, make_trajectory
from polling import async_wait_until

from latenthive.cluster.services.redis_binary import find_server
from latenthive.memory_hierarchy.cache.client import REDIS_ERRORS, create_redis_client
from latenthive.memory_hierarchy.cache.faults import roll_back_redis, save_redis
from latenthive.protocols.access import Principal
from latenthive.protocols.reads import Query


def find_free_port():
    """Returns a free port whose cluster bus port, port + 10,000, is also free."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 0)) as bus_socket:
            port = bus_socket.getsockname()[1] - 10_000
            with socket.create_server(("127.0.0.1", port)):
                return port


async def wait_for_redis_condition(condition):
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(*REDIS_ERRORS):
                if await condition():
                    return
            await asyncio.sleep(0.05)


@pytest.fixture
async def cluster(tmp_path):
    """The URL of three nodes on loopback, and their processes."""
    ports, nodes = [], []
    async with contextlib.AsyncExitStack() as stack:
        clients = []
        for index in range(3):
            ports.append(find_free_port())
            options = f"--bind 127.0.0.1 --port {ports[-1]} --cluster-enabled yes --cluster-config-file {index}.conf"
            nodes.append(subprocess.Popen([find_server(), *options.split()], cwd=tmp_path, stdout=subprocess.DEVNULL))
            stack.callback(nodes[-1].wait)
            stack.callback(nodes[-1].kill)
            clients.append(client := create_redis_client(f"redis://127.0.0.1:{ports[-1]}"))
            stack.push_async_callback(client.aclose)
            await wait_for_redis_condition(client.ping)
            await client.execute_command("CLUSTER ADDSLOTS", *range(5462 * index, min(16384, 5462 * (index + 1))))
            for port in ports[:-1]:
                await client.execute_command("CLUSTER MEET", "127.0.0.1", port)

        async def is_cluster_ready():
            return all(
                [
                    (await node_client.execute_command("CLUSTER INFO"))["cluster_state"] == "ok"
                    for node_client in clients
                ]
            )

        await wait_for_redis_condition(is_cluster_ready)
        yield f"redis+cluster://127.0.0.1:{ports[0]}", nodes


async def test_cache_works_on_redis_cluster_and_survives_node_failure(cluster, tmp_path):
    url, nodes = cluster
    async with MemoryHarness(tmp_path, url) as harness:
        writer_memory, reader_memory = harness.create_memory(), harness.create_memory(converge_seconds=600)
        writer, reader = writer_memory.session(Principal("{a}")), reader_memory.session(Principal("{b}"))
        queries = [QUERY, *(Query(f"{{capital}} {index}") for index in range(20))]
        await writer.remember([make_trajectory("A")])
        await reader_memory.wait_until_ready()
        await asyncio.gather(*(writer.recall(query, SOLVER) for query in queries))
        recalls = await asyncio.gather(*(reader.recall(query, SOLVER, "eventual") for query in queries))
        assert {(recall.retrieval.tier, recall.tier) for recall in recalls} == {("redis", "redis")}
        await writer.publish("{name}", recalls[0])
        assert (await reader.reuse("{name}")).latents == recalls[0].latents

        redis_snapshot, deliveries = await save_redis(url), []
        reader_memory.faults.deliver_invalidation = lambda callback: deliveries.append(callback())
        [id] = await writer.remember([make_trajectory("B")])
        await async_wait_until(lambda: deliveries)
        await roll_back_redis(url, redis_snapshot)
        assert get_answers(await reader.recall(QUERY, SOLVER, "eventual")) == ["B"]
        await writer.forget(id)
        assert writer_memory.get_stats().redis_failures == reader_memory.get_stats().redis_failures == 0

        nodes[2].send_signal(signal.SIGSTOP)
        await asyncio.gather(*(reader.recall(query, CRITIC) for query in queries))
        await asyncio.sleep(0.4)
        assert not reader_memory.redis.is_available
        nodes[2].send_signal(signal.SIGCONT)
        await async_wait_until(lambda: reader_memory.redis.is_available)

        nodes[1].kill()
        await writer.remember([make_trajectory("C")])
        for query in queries:
            assert get_answers(await reader.recall(query, SOLVER)) == ["C"]
        assert reader_memory.get_stats().redis_failures and not harness.find_anomalies()
