"""Gold answers as trajectories for the bank."""

from collections.abc import Iterable

from ...protocols.trajectories import Trajectory
from .base import Task


def make_demonstrations(tasks: Iterable[Task]) -> list[Trajectory]:
    return [Trajectory(task.id, task.question, task.gold) for task in tasks if task.gold is not None]
