"""A store writes a trajectory and its sources' ids to the bank. It returns the entry's id, or "" if it is rejected."""

from collections.abc import Awaitable, Callable, Sequence

from ....protocols.trajectories import Trajectory
from ..base import DesignContext
from ..excerpts import format_entries
from ..model_calls import ModelCalls

SKILLS = "voyager-skills"

type Store = Callable[[DesignContext, Trajectory, Sequence[str]], Awaitable[str]]


async def store_trajectory(context: DesignContext, trajectory: Trajectory, sources: Sequence[str]) -> str:
    return (await context.session.remember([trajectory], sources=sources, on_repeat=context.on_repeat))[0]


async def store_skill(model: ModelCalls, context: DesignContext, trajectory: Trajectory, sources: Sequence[str]) -> str:
    """Also indexes a success by a skill: a note whose key is the model's description, and whose text is the task."""
    id = await store_trajectory(context, trajectory, sources)
    if trajectory.success and (entry := await context.session.fetch(id)):
        description = format_entries([entry], context.settings.max_chars)
        if skill := await model.sentence(context, f"{description}\n\nSay in one sentence what skill this shows."):
            await context.session.note(skill, trajectory.task, SKILLS, entry.task_id, [id], on_repeat=context.on_repeat)
    return id
