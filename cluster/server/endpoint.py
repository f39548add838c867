"""The routes. A chat completion is one turn of one role: recall with the API key's rights, then generate."""

import secrets
import time
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from ...actors.tasks.base import task_id
from ...memory_hierarchy.designs.base import MemoryRequest
from ...protocols.access import Right
from ...protocols.episode_records import Spoken
from ...protocols.errors import HiveError
from ...protocols.generation import Sampling
from ...protocols.trajectories import Role, Trajectory
from ..conversation import add_system_prompt
from ..run_context import RunContext
from .episodes import EpisodeRegistry, OpenGroup
from .errors import ApiError, make_invalid_value_error, to_api_error
from .keys import ApiKey
from .layout import read_conversation
from .middleware import ReplyLimiter
from .replies import ResponseBuilder
from .requests import HEADER_PREFIX, ChatRequest, RequestLabels, RewardRequest, read_body, read_labels
from .served_queue import ServedGroupQueue

MODEL = "latenthive"
_MIN_TRAINING_TEMPERATURE = 0.01


class Endpoint:
    def __init__(self, context: RunContext, group_queue: ServedGroupQueue, limiter: ReplyLimiter) -> None:
        config = context.config
        self.episodes = EpisodeRegistry(config.serve, config.lmpo.group_size, group_queue, self._store_trajectory)
        self._context = context
        self._group_queue = group_queue
        self._limiter = limiter
        self._rollout_spec = context.default_spec
        self._roles_by_model = {f"{MODEL}/{name}": role for name, role in context.roles.items()}
        self._roles_by_model[MODEL] = self._rollout_spec.team.roles[0]
        self._start_time = int(time.time())

        self.app = app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.add_route("/v1/chat/completions", self._create_chat_completion, ["POST"])
        app.add_route("/v1/episodes/{episode:path}/reward", self._post_reward, ["POST"])
        app.add_route("/v1/models", self._list_models)
        app.add_route("/v1/models/{model:path}", self._get_model)
        app.add_route("/v1/status", self._get_status)
        app.add_exception_handler(HiveError, _handle_error)
        app.add_exception_handler(HTTPException, _handle_error)

    async def _create_chat_completion(self, http_request: Request) -> Response:
        key: ApiKey = http_request.state.key
        stack: AsyncExitStack = http_request.state.stack
        request, labels = read_body(ChatRequest, http_request.state.body), read_labels(http_request.headers)
        role, (task, messages) = self._get_role(request.model), read_conversation(request.messages)
        task, namespace = labels.task or task, labels.namespace or key.namespace
        self._validate_request(request, labels)
        stack.enter_context(self._limiter.reserve_replies(request.n - 1))
        await self._require_rights(key, namespace, "read", "act")

        temperature = request.temperature
        if temperature is None:
            # Small models are most accurate with greedy decoding, so sample only for groups and for n > 1.
            temperature = self._context.config.lmpo.temperature if labels.group or request.n > 1 else 0.0
        episode = group = None
        if labels.episode:
            episode = await stack.enter_async_context(self.episodes.enter_episode(key, labels, task, temperature))
            task, namespace, group = episode.task, episode.namespace, episode.group
        if group:
            temperature = _resolve_group_temperature(request, group)

        with nullcontext(group.composer) if group else self._context.versions.pin_version() as composer:
            # A training group needs latents, even from an untrained composer.
            design = self._rollout_spec.memory.design if group and group.slot else self._context.choose_design()
            spec = replace(
                self._context.make_turn_spec(composer, namespace, labels.level, design), principal=key.principal
            )
            memory_request = MemoryRequest(task_id(task) if group else "", task, role)
            briefing = await self._context.population.prepare_turn(
                spec, memory_request, add_system_prompt(messages, role, self._context.config)
            )

        def record_turn(turn_result: Spoken) -> None:
            if episode:
                self.episodes.record_turn(episode, role.name, turn_result)

        engine = stack.enter_context(self._context.population.acquire_engine(task))
        samplings = self._build_samplings(request, temperature)
        replies = ResponseBuilder(request, engine, briefing, samplings, f"composer-{composer.number}", record_turn)
        stack.push_async_callback(replies.close)
        headers = {
            f"{HEADER_PREFIX}composer": str(composer.number),
            f"{HEADER_PREFIX}memory": quote(design, safe=":"),
            f"{HEADER_PREFIX}sources": ",".join(briefing.retrieval.ids if briefing.retrieval else ()),
        }
        if request.stream:
            return StreamingResponse(await replies.start_stream(), 200, headers, "text/event-stream")
        return JSONResponse(await replies.build_response(), 200, headers)

    async def _post_reward(self, http_request: Request) -> Response:
        episode_name, reward = http_request.path_params["episode"], read_body(RewardRequest, http_request.state.body)
        if reward.success is None:
            reward = RewardRequest(reward=reward.reward, success=reward.reward >= 1)
        await self.episodes.apply_reward(http_request.state.key, episode_name, reward)
        is_stored = self._context.config.memory.grow
        return JSONResponse({"object": "episode", "id": episode_name, **reward.model_dump(), "stored": is_stored})

    async def _list_models(self, http_request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._describe_model, self._roles_by_model))})

    async def _get_model(self, http_request: Request) -> Response:
        self._get_role(http_request.path_params["model"])
        return JSONResponse(self._describe_model(http_request.path_params["model"]))

    async def _get_status(self, http_request: Request) -> Response:
        key, versions = http_request.state.key, self._context.versions
        episode_count, group_count = self.episodes.count_open_items(key)
        status = {
            "composer": versions.current.number,
            "memory": self._context.choose_design(),
            "lmpo_steps": versions.progress.lmpo_steps + versions.progress.served_steps,
            "served_steps": versions.progress.served_steps,
            "trains": self._group_queue.can_train(key),
            "untrained_groups": len(self._group_queue.slots),
            "training_failure": self._group_queue.last_error if key.can_train else None,
            "open_episodes": episode_count,
            "open_groups": group_count,
            "replies": self._limiter.active_reply_count - 1,
        }
        return JSONResponse(status)

    async def _store_trajectory(
        self, key: ApiKey, namespace: str, trajectory: Trajectory, sources: tuple[str, ...]
    ) -> None:
        await self._require_rights(key, namespace, "write")
        if self._context.config.memory.grow:
            with self._context.versions.pin_version() as composer:
                spec = self._context.make_turn_spec(composer, namespace, None, self._rollout_spec.memory.design)
                spec = replace(spec, principal=key.principal)
                await self._context.population.store_trajectory(spec, trajectory, sources)

    async def _require_rights(self, key: ApiKey, namespace: str, *rights: Right) -> None:
        """Checks `rights` before any state is created, also for designs that never read. Sessions check again."""
        await self._context.deployment.memory.view.require_rights(key.principal, (namespace,), rights)

    def _get_role(self, model: str) -> Role:
        if model not in self._roles_by_model:
            message = (
                f"Unknown model {model!r:.80}. Name a role, as in {next(iter(self._roles_by_model))}, "
                "or add it to serve.roles."
            )
            raise ApiError(404, "model_not_found", message, "model")
        return self._roles_by_model[model]

    def _describe_model(self, model: str) -> dict[str, Any]:
        return {"id": model, "object": "model", "created": self._start_time, "owned_by": MODEL}

    def _validate_request(self, request: ChatRequest, labels: RequestLabels) -> None:
        if request.top_logprobs and not request.logprobs:
            raise make_invalid_value_error("top_logprobs", "top_logprobs requires logprobs=true.")
        if request.n > 1 and labels.episode:
            raise make_invalid_value_error(
                "n", f"n must be 1 in an episode, got n={request.n}. Use several episodes in a group."
            )
        if request.n > self._limiter.limit:
            raise make_invalid_value_error(
                "n", f"n={request.n} exceeds serve.max_replies={self._limiter.limit}. Reduce n."
            )

    def _build_samplings(self, request: ChatRequest, temperature: float) -> list[Sampling]:
        default_sampling = self._rollout_spec.sampling
        sampling = replace(
            default_sampling,
            max_new_tokens=request.max_completion_tokens or request.max_tokens or default_sampling.max_new_tokens,
            temperature=temperature,
            top_p=request.top_p,
            stop=tuple(request.stop),
            top_logprobs=request.top_logprobs,
        )
        seed = secrets.randbits(63) if request.seed is None else request.seed
        # A request seed fits in 65 bits, so the choice seeds of different request seeds never collide.
        return [replace(sampling, seed=seed + (index << 65)) for index in range(request.n)]


def _resolve_group_temperature(request: ChatRequest, group: OpenGroup) -> float:
    """The learner scores a group at a single temperature, over the full vocabulary."""
    temperature = group.temperature if request.temperature is None else request.temperature
    if group.slot and request.top_p < 1:
        raise make_invalid_value_error("top_p", f"A training group requires top_p=1, got top_p={request.top_p}.")
    if group.slot and (temperature != group.temperature or 0 < temperature < _MIN_TRAINING_TEMPERATURE):
        raise make_invalid_value_error(
            "temperature",
            "A training group requires the temperature of its first request, "
            f"which must be 0 or at least {_MIN_TRAINING_TEMPERATURE}.",
        )
    return temperature


async def _handle_error(http_request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}. This server has /v1/chat/completions, /v1/models, /v1/episodes and /v1/status."
        error = ApiError(error.status_code, "unknown_route", message)
    return to_api_error(error).to_response()
