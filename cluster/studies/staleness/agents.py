"""The study's agents. Their actor opens a new Memory for each cell, so that no cell has to start a process."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ....actors.agent_host import MemoryDependencies
from ....actors.engine_actor import EngineActor
from ....actors.episodes import run_episode
from ....actors.roster import AGENTS_TEAM
from ....actors.runtime.concurrency import gather_or_cancel
from ....actors.tasks.questions import Question
from ....actors.turn_executor import TurnExecutor
from ....memory_hierarchy.designs.base import MemoryRequest
from ....memory_hierarchy.designs.registry import make_design
from ....memory_hierarchy.memory import MemoryStats, Session
from ....protocols.access import Principal
from ....protocols.episode_records import Spoken, TurnRequest
from ....protocols.trajectories import Role
from ....protocols.versions import CausalToken
from ...config import Config
from ...deployment.population import make_rollout_spec
from ..measures import ZipfSampler, sample_poisson_times
from .workload import StalenessWorkload, TopicDataset


@dataclass(frozen=True, slots=True)
class EpisodeAnswer:
    agent: str
    """A principal name unique to this episode, which identifies its reads in the history."""
    topic: int
    text: str


class StalenessAgents:
    """The agents of one actor, which share its cache."""

    async def open_memory(
        self, dependencies: MemoryDependencies, config: Config, workload: StalenessWorkload, engine: EngineActor
    ) -> None:
        """Warms the cache with every question, since only a cached search can be stale."""
        self._memory, self._engine = dependencies.create_memory(), engine
        self._rollout_spec, self._design = make_rollout_spec(config, None), make_design(config.memory)
        self._dataset, self._workload, self._seed = TopicDataset(config.simulation.enabled), workload, config.seed
        self._topics = ZipfSampler(workload.topics, workload.skew)
        self._sessions: dict[str, Session] = {}
        await self._memory.wait_until_ready()
        questions = [question for topic in range(workload.topics) for question in self._dataset.build_questions(topic)]
        session, roles = self._get_session("warm-up"), self._rollout_spec.team.roles
        await gather_or_cancel(self._read_memory(session, question, role) for question in questions for role in roles)

    async def run_agents(self, agent_indices: Sequence[int], seconds: float) -> list[EpisodeAnswer]:
        return [
            answer
            for agent_answers in await gather_or_cancel(
                self._run_agent(agent_index, seconds) for agent_index in agent_indices
            )
            for answer in agent_answers
        ]

    async def rewrite_topic(self, agent_index: int, topic: int, revision: int) -> tuple[str, CausalToken]:
        """Returns the id of the write's first entry, and the writer's token."""
        session = self._get_session(f"agent-{agent_index}")
        ids = await session.remember(self._dataset.build_trajectories(topic, revision), write_id=str(revision))
        return ids[0], session.token

    async def observe_token(self, agent_index: int, token: CausalToken) -> None:
        self._get_session(f"agent-{agent_index}").observe(token)

    async def get_stats(self) -> MemoryStats:
        return self._memory.get_stats()

    async def close_memory(self) -> None:
        await self._memory.close()
        if self._memory.recorder:
            self._memory.recorder.close()

    async def _run_agent(self, agent_index: int, seconds: float) -> list[EpisodeAnswer]:
        """Reads sequentially. Overdue reads run at once, until `seconds` have elapsed."""
        rng, session = random.Random(f"reads {self._seed} {agent_index}"), self._get_session(f"agent-{agent_index}")
        roles, start_time, answers = self._rollout_spec.team.roles, time.monotonic(), []
        for read_index, offset_seconds in enumerate(sample_poisson_times(rng, self._workload.read_rate, seconds)):
            await asyncio.sleep(start_time + offset_seconds - time.monotonic())
            if time.monotonic() > start_time + seconds:
                break
            topic = self._topics.sample_rank(rng)
            question = rng.choice(self._dataset.build_questions(topic))
            if self._dataset.simulated:
                await self._read_memory(session, question, roles[agent_index % len(roles)])
            else:
                name = f"agent-{agent_index}/{read_index}"
                answers.append(EpisodeAnswer(name, topic, await self._answer_question(session, name, question)))
        return answers

    async def _answer_question(self, agent_session: Session, name: str, question: Question) -> str:
        session = self._memory.session(Principal(name, team=AGENTS_TEAM), agent_session.namespace)
        session.observe(agent_session.token)

        async def run_turn(request: TurnRequest) -> Spoken:
            memory_request = MemoryRequest(question.id, question.question, request.role)
            return await self._make_executor(session).run_turn(
                memory_request, request.messages, self._rollout_spec.sampling
            )

        episode = await run_episode(question, self._rollout_spec.team, run_turn)
        agent_session.observe(session.token)
        return episode.trajectory.answer

    async def _read_memory(self, session: Session, question: Question, role: Role) -> None:
        await self._make_executor(session).prepare_turn(MemoryRequest(question.id, question.question, role), ())

    def _make_executor(self, session: Session) -> TurnExecutor:
        return TurnExecutor(session, self._design, self._rollout_spec.memory, self._engine)

    def _get_session(self, name: str) -> Session:
        if name not in self._sessions:
            self._sessions[name] = self._memory.session(
                Principal(name, team=AGENTS_TEAM), self._rollout_spec.memory.namespace
            )
        return self._sessions[name]
