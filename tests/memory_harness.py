"""One bank and the caches of several simulated processes on one event loop, with a recorded history."""

import asyncio

from fakes import COMPOSER, FakeComposer, FakeEmbedder, open_bank

from latenthive.memory_hierarchy.cache.settings import CacheSettings, FaultSettings
from latenthive.memory_hierarchy.io.history_files import Recorder, merge
from latenthive.memory_hierarchy.memory import Memory
from latenthive.protocols.access import EVERYONE, Principal
from latenthive.protocols.checker import check
from latenthive.protocols.levels import ConsistencySettings
from latenthive.protocols.reads import Query
from latenthive.protocols.trajectories import Role, Trajectory

SOLVER, CRITIC = Role("solver", "solves"), Role("critic", "criticises", answers=False)
QUERY = Query("capital of atlantis")


def make_trajectory(answer, task_id="atlantis", task=QUERY.text, **fields):
    return Trajectory(task_id, task, answer, **fields)


def get_answers(result):
    return [hit.entry.trajectory.answer for hit in getattr(result, "retrieval", result).hits]


class FillBarrier:
    """Blocks one process's fills between computing a result and caching it, until it is released."""

    def __init__(self, memory):
        self.blocked_count = 0
        self._memory, self._release_event = memory, asyncio.Event()
        memory.faults.pause_fill = self._block_fill

    async def _block_fill(self):
        self.blocked_count += 1
        await self._release_event.wait()

    def stop_blocking_new_fills(self):
        del self._memory.faults.pause_fill

    def release(self):
        self._release_event.set()


class MemoryHarness:
    def __init__(self, directory, redis_url=None, **bank_settings):
        self.directory, self.redis_url, self._bank_settings = directory, redis_url, bank_settings
        self.embedder, self.composer = FakeEmbedder(), FakeComposer()
        self.recorder = Recorder(directory / "parts")
        self._memories = []

    async def __aenter__(self):
        self.bank = open_bank(self.directory / "bank", **self._bank_settings)
        await self.bank.begin_history(self.recorder)
        await self.bank.grant(EVERYONE)
        await self.bank.publish_composer(await self.bank.get_composer_version() or COMPOSER)
        return self

    async def __aexit__(self, *exc_info):
        for memory in self._memories:
            await memory.close()
        await self.bank.close()
        self.recorder.close()

    def create_memory(self, drop_invalidations=False, cache=None, faults=None, **consistency):
        """With `drop_invalidations`, the process receives no invalidation."""
        memory = Memory(
            self.bank, self.embedder, self.composer, self.redis_url, ConsistencySettings(**consistency),
            CacheSettings(**cache or {}), self.recorder, faults or FaultSettings(drop=float(drop_invalidations)),
        )  # fmt: skip
        self._memories.append(memory)
        return memory

    def create_session(self, name="ada", role="solver", team="", namespace="default", **process_options):
        """Returns a session in a new simulated process."""
        return self.create_memory(**process_options).session(Principal(name, role, team), namespace)

    async def restart_bank(self):
        """Reopens the shards under the running processes, as Ray does after a crash."""
        await self.bank.close()
        self.bank.shards = open_bank(self.directory / "bank", **self._bank_settings).shards

    def find_anomalies(self, level=None):
        """Returns the anomaly kinds in the history so far."""
        verdict = check(merge(self.directory / "parts", self.directory / "history.jsonl"), level)
        assert verdict.ok is not None
        return set(verdict.counts)
