"""Text memory: the nearest successes, as earlier chat turns."""

from collections.abc import Sequence

from ...protocols.trajectories import Trajectory
from .base import Design, DesignContext, MemoryRequest, Remembered
from .builder import build_design
from .components.encoders import keep_trajectory
from .components.retrievers import retrieve_text
from .components.stores import store_trajectory


class Text(Design):
    """The built-in designs are classes, so that users can subclass them. Each of the others replaces `_design`."""

    _design = build_design(keep_trajectory, store_trajectory, retrieve_text)

    async def read(self, context: DesignContext, cue: MemoryRequest) -> Remembered:
        return await self._design.read(context, cue)

    async def write(self, context: DesignContext, trajectory: Trajectory, sources: Sequence[str]) -> None:
        await self._design.write(context, trajectory, sources)
