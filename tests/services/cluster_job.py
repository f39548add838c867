"""A driver for the testbed. It runs an actor on every machine, and prints their status for each line on stdin."""

import asyncio
import json
import sys
from pathlib import Path

import ray

from latenthive.actors.runtime.rpc import spawn_actor
from latenthive.cluster.services.placement import get_live_nodes, pin_to_node, place_shards
from latenthive.cluster.services.settings import ClusterSettings
from latenthive.cluster.services.start import start_services
from latenthive.memory_hierarchy.cache.client import REDIS_ERRORS, create_redis_client, subscribe_to_channels


class ProbeActor:
    def __init__(self, directory, url):
        self.directory, self.redis = directory, create_redis_client(url)

    async def get_status(self):
        self.directory.mkdir(exist_ok=True)
        (self.directory / "log").touch()
        keys = [f"{self.directory.name}-{number}" for number in range(20)]
        while True:
            try:
                await asyncio.gather(*(self.redis.set(key, key) for key in keys))
                values = await asyncio.gather(*map(self.redis.get, keys))
                await self.redis.publish("news", self.directory.name)
                break
            except REDIS_ERRORS:
                await asyncio.sleep(0.2)
        assert values == [key.encode() for key in keys]
        return [ray.util.get_node_ip_address(), [directory.name for directory in self.directory.parent.glob("shard*")]]


async def main(url, data_directory):
    directories = [data_directory / f"shard{index}" for index in range(3)]
    shard_nodes = place_shards(get_live_nodes(), directories, new=True)
    actors = [
        spawn_actor(ProbeActor, directory, url, label=directory.name, timeout=150, **pin_to_node(shard_node))
        for directory, shard_node in zip(directories, shard_nodes, strict=True)
    ]
    while await asyncio.to_thread(sys.stdin.readline):
        reports = await asyncio.gather(*(actor.get_status() for actor in actors))
        async with (
            create_redis_client(url) as redis,
            await subscribe_to_channels(redis, "news") as subscription,
            asyncio.timeout(60),
        ):
            publishers = set()
            while len(publishers) < len(actors):
                await asyncio.gather(*(actor.get_status() for actor in actors))
                while message := await subscription.get_message(timeout=0.2):
                    publishers.add(message["data"])
        shard_ips = [node.ip for node in place_shards(get_live_nodes(), directories[::-1], new=False)]
        print(json.dumps({"redis": url.partition(":")[0], "reports": reports, "found": shard_ips}), flush=True)


if __name__ == "__main__":
    data_directory, ray_address, *redis_url = sys.argv[1:]
    with start_services(ClusterSettings(ray_address=ray_address, redis_url=next(iter(redis_url), None))) as services:
        asyncio.run(main(services.redis_url, Path(data_directory)))
