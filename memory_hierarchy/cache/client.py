"""Connections to a Redis server or a Redis Cluster."""

from typing import Any

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError
from redis.maint_notifications import MaintNotificationsConfig

RedisClient = Redis | RedisCluster
REDIS_ERRORS = (RedisError, RedisClusterException, OSError)
"""The exceptions that a command can raise. Not all cluster errors subclass RedisError."""

_CLUSTER_SUFFIX = "+cluster"


def create_redis_client(url: str, timeout: float = 2.0) -> RedisClient:
    """Returns a client that connects on first use. A `redis+cluster://` or `rediss+cluster://` URL names any node.

    It never retries a command, because one that timed out may have been applied.
    """
    scheme, separator, address = url.partition("://")
    options: dict[str, Any] = {
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "max_connections": 4096,
        "protocol": 2,
        "maint_notifications_config": MaintNotificationsConfig(enabled=False),
    }
    if scheme.endswith(_CLUSTER_SUFFIX):
        # Without full coverage, the keys of the nodes that are up still get served.
        seed_url = scheme.removesuffix(_CLUSTER_SUFFIX) + separator + address
        return RedisCluster.from_url(seed_url, require_full_coverage=False, **options)
    return Redis.from_url(url, **options)


def make_cluster_url(url: str) -> str:
    """Returns the URL that makes `create_redis_client` treat the server as a cluster node."""
    scheme, separator, address = url.partition("://")
    return scheme.removesuffix(_CLUSTER_SUFFIX) + _CLUSTER_SUFFIX + separator + address


async def subscribe_to_channels(client: RedisClient, *channels: str | bytes) -> PubSub:
    """Subscribes on a dedicated connection, which the caller closes. Resubscribe after a failure."""
    if isinstance(client, RedisCluster):
        # A cluster forwards every published message to all its nodes, so any node works.
        await client.initialize()
        subscription = client.pubsub(node=client.get_random_node(), ignore_subscribe_messages=True)
    else:
        subscription = client.pubsub(ignore_subscribe_messages=True)
    try:
        await subscription.subscribe(*channels)
    except BaseException:
        await subscription.aclose()
        raise
    return subscription
