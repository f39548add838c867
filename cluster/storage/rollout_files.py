"""Episodes as JSON: token by token for trainers, and as text for the report."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...protocols.episode_records import Episode, Spoken
from ...protocols.trajectories import Role, Turn
from .result_records import EpisodeRecord, SourceRecord, TurnRecord

if TYPE_CHECKING:  # Actors import this module for `serialize_rollout`, which needs no composer.
    from ...actors.composer_pool import ComposerPool

FORMAT = 1
_NEAREST_TOKEN_COUNT = 3


def serialize_rollout(episode: Episode) -> dict[str, Any]:
    """A line of a rollouts file."""
    trajectory = episode.trajectory
    turns = [
        _serialize_turn(turn, turn_result) for turn, turn_result in zip(trajectory.turns, episode.turns, strict=True)
    ]
    return {
        "format": FORMAT,
        "task_id": trajectory.task_id,
        "reward": trajectory.reward,
        "success": trajectory.success,
        "turns": turns,
    }


def _serialize_turn(turn: Turn, turn_result: Spoken) -> dict[str, Any]:
    completion, prompt = turn_result.completion, turn_result.completion.prompt
    return {
        "role": turn.role,
        "step": turn.step,
        "prompt_ids": prompt.token_ids,
        "latents_at": prompt.latents_at if prompt.latents else None,
        "composer_ids": prompt.latents.composer_input.token_ids if prompt.latents else (),
        "reply_ids": completion.reply_ids,
        "logprobs": completion.logprobs,
        "stop_reason": completion.stop_reason,
        "reply": completion.text,
        "sources": turn_result.retrieval.ids if turn_result.retrieval else (),
    }


async def describe_episode(episode: Episode, composer: ComposerPool, roles: Mapping[str, Role]) -> EpisodeRecord:
    """A line of `episodes.jsonl`: each turn's sources, their writers, and the tokens nearest to its latents."""
    trajectory, turns = episode.trajectory, []
    for turn, turn_result in zip(trajectory.turns, episode.turns, strict=True):
        retrieval, latents = turn_result.retrieval, turn_result.completion.prompt.latents
        role = roles.get(turn.role, turn.role)
        sources = [
            SourceRecord(
                id=hit.entry.id,
                task=hit.entry.key,
                reply=hit.entry.trajectory.get_reply(role) if hit.entry.trajectory else hit.entry.text,
                score=hit.score,
                writer=hit.entry.provenance.writer,
                origin=hit.entry.provenance.origin,
                age=episode.started - hit.entry.provenance.time,
            )
            for hit in (retrieval.hits if retrieval else ())
        ]
        turns.append(
            TurnRecord(
                role=turn.role,
                step=turn.step,
                reply=turn.reply,
                tier=retrieval and retrieval.tier,
                cache_age=retrieval and retrieval.age,
                sources=sources,
                nearest_tokens=await composer.find_nearest_tokens(latents, _NEAREST_TOKEN_COUNT) if latents else [],
            )
        )
    return EpisodeRecord(
        format=1, task=trajectory.task, answer=trajectory.answer, success=trajectory.success, turns=turns
    )
