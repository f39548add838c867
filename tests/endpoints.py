"""Serves a hive through the endpoint, and provides clients for it."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import openai

from latenthive.cluster import Hive

KEY = "main-secret"
EXAMPLES = Path(__file__).parent.parent / "examples"
SMALL_CLUSTER_OVERRIDES = {"bank.shards": 1, "cluster.agent_actors": 1, "bank.lease_seconds": 0.5}

# Disable the frameworks' telemetry, regardless of the inherited environment.
os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", AUTOGEN_DISABLE_RUNTIME_TRACING="true")
sys.path.append(str(EXAMPLES))


@dataclass
class EndpointClient:
    hive: Hive
    url: str
    http: httpx.Client
    client: Any

    def post_chat(self, task="Where is my card?", key=KEY, labels=(), **body):
        body = {"model": "latenthive/assistant", "messages": [{"role": "user", "content": task}], **body}
        headers = {f"X-Latenthive-{name.replace('_', '-')}": value for name, value in dict(labels).items()}
        return self.http.post("chat/completions", json=body, headers=headers | make_auth_headers(key))

    def post_reward(self, episode, reward=1.0, key=KEY, **body):
        return self.http.post(
            f"episodes/{episode}/reward", json={"reward": reward, **body}, headers=make_auth_headers(key)
        )

    def get_status(self, key=KEY):
        return self.http.get("status", headers=make_auth_headers(key)).json()


def make_auth_headers(key):
    return {"Authorization": f"Bearer {key}"}


def get_source_ids(response):
    assert response.status_code == 200, response.text
    return [id for id in response.headers["X-Latenthive-Sources"].split(",") if id]


def parse_error(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["message"]
    return response.status_code, error["param"] or error["code"]


@contextlib.contextmanager
def start_endpoint(hive):
    with (
        hive.serve(KEY) as url,
        httpx.Client(base_url=url, headers=make_auth_headers(KEY), timeout=120, trust_env=False) as http,
        openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client,
    ):
        yield EndpointClient(hive, url, http, client)
