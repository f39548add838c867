"""An encoder selects the part of a finished trajectory that is stored."""

from collections.abc import Awaitable, Callable

from ....protocols.trajectories import Trajectory
from ..base import DesignContext

type Encoder = Callable[[DesignContext, Trajectory], Awaitable[Trajectory]]


async def keep_trajectory(context: DesignContext, trajectory: Trajectory) -> Trajectory:
    return trajectory
