import asyncio
import signal

import psutil
import pytest

from latenthive.cluster.services import redis_server as embedded
from latenthive.cluster.services.settings import PASSWORD_VARIABLE
from latenthive.memory_hierarchy.cache.client import REDIS_ERRORS, create_redis_client, subscribe_to_channels
from latenthive.protocols.errors import InputError, ServiceError


async def retry_command(command):
    async with asyncio.timeout(30):
        while True:
            try:
                return await command()
            except REDIS_ERRORS:
                await asyncio.sleep(0.02)


async def test_embedded_server_is_private_bounded_and_restarts_empty():
    with embedded.launch_redis() as supervisor:
        url, directory = supervisor.wait_until_started()
        (server,) = psutil.Process(supervisor.process.pid).children()
        assert directory.stat().st_mode & 0o777 == 0o700
        assert not server.net_connections("inet")
        async with create_redis_client(url) as redis:
            config = await redis.config_get("*")
            assert (config["save"], config["appendonly"]) == ("", "no")
            assert int(config["maxmemory"]) and config["maxmemory-policy"] == "allkeys-lru"
            await redis.set("key", 1)
            server.kill()
            server.wait(30)
            assert await retry_command(lambda: redis.get("key")) is None
    assert not directory.exists()


async def test_embedded_tcp_server_requires_password():
    with embedded.launch_redis("127.0.0.1") as supervisor:
        url, _ = supervisor.wait_until_started()
        assert embedded.check_redis(url) == url
        with pytest.raises(ServiceError, match="refused the password"):
            embedded.check_redis("redis://" + url.rpartition("@")[2])


def test_startup_error_includes_server_output(monkeypatch, tmp_path):
    (tmp_path / "redis-server").write_text("#!/bin/sh\necho startup failed")
    (tmp_path / "redis-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ServiceError, match="startup failed"), embedded.launch_redis() as supervisor:
        supervisor.wait_until_started()


def test_wrong_password_error_omits_password(redis_server, monkeypatch):
    redis_server.stop()
    redis_server.start("--requirepass", "right")
    monkeypatch.setenv(PASSWORD_VARIABLE, "hunter2")
    with pytest.raises(ServiceError, match="refused the password") as error_info:
        embedded.check_redis(redis_server.url)
    assert "hunter2" not in str(error_info.value)
    monkeypatch.setenv(PASSWORD_VARIABLE, "right")
    assert ":right@" in embedded.check_redis(redis_server.url)


def test_unknown_url_option_raises_input_error(redis_server):
    with pytest.raises(InputError, match="colour"):
        embedded.check_redis(f"{redis_server.url}?colour=red")


async def test_timed_out_command_is_not_retried(redis_server):
    async with create_redis_client(redis_server.url, timeout=0.3) as redis:
        await retry_command(redis.ping)
        redis_server.process.send_signal(signal.SIGSTOP)
        asyncio.get_running_loop().call_later(0.45, redis_server.process.send_signal, signal.SIGCONT)
        with pytest.raises(REDIS_ERRORS):
            await redis.incr("count")
        assert await retry_command(lambda: redis.get("count")) == b"1"


async def test_subscription_ignores_command_timeout(redis_server):
    async with (
        create_redis_client(redis_server.url, timeout=0.2) as redis,
        await subscribe_to_channels(redis, "news") as subscription,
    ):
        next_message = asyncio.ensure_future(anext(subscription.listen()))
        await asyncio.sleep(0.5)
        await redis.publish("news", "hello")
        assert (await next_message)["data"] == b"hello"


async def test_redis_fixture_restores_snapshot(redis_server):
    async with create_redis_client(redis_server.url) as redis:
        await redis.set("key", "old")
        dump = redis_server.save_snapshot()
        await redis.set("key", "new")
        redis_server.restore_snapshot(dump)
        assert await retry_command(lambda: redis.get("key")) == b"old"
