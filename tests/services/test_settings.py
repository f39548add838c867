from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from redis.asyncio.connection import parse_url

from latenthive.cluster.services.settings import PASSWORD_VARIABLE, ClusterSettings, resolve_password
from latenthive.protocols.errors import InputError
from latenthive.protocols.settings import Settings


class Config(Settings):
    cluster: ClusterSettings


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc"])).map("s3cret{}".format),
    st.sampled_from(["redis://:{}@host:1/2", "rediss://me:{}@[::1]:7000?ssl_ca_certs=/ca", "unix://:{}@/run/r.sock"]),
)
def test_password_is_redacted_and_restored_from_environment(password, url_template):
    url = url_template.format(quote(password, safe=""))
    config = Config(cluster=ClusterSettings(redis_url=url))
    assert "s3cret" not in f"{config} {config!r} {config.cluster} {config.model_dump()} {config.model_dump_json()}"
    assert resolve_password(config.cluster.redis_url) == url

    restored_config = Config.model_validate_json(config.model_dump_json())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PASSWORD_VARIABLE, password)
        assert parse_url(resolve_password(restored_config.cluster.redis_url)) == parse_url(url)
        patch.delenv(PASSWORD_VARIABLE)
        with pytest.raises(InputError, match=PASSWORD_VARIABLE):
            resolve_password(restored_config.cluster.redis_url)


@pytest.mark.parametrize("url", ["redis://host", "redis://me@host:1", "unix:///run/r.sock"])
def test_url_without_password_uses_environment_password(url, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, "p@ss/word")
    assert parse_url(resolve_password(url)) == parse_url(url) | {"password": "p@ss/word"}


@pytest.mark.parametrize(
    "url",
    [
        "http://:s3cret@host",
        ":s3cret@host:6379",
        "redis://:s3cret@",
        "redis://s3cret:port",
        "redis://:s3cret/more@host",
        "redis://me:12#s3cret@host",
        "redis://host?password=s3cret",
    ],
)
def test_malformed_url_error_omits_url(url):
    with pytest.raises(ValidationError) as error_info:
        ClusterSettings(redis_url=url)
    assert "s3cret" not in str(error_info.value)


@pytest.mark.parametrize("address", ["auto", "host", "ray://host:10001", "host:80", "host:70000"])
def test_ray_address_requires_host_and_port(address):
    with pytest.raises(ValidationError, match="host:port"):
        ClusterSettings(ray_address=address)
