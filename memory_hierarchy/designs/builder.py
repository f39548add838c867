"""Builds a design from components."""

from collections.abc import Sequence

from ...protocols.trajectories import Trajectory
from .base import Design, DesignContext, MemoryRequest, Remembered
from .components.encoders import Encoder
from .components.managers import Manager
from .components.retrievers import Retriever, retrieve_latents
from .components.stores import Store


def build_design(encoder: Encoder, store: Store, retriever: Retriever, manager: Manager | None = None) -> Design:
    class ComponentDesign(Design):
        trains_composer = retriever is retrieve_latents

        async def read(self, context: DesignContext, cue: MemoryRequest) -> Remembered:
            return await retriever(context, cue)

        async def write(self, context: DesignContext, trajectory: Trajectory, sources: Sequence[str]) -> None:
            id = await store(context, await encoder(context, trajectory), sources)
            if manager and (entry := await context.session.fetch(id)):
                await manager(context, entry, sources)

    return ComponentDesign()
