"""Open episodes and groups. Their memory use is bounded, and they expire when idle."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field

from cachetools import FIFOCache

from ...actors.tasks.base import task_id
from ...memory_hierarchy.batching import await_shared_future
from ...protocols.episode_records import Spoken
from ...protocols.generation import Completion
from ...protocols.latents import ComposerVersion
from ...protocols.rollouts import Group, Sample
from ...protocols.trajectories import Trajectory, Turn
from .errors import ApiError
from .keys import ApiKey
from .requests import MAX_GROUP_SIZE, RequestLabels, RewardRequest
from .served_queue import ServedGroupQueue, ServedSlot
from .settings import ServeSettings

MAX_RETAINED_REWARDS = 16_384
"""The number of rewarded episode names that are retained, so that a repeated reward is idempotent."""

_RECORD_BYTES, _TOKEN_BYTES = 2048, 64

_ScopedName = tuple[ApiKey, str]


@dataclass(eq=False)
class OpenGroup:
    name: _ScopedName
    task: str
    namespace: str
    size: int
    temperature: float
    composer: ComposerVersion
    pin: ExitStack
    slot: ServedSlot | None
    """Its slot in the training queue, or None if it does not train."""
    samples: list[Sample] = field(default_factory=list)
    open_episode_count: int = 0
    """The number of its episodes that are open."""
    byte_count: int = 0
    last_active_time: float = field(default_factory=time.monotonic)

    def to_group(self, samples: list[Sample]) -> Group:
        return Group(task_id(self.task), self.composer.number, self.temperature, tuple(samples))


@dataclass(eq=False)
class OpenEpisode:
    name: _ScopedName
    task: str
    namespace: str
    group: OpenGroup | None
    turns: list[Turn] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)
    """Retained only if its group trains."""
    sources: dict[str, None] = field(default_factory=dict)
    active_request_count: int = 0
    byte_count: int = 0
    last_active_time: float = field(default_factory=time.monotonic)
    close_task: asyncio.Task[None] | None = None


StoreTrajectory = Callable[[ApiKey, str, Trajectory, tuple[str, ...]], Awaitable[None]]
"""Stores a trajectory, given the API key, the namespace, the trajectory and the recalled entry ids."""


class EpisodeRegistry:
    """Episode and group names are scoped to an API key, so equal names under different keys do not collide."""

    def __init__(
        self, settings: ServeSettings, group_size: int, group_queue: ServedGroupQueue, store_trajectory: StoreTrajectory
    ) -> None:
        self._settings = settings
        self._group_size = group_size
        self._group_queue = group_queue
        self._store_trajectory = store_trajectory
        self._episodes: dict[_ScopedName, OpenEpisode] = {}
        self._groups: dict[_ScopedName, OpenGroup] = {}
        self._rewarded = FIFOCache[_ScopedName, RewardRequest](MAX_RETAINED_REWARDS)
        self._bytes_by_key = Counter[ApiKey]()

    def count_open_items(self, key: ApiKey) -> tuple[int, int]:
        """Returns the key's numbers of open episodes and open groups."""
        return sum(name[0] == key for name in self._episodes), sum(name[0] == key for name in self._groups)

    @asynccontextmanager
    async def enter_episode(
        self, key: ApiKey, labels: RequestLabels, task: str, temperature: float
    ) -> AsyncIterator[OpenEpisode]:
        """Yields the request's episode. The episode's first request sets its task, namespace and group."""
        name = key, labels.episode
        if self._bytes_by_key[key] > self._settings.episode_megabytes * 2**20:
            raise ApiError(
                429, "too_many_episodes", "Open episodes exceed serve.episode_megabytes. Post their rewards."
            )
        if labels.group and self._group_queue.can_train(key):
            group_name = key, labels.group
            await self._group_queue.wait_for_slot(lambda: name in self._episodes or group_name in self._groups)
        episode = self._episodes.get(name)
        if name in self._rewarded or (episode and episode.close_task):
            raise _make_conflict_error(f"Episode {labels.episode!r} already has a reward. Use a new episode name.")
        episode = episode or self._open_episode(name, labels, task, temperature)
        episode_labels = episode.task, episode.namespace, episode.group.name[1] if episode.group else ""
        if any(
            requested_value and requested_value != episode_value
            for requested_value, episode_value in zip(
                (labels.task, labels.namespace, labels.group), episode_labels, strict=True
            )
        ):
            raise _make_conflict_error(
                f"Episode {labels.episode!r} has a different task, namespace or group. Send those of its first request."
            )
        episode.active_request_count += 1
        try:
            yield episode
        finally:
            episode.active_request_count -= 1
            episode.last_active_time = time.monotonic()
            if not (episode.active_request_count or episode.turns):
                self._remove_episode(episode)  # No turn was recorded, so discard the episode.

    def record_turn(self, episode: OpenEpisode, role: str, turn_result: Spoken) -> None:
        if episode.close_task:
            return  # The reward arrived before this turn finished, so it does not cover the turn.
        completion, retrieval = turn_result.completion, turn_result.retrieval
        episode.turns.append(Turn(role, completion.text))
        episode.sources.update(dict.fromkeys(retrieval.ids if retrieval else ()))
        byte_count = _RECORD_BYTES + len(completion.text.encode())
        if episode.group and episode.group.slot:
            episode.completions.append(completion)
            byte_count += _estimate_bytes(completion)
        self._account_bytes(episode, byte_count)

    async def apply_reward(self, key: ApiKey, episode_name: str, reward: RewardRequest) -> None:
        """Stores the episode's trajectory and adds its sample to the group. On failure, the episode stays open."""
        name = key, episode_name
        if name not in self._rewarded:
            episode = self._episodes.get(name)
            if episode is None or not episode.turns:
                raise ApiError(
                    404,
                    "episode_not_found",
                    f"Episode {episode_name!r:.80} has no finished turn, or has expired (serve.episode_seconds).",
                )
            episode.close_task = episode.close_task or asyncio.create_task(self._close_episode(episode, reward))
            await await_shared_future(episode.close_task)
        if self._rewarded[name] != reward:
            raise _make_conflict_error(
                f"Episode {episode_name!r} already has a different reward, which cannot be changed."
            )

    def expire_idle_items(self) -> None:
        idle_cutoff = time.monotonic() - self._settings.episode_seconds
        for episode in [
            e
            for e in self._episodes.values()
            if e.last_active_time < idle_cutoff and not (e.active_request_count or e.close_task)
        ]:
            self._remove_episode(episode)
        for group in [
            g for g in self._groups.values() if g.last_active_time < idle_cutoff and not g.open_episode_count
        ]:
            self._finish_group(group)

    def close(self) -> None:
        for group in self._groups.values():
            group.pin.close()

    def _open_episode(self, name: _ScopedName, labels: RequestLabels, task: str, temperature: float) -> OpenEpisode:
        key, group = name[0], None
        namespace = labels.namespace or key.namespace
        if labels.group:
            group = self._groups.get((key, labels.group))
            group = group or self._open_group(key, labels, task, namespace, temperature)
            if (task_id(task), namespace, labels.group_size or group.size) != (
                task_id(group.task),
                group.namespace,
                group.size,
            ):
                raise _make_conflict_error(
                    f"Group {labels.group!r} has a different task, namespace or size. Use one group per task."
                )
            if group.open_episode_count + len(group.samples) >= MAX_GROUP_SIZE:
                raise _make_conflict_error(
                    f"Group {labels.group!r} has the maximum of {MAX_GROUP_SIZE} episodes. Start a new group."
                )
            group.open_episode_count += 1
        episode = self._episodes[name] = OpenEpisode(name, task, namespace, group)
        self._account_bytes(episode, _RECORD_BYTES + len(task.encode()))
        return episode

    def _open_group(
        self, key: ApiKey, labels: RequestLabels, task: str, namespace: str, temperature: float
    ) -> OpenGroup:
        name, size, pin = (key, labels.group), labels.group_size or self._group_size, ExitStack()
        composer = pin.enter_context(self._group_queue.versions.pin_version())
        slot = self._group_queue.reserve_slot() if self._group_queue.can_train(key) else None
        group = self._groups[name] = OpenGroup(name, task, namespace, size, temperature, composer, pin, slot)
        self._account_bytes(group, _RECORD_BYTES + len(task.encode()))
        return group

    async def _close_episode(self, episode: OpenEpisode, reward: RewardRequest) -> None:
        task, turns = episode.task, tuple(episode.turns)
        trajectory = Trajectory(task_id(task), task, turns[-1].reply, reward.reward, bool(reward.success), turns)
        sources, sample = tuple(episode.sources), Sample(reward.reward, tuple(episode.completions))
        try:
            await self._store_trajectory(episode.name[0], episode.namespace, trajectory, sources)
            if (group := episode.group) and group.slot:
                await self._group_queue.save_sample(group.slot, task, sources, group.to_group([sample]))
        except BaseException:
            episode.close_task = None
            raise
        self._rewarded[episode.name] = reward
        if group := episode.group:
            group.samples.append(sample)
            group.last_active_time = time.monotonic()
            self._account_bytes(group, episode.byte_count)
        self._remove_episode(episode)

    def _remove_episode(self, episode: OpenEpisode) -> None:
        del self._episodes[episode.name]
        self._account_bytes(episode, -episode.byte_count)
        if group := episode.group:
            group.open_episode_count -= 1
            if not group.open_episode_count and not 0 < len(group.samples) < group.size:
                self._finish_group(group)

    def _finish_group(self, group: OpenGroup) -> None:
        """An expired group trains on its rewarded episodes, if it has at least two."""
        del self._groups[group.name]
        self._account_bytes(group, -group.byte_count)
        group.pin.close()
        if group.slot:
            finished_group = group.to_group(group.samples)
            self._group_queue.complete_slot(group.slot, finished_group if len(finished_group.samples) > 1 else None)

    def _account_bytes(self, owner: OpenEpisode | OpenGroup, byte_count: int) -> None:
        owner.byte_count += byte_count
        self._bytes_by_key[owner.name[0]] += byte_count


def _estimate_bytes(completion: Completion) -> int:
    """The approximate memory size of `completion`."""
    prompt, latents = completion.prompt, completion.prompt.latents
    token_count = len(prompt.token_ids) + len(completion.reply_ids) + sum(map(len, completion.alternatives))
    if latents is None:
        return _TOKEN_BYTES * token_count
    return _TOKEN_BYTES * (token_count + len(latents.composer_input.token_ids)) + len(latents.data)


def _make_conflict_error(message: str) -> ApiError:
    return ApiError(409, "conflict", message)
