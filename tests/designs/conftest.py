import asyncio

import pytest
from fakes import FakeComposer, FakeEmbedder, open_fake_memory

from latenthive.memory_hierarchy.designs.base import DesignContext, MemoryRequest
from latenthive.memory_hierarchy.designs.registry import make_design
from latenthive.memory_hierarchy.designs.settings import MemorySettings
from latenthive.protocols.access import Principal
from latenthive.protocols.trajectories import Role


class ScriptedDesignAgent:
    """A design over a session, with a scripted model: `script` maps a prompt substring to the reply."""

    def __init__(self, memory, design, script=None, **settings):
        self.session = memory.session(Principal("ada", "solver"))
        settings = MemorySettings(design=design, **{"k": 2, **settings})
        self.design = make_design(settings)
        self.context = DesignContext(self.session, settings, self.generate)
        self.script = script or {}
        self.prompts = []

    async def generate(self, messages, tokens):
        self.prompts.append(prompt := messages[-1].text)
        await asyncio.sleep(0)
        reply = next((reply for substring, reply in self.script.items() if substring in prompt), "")
        return reply(prompt) if callable(reply) else reply

    async def read(self, task, role="solver"):
        """A task's id is its text."""
        answers = role in ("solver", "summariser")
        return await self.design.read(
            self.context, MemoryRequest(task, task, Role(role, f"acts as {role}", answers=answers))
        )

    async def write(self, trajectory, sources=()):
        await self.design.write(self.context, trajectory, sources)

    async def read_then_write(self, trajectory):
        await self.write(trajectory, (await self.read(trajectory.task)).retrieval.ids)


@pytest.fixture
def composer():
    return FakeComposer()


@pytest.fixture
def open_memory(tmp_path, composer):
    return lambda name, **bank: open_fake_memory(tmp_path / name, embed=FakeEmbedder(256), composer=composer, bank=bank)


@pytest.fixture
async def memory(open_memory):
    async with open_memory("bank", lease_seconds=0.02) as memory:
        yield memory


@pytest.fixture
def agent(memory):
    """Each call simulates a separate actor: a new design instance over the same bank."""
    return lambda *args, memory=memory, **settings: ScriptedDesignAgent(memory, *args, **settings)
