"""The endpoint over a real bank, Redis and agents, with simulated models."""

import json
import os
import signal
import socket
import subprocess
import sys
from unittest import mock
from urllib.parse import quote, urlsplit

import httpx
import openai
import pytest
from endpoints import KEY, SMALL_CLUSTER_OVERRIDES, get_source_ids, make_auth_headers, parse_error, start_endpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from polling import wait_until

from latenthive.cluster import Config, Hive
from latenthive.cluster.server.errors import ApiError
from latenthive.cluster.server.keys import ApiKeyRegistry
from latenthive.cluster.server.requests import ChatRequest, read_labels
from latenthive.protocols.errors import InputError

KEYS = {
    "ann": {"namespaces": ["ann", "common"]},
    "bob": {"namespaces": ["ann-2"]},
    "reader": {"namespaces": ["common"], "rights": ["read", "act"]},
}
SECRETS = {f"LATENTHIVE_API_KEY_{name.upper()}": f"{name}-secret" for name in KEYS}
ANN, BOB, READER = SECRETS.values()
SETTINGS = SMALL_CLUSTER_OVERRIDES | {
    "simulation.enabled": True,
    "serve.keys": KEYS,
    "serve.roles": {"planner": "plans the work"},
    "serve.max_request_kb": 64,
    "serve.max_replies": 8,
    "lmpo.group_size": 2,
    "faults.drop": 1,
    "consistency.converge_seconds": 3600,
}


@pytest.fixture(scope="module")
def endpoint(ray_cluster, tmp_path_factory):
    with (
        mock.patch.dict(os.environ, SECRETS),
        Hive(tmp_path_factory.mktemp("run"), overrides=SETTINGS) as hive,
        start_endpoint(hive) as endpoint,
    ):
        yield endpoint


def test_openai_client_lists_roles_and_gets_standard_errors(endpoint):
    models = [model.id for model in endpoint.client.models.list()]
    assert {"latenthive", "latenthive/assistant", "latenthive/critic", "latenthive/planner"} <= set(models)
    assert endpoint.client.models.retrieve("latenthive/critic").id == "latenthive/critic"
    messages = [{"role": "user", "content": "Hello"}]
    assert (
        endpoint.client.chat.completions.create(model="latenthive/planner", messages=messages)
        .choices[0]
        .message.content
    )
    with pytest.raises(openai.NotFoundError, match=r"serve\.roles"):
        endpoint.client.chat.completions.create(model="latenthive/critik", messages=messages)
    with pytest.raises(openai.AuthenticationError):
        endpoint.client.with_options(api_key="wrong").models.list()
    assert parse_error(endpoint.http.get("chat/completions")) == (405, "unknown_route")
    assert parse_error(endpoint.http.post("embeddings")) == (404, "unknown_route")


@pytest.mark.parametrize(
    "header", [None, "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}", b"Bearer \xff"]
)
def test_invalid_api_key_returns_401(endpoint, header):
    with httpx.Client(base_url=endpoint.url, headers={"Authorization": header} if header else {}) as http:
        for route in ("models", "status", "chat/completions", "episodes/e/reward", "nowhere"):
            assert parse_error(http.post(route, json={})) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logit_bias": {"1": 2}}, "logit_bias"),
        ({"top_k": 5}, "top_k"),
        ({"n": 0}, "n"),
        ({"n": 9}, "n"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": [""]}, "stop.0"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "system", "content": "Hi"}]}, "messages"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"image_url": {}}]}]}, "messages.0.content.0.image_url"),
        ({"labels": {"level": "firm"}}, "x-latenthive-level"),
        ({"labels": {"epsiode": "a"}}, "x-latenthive-epsiode"),
        ({"labels": {"task": "%ff"}}, "x-latenthive-task"),
        ({"labels": {"namespace": "a%00"}}, "x-latenthive-namespace"),
        ({"labels": {"group": "g"}}, "x-latenthive-episode"),
        ({"labels": {"episode": "e", "group": "g", "group_size": "1"}}, "x-latenthive-group-size"),
        ({"labels": {"episode": "e"}, "n": 2}, "n"),
    ],
)
def test_unsupported_parameter_returns_400_with_its_name(endpoint, body, param):
    assert parse_error(endpoint.post_chat(**body)) == (400, param)


def test_noop_parameter_values_are_accepted(endpoint):
    defaults = {"frequency_penalty": 0.0, "tools": [], "tool_choice": "auto", "user": "u", "audio": None, "seed": None}
    assert endpoint.post_chat(response_format={"type": "text"}, **defaults).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff",
        b"[" * 30_000,
        b'{"model": "\\ud800"}',
        b'{"reward": NaN}',
        b'{"reward": 1e999}',
    ],
    ids=range(9),
)
def test_invalid_json_returns_400(endpoint, body):
    for route in ("chat/completions", "episodes/e/reward"):
        assert parse_error(endpoint.http.post(route, content=body))[0] == 400


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner), max_leaves=5
)
FIELDS = st.sampled_from([*ChatRequest.model_fields, *ChatRequest.noop_values])
MESSAGE_FIELDS = st.sampled_from(["role", "content", "name", "tool_calls"])


@settings(max_examples=120)
@given(
    st.dictionaries(FIELDS, VALUES, max_size=1),
    st.dictionaries(MESSAGE_FIELDS, VALUES, max_size=1),
    st.dictionaries(st.sampled_from(["task", "namespace", "level", "group-size"]), st.text(max_size=4), max_size=1),
)
def test_malformed_requests_never_return_500(endpoint, fields, message, labels):
    body = {"model": "latenthive", "messages": [{"role": "user", "content": "Hi"} | message]} | fields
    headers = {f"X-Latenthive-{name}": quote(text) for name, text in labels.items()}
    response = endpoint.http.post("chat/completions", content=json.dumps(body), headers=headers)
    assert response.status_code == 200 or parse_error(response)[0] in (400, 404)


def test_oversized_body_returns_413_with_or_without_content_length(endpoint):
    assert parse_error(endpoint.post_chat("x" * 70_000)) == (413, "request_too_large")
    assert parse_error(endpoint.http.post("chat/completions", content=iter([b" " * 40_000] * 2))) == (
        413,
        "request_too_large",
    )


def test_overload_returns_429_until_clients_disconnect(endpoint):
    request_head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", urlsplit(endpoint.url).port)) as connection:
        connection.sendall(request_head.encode())
        wait_until(lambda: endpoint.get_status()["replies"] == 1)
        response = endpoint.post_chat(n=8)
        assert parse_error(response) == (429, "overloaded") and response.headers["Retry-After"]
    wait_until(lambda: endpoint.get_status()["replies"] == 0)
    assert len(endpoint.post_chat(n=8).json()["choices"]) == 8


def test_rewarded_episode_is_stored_once_and_recalled(endpoint):
    labels = {"namespace": "stored"}
    assert (
        get_source_ids(
            endpoint.post_chat("Wrapped: a task", labels=labels | {"episode": "a/1", "task": quote("Zoë's card")})
        )
        == []
    )
    endpoint.post_chat("Something else", labels={"episode": "a/1"}, model="latenthive/critic", stream=True)
    assert endpoint.post_reward("a/1").json() == endpoint.post_reward("a/1").json()
    assert (
        parse_error(endpoint.post_reward("a/1", 0))
        == parse_error(endpoint.post_chat(labels={"episode": "a/1"}))
        == (409, "conflict")
    )
    assert parse_error(endpoint.post_reward("never")) == (404, "episode_not_found")

    (hit,) = endpoint.hive.search("Zoë's card", namespace="stored").hits
    trajectory = hit.entry.trajectory
    assert (trajectory.task, trajectory.success, [turn.role for turn in trajectory.turns]) == (
        "Zoë's card",
        True,
        ["assistant", "critic"],
    )
    assert get_source_ids(endpoint.post_chat("Another card", labels=labels)) == [hit.entry.id]
    endpoint.hive.forget(hit.entry.id)
    assert get_source_ids(endpoint.post_chat("Another card", labels=labels)) == []


def test_episode_is_recalled_only_if_reward_marks_success(endpoint):
    labels = {"namespace": "failures"}
    for episode, success, expected_count in (("f1", None, 0), ("f2", True, 1)):
        endpoint.post_chat(labels=labels | {"episode": episode})
        endpoint.post_reward(episode, 0.7, success=success)
        assert len(get_source_ids(endpoint.post_chat(labels=labels))) == expected_count


def test_group_recall_excludes_its_task(endpoint):
    same_task_id, other_task_id = endpoint.hive.remember({"Own task": "a", "Other task": "b"}, "groups")
    labels = {"namespace": "groups", "group": "g"}
    for episode in ("g1", "g2"):
        assert get_source_ids(endpoint.post_chat(" Own  task", labels=labels | {"episode": episode})) == [other_task_id]
        assert parse_error(endpoint.post_chat("Other task", labels=labels | {"episode": "stranger"})) == (
            409,
            "conflict",
        )
        endpoint.post_reward(episode, 0)
    assert endpoint.get_status()["open_groups"] == 0
    assert get_source_ids(endpoint.post_chat("Own task", labels={"namespace": "groups"})) == [
        same_task_id,
        other_task_id,
    ]


def test_level_header_sets_consistency_per_request(endpoint):
    def get_recalled_ids(level):
        return get_source_ids(endpoint.post_chat(labels={"namespace": "levels", "level": level}))

    assert get_recalled_ids("eventual") == []
    written_ids = endpoint.hive.remember({"A task": "an answer"}, "levels")
    assert get_recalled_ids("eventual") == []  # Every invalidation is dropped.
    assert get_recalled_ids("strong") == written_ids


def test_api_key_accesses_only_its_namespaces(endpoint):
    endpoint.post_chat("Ann's task", ANN, {"episode": "mine"})
    assert parse_error(endpoint.post_reward("mine", key=BOB)) == (404, "episode_not_found")
    assert endpoint.post_reward("mine", key=ANN).status_code == 200
    (id,) = get_source_ids(endpoint.post_chat("Ann's task", ANN))
    assert endpoint.hive.wait(endpoint.hive.running.session.fetch(id)).provenance.writer == "key:ann"

    assert get_source_ids(endpoint.post_chat("Ann's task", BOB)) == []
    # Selecting a role must not grant that role's rights.
    endpoint.hive.wait(endpoint.hive.running.deployment.bank.grant("role:assistant", "ann"))
    for namespace in ("ann", "default"):
        for stream in (False, True):
            response = endpoint.post_chat(
                "Ann's task", BOB, {"namespace": namespace, "episode": "theirs"}, stream=stream
            )
            assert (
                parse_error(response) == (403, "permission_denied") and "X-Latenthive-Sources" not in response.headers
            )
    assert endpoint.get_status(BOB)["open_episodes"] == 0

    assert endpoint.post_chat(key=READER, labels={"episode": "r"}).status_code == 200
    assert parse_error(endpoint.post_reward("r", key=READER)) == (403, "permission_denied")
    assert not endpoint.hive.search("card", namespace="common").hits


def test_right_removed_from_config_is_revoked(endpoint):
    hive, bank = endpoint.hive, endpoint.hive.running.deployment.bank
    reduced_config = Config().override({"serve.keys": {"ann": KEYS["ann"], "reader": KEYS["reader"]}})
    hive.wait(ApiKeyRegistry(reduced_config, KEY, SECRETS).sync_grants(bank))
    assert (endpoint.post_chat(key=BOB).status_code, endpoint.post_chat(key=ANN).status_code) == (403, 200)
    hive.wait(ApiKeyRegistry(hive.config, KEY, SECRETS).sync_grants(bank))
    assert endpoint.post_chat(key=BOB).status_code == 200


def test_secrets_are_required_distinct_and_never_saved(endpoint):
    config = endpoint.hive.config
    with pytest.raises(InputError, match="LATENTHIVE_API_KEY must"):
        ApiKeyRegistry(config, "", SECRETS)
    with pytest.raises(InputError, match="LATENTHIVE_API_KEY_ANN must"):
        ApiKeyRegistry(config, KEY, {})
    with pytest.raises(InputError, match="another key"):
        ApiKeyRegistry(config, BOB, SECRETS)
    run_directory = endpoint.hive.running.run_directory
    assert run_directory.load_config() == config
    saved_bytes = b"".join(file.read_bytes() for file in run_directory.path.rglob("*") if file.is_file())
    assert not [secret for secret in (KEY, *SECRETS.values()) if secret.encode() in saved_bytes]


def test_serve_command_runs_until_sigterm(tmp_path):
    (tmp_path / "config.toml").write_text(
        Config().override(SMALL_CLUSTER_OVERRIDES | {"simulation.enabled": True}).to_toml()
    )
    program = "from latenthive.cluster.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", tmp_path, "--port", "0", "--json"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LATENTHIVE_API")}
    result_without_key = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result_without_key.returncode == 2 and "LATENTHIVE_API_KEY" in result_without_key.stderr

    with subprocess.Popen(command, env=environment | {"LATENTHIVE_API_KEY": KEY}, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            assert url.startswith("http://127.0.0.1:")
            assert httpx.get(f"{url}/models", headers=make_auth_headers(KEY)).status_code == 200
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0


def test_namespace_header_enforces_namespace_length_limit():
    assert read_labels({"x-latenthive-namespace": "n" * 1024}).namespace == "n" * 1024
    with pytest.raises(ApiError):
        read_labels({"x-latenthive-namespace": "n" * 1025})
