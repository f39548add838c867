"""The async Python API. `Hive` wraps it in blocking calls for scripts and notebooks."""

import contextlib
import functools
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..actors.episode_runner import EpisodeRunner, RolloutSpec
from ..actors.runtime.concurrency import map_ordered
from ..actors.tasks.base import Task
from ..actors.tasks.loading import load_tasks
from ..actors.tasks.selection import count_distinct_tasks, fingerprint_answers, sample_tasks, split_tasks
from ..actors.turn_executor import Briefing
from ..protocols.access import OWNER
from ..protocols.episode_records import Episode, Spoken
from ..protocols.errors import InputError
from ..protocols.generation import Sampling
from ..protocols.latents import ComposerVersion
from ..protocols.levels import Level
from ..protocols.reads import Recall, Retrieval
from ..protocols.trajectories import Role, Trajectory
from .agent import AsyncAgent
from .config import Config, Overrides
from .conversation import Conversation, to_trajectories
from .deployment.default_grants import grant_default_rights
from .deployment.deployment import deploy_actors
from .deployment.population import Population, make_rollout_spec
from .evaluation import Score, evaluate_tasks, score_neighbour
from .reply_limits import choose_max_new_tokens
from .run_context import RunContext
from .services.start import Services
from .storage.metrics_log import Status, StatusCallback
from .storage.run_directory import RunDirectory
from .storage.scrubbing import scrub_run_directory
from .task_skipping import TaskSkipper
from .training.bank_seeding import seed_bank
from .training.composer_registry import ComposerRegistry
from .training.learners import Learners
from .training.lmpo import run_lmpo
from .training.progress import Progress
from .training.warm_start import run_warm_start

Tasks = str | Path | Iterable[Task]
"""Tasks, or a source to load them from."""

_PER_CALL_KEY_PREFIXES = ("seed", "team.", "memory.", "sampling.", "tasks.", "lmpo.group_size", "lmpo.temperature")


class AsyncHive(RunContext):
    def get_agent(self, index: int) -> AsyncAgent:
        """Agent `index` has role number `index` modulo the role count."""
        self.population.check_agent_index(index)
        if index not in self._agents:
            self._agents[index] = AsyncAgent(self, index)
        return self._agents[index]

    async def remember(
        self, runs: Mapping[str, str] | Iterable[Trajectory], namespace: str | None = None, *, write_id: str = ""
    ) -> list[str]:
        """Durably stores answers by task, or trajectories. The last write of a task wins. Returns the entry ids.

        A call with a `write_id` is idempotent: a retry undoes neither a later write nor `forget`, and returns "" for
        a trajectory that has been forgotten.
        """
        trajectories, origin = to_trajectories(runs)
        return await self.session.remember(
            trajectories, origin, namespace=namespace, write_id=write_id, on_repeat="restore"
        )

    async def forget(self, id: str) -> int:
        """Permanently removes an entry, its revisions and their reflections. Returns the count of removed entries."""
        return await self.session.forget(id)

    async def search(
        self, task: str, k: int | None = None, *, namespace: str | None = None, level: Level | None = None
    ) -> Retrieval:
        """The successful trajectories of the `k` most similar tasks, best first."""
        return await self.session.retrieve(self.make_query(task, k, namespace), level)

    async def recall(
        self,
        task: str,
        role: Role | str | None = None,
        k: int | None = None,
        *,
        namespace: str | None = None,
        level: Level | None = None,
    ) -> Recall:
        """The latents that `generate` would give `role`, and the `k` or fewer runs that the composer read for them."""
        query, candidate_count = self.make_query(task, k, namespace), self.default_spec.memory.candidates or 0
        query = replace(query, k=max(query.k, candidate_count), max_sources=query.k)
        with self.versions.pin_version() as version:
            recall = await self.session.recall(query, self.resolve_role(role), level, version)
        return recall.keep_selected_hits()

    async def brief(
        self,
        conversation: Conversation,
        role: Role | str | None = None,
        *,
        namespace: str | None = None,
        level: Level | None = None,
    ) -> Briefing:
        """The messages and latents that `generate` would send to the engine. See `model_inputs` for your own model."""
        request, messages = self.make_turn_input(conversation, self.resolve_role(role))
        with self.versions.pin_version() as version:
            spec = self._make_owner_spec(version, namespace, level)
            briefing = await self.population.prepare_turn(spec, request, messages)
        self.session.observe(briefing.token)
        return briefing

    async def generate(
        self,
        conversation: Conversation,
        role: Role | str | None = None,
        sampling: Sampling | None = None,
        *,
        namespace: str | None = None,
        level: Level | None = None,
    ) -> Spoken:
        """Runs one turn of `role` with its memory, and stores nothing. Decoding is greedy unless `sampling` is set."""
        request, messages = self.make_turn_input(conversation, self.resolve_role(role))
        with self.versions.pin_version() as version:
            spec = self._make_owner_spec(version, namespace, level)
            turn_result = await self.population.run_turn(spec, request, messages, sampling or spec.sampling)
        self.session.observe(turn_result.token)
        return turn_result

    def serve(self, key: str, port: int = 0, host: str = "127.0.0.1") -> contextlib.AbstractAsyncContextManager[str]:
        """Runs the OpenAI-compatible endpoint during a block, and yields its base URL. Port 0 selects a free port."""
        from .server.lifecycle import run_server

        return run_server(self, key, host, port)

    async def train(self, tasks: Tasks) -> Progress:
        """Seeds the bank, warm-starts and runs LMPO, resuming from the run directory's progress.

        If `tasks` differ from the previous call's, all three stages run again from the current composer.
        """
        self._require_real_models()
        tasks = self._resolve_tasks(tasks, self.config)
        with self.versions.claim_training():
            has_new_tasks = self.versions.begin_tasks(fingerprint_answers(tasks), self._has_new_task_files())
            self.run_directory.save_config(self.config)
            config = await self._resolve_max_new_tokens(self.config, tasks)
            await self.versions.publish()
            context = replace(self, config=config)
            await seed_bank(context, tasks, has_new_tasks)
            if config.trains_composer:
                # Validation tasks stay in the bank, where every other task can retrieve them.
                validation_count = min(config.run.validation, count_distinct_tasks(tasks) // 4)
                training_tasks, validation_tasks = split_tasks(tasks, validation_count, "validation")
                with Learners(self.deployment, self.versions) as learners:
                    await run_warm_start(context, learners, training_tasks)
                    await run_lmpo(context, learners, training_tasks, validation_tasks or training_tasks)
        return self.versions.progress

    async def evaluate(
        self,
        tasks: Tasks,
        limit: int | None = None,
        overrides: Overrides = (),
        *,
        online: bool = False,
        label: str = "Evaluating",
        on_episode: Callable[[Episode], None] | None = None,
    ) -> Score:
        """Runs one greedy episode per task. With `online`, episodes are stored in the bank; otherwise nothing is."""
        self._require_real_models()
        config = self._apply_call_overrides(overrides)
        config = config.override({"memory.design": self.choose_design(config)})
        tasks = self._resolve_tasks(tasks, config)
        selected_tasks = sample_tasks(tasks, limit, config.seed)
        config = await self._resolve_max_new_tokens(config, tasks)
        with self.versions.pin_version() as version:
            spec = replace(make_rollout_spec(config, version), tokens=(self.session.token,))
            return await evaluate_tasks(
                self.population,
                selected_tasks,
                spec,
                online=online,
                label=label,
                on_status=self.on_status,
                on_episode=on_episode,
            )

    async def evaluate_neighbours(self, tasks: Tasks, limit: int | None = None) -> Score:
        """The model-free baseline: each task gets the answer of the nearest successful trajectory."""
        config = self._apply_call_overrides({"memory.retrieval": "nearest"})
        spec = replace(make_rollout_spec(config, None), principal=OWNER, tokens=(self.session.token,))
        selected_tasks = sample_tasks(self._resolve_tasks(tasks, config), limit, config.seed)
        return replace(await evaluate_tasks(self.population, selected_tasks, spec, score_neighbour), memory="")

    def groups(
        self, tasks: Tasks, limit: int | None = None, overrides: Overrides = ()
    ) -> AsyncGenerator[list[Episode]]:
        """Yields one group of sampled episodes per task, in task order. An ungradable task yields an empty group."""
        return self.map_groups(list, tasks, limit, overrides)

    async def map_groups[T](
        self,
        convert: Callable[[list[Episode]], T],
        tasks: Tasks,
        limit: int | None = None,
        overrides: Overrides = (),
        first_index: int = 0,
    ) -> AsyncGenerator[T]:
        """Like `groups`, but yields `convert(group)`, computed in the actor that ran the group.

        Tasks before `first_index` are skipped, without changing the seeds of the others.
        """
        config = self._apply_call_overrides(overrides)
        selected_tasks, group_size = self._resolve_tasks(tasks, config), config.lmpo.group_size
        config = await self._resolve_max_new_tokens(config, selected_tasks)
        selected_tasks = sample_tasks(selected_tasks, limit, config.seed) if limit else selected_tasks
        occurrences, jobs, skipper = Counter[str](), [], TaskSkipper(len(selected_tasks))
        for task in selected_tasks:
            jobs.append((task, occurrences[task.id] * group_size))  # A repeated task gets new seeds.
            occurrences[task.id] += 1
        with self.versions.pin_version() as version:
            spec = replace(make_rollout_spec(config, version, config.lmpo.temperature), tokens=(self.session.token,))

            def run_group(job: tuple[Task, int]) -> Awaitable[T | None]:
                task, first_sample = job
                run_job = self.population.run_job
                return skipper.run(task, run_job(_convert_group, spec, task, group_size, first_sample, convert))

            completed_count, concurrency = first_index, -(-self.population.capacity // group_size)
            self.on_status(Status("Collecting", completed_count, len(selected_tasks)))
            async with contextlib.aclosing(map_ordered(run_group, jobs[first_index:], concurrency)) as results:
                async for result in results:
                    completed_count += 1
                    self.on_status(Status("Collecting", completed_count, len(selected_tasks)))
                    yield convert([]) if result is None else result

    async def replay(self, task: Task, episode: Episode, from_turn: int = 0, overrides: Overrides = ()) -> Episode:
        """Takes the turns before `from_turn` from `episode`, and runs the others again with its seeds and composer.

        They read the bank as it is now. `overrides` are those of the call that recorded the episode.
        """
        if task.id != episode.trajectory.task_id or not 0 <= from_turn <= len(episode.turns):
            raise InputError(
                f"replay takes the episode's own task, and from_turn from 0 to {len(episode.turns)}, got {from_turn}."
            )
        config = self._apply_call_overrides(overrides).override({"seed": episode.seed})
        spec = replace(
            make_rollout_spec(config, episode.composer_version, team_name=episode.team_name),
            memory=config.agent_memory.model_copy(update={"design": episode.design_name}),
            sampling=replace(episode.turns[0].sampling, seed=episode.seed),
            tokens=(self.session.token,),
        )
        recorded_turns = episode.get_turns_by_key(from_turn)
        return await self.population.run_job(
            EpisodeRunner.run_episode, spec, task, episode.sample_index, recorded_turns
        )

    async def collect(self, tasks: Tasks, limit: int | None = None, overrides: Overrides = ()) -> list[list[Episode]]:
        """Returns the output of `groups` as a list."""
        return [group async for group in self.groups(tasks, limit, overrides)]

    async def scale(self, *, agents: int | None = None, actors: int | None = None, engines: int | None = None) -> None:
        """Adds or removes agents, their actors and engines, also while other calls run. No turn is lost."""
        if engines is not None:
            if engines < 1:
                raise InputError(f"engines must be at least 1, got engines={engines}.")
            await self.deployment.engines.resize(engines)
        if agents is not None or actors is not None:
            await self.population.resize(self.population.size if agents is None else agents, actors)

    async def _resolve_max_new_tokens(self, config: Config, tasks: Sequence[Task]) -> Config:
        if config.sampling.max_new_tokens is not None:
            return config
        with self.population.acquire_engine("") as engine:
            return config.override({"sampling.max_new_tokens": await choose_max_new_tokens(tasks, engine)})

    def _has_new_task_files(self) -> bool:
        return self.run_directory.load_config().run.tasks != self.config.run.tasks

    @functools.cached_property
    def _agents(self) -> dict[int, AsyncAgent]:
        return {}

    def _make_owner_spec(self, version: ComposerVersion, namespace: str | None, level: Level | None) -> RolloutSpec:
        return replace(self.make_turn_spec(version, namespace, level), principal=OWNER, tokens=(self.session.token,))

    def _require_real_models(self) -> None:
        if self.config.simulation.enabled:
            raise InputError("Simulated models cannot be trained or scored. Set simulation.enabled=false.")

    def _apply_call_overrides(self, overrides: Overrides) -> Config:
        config = self.config.override(overrides)
        for key in config.list_differing_keys(self.config):
            if not key.startswith(_PER_CALL_KEY_PREFIXES) or key in ("memory.embedder", "memory.namespace"):
                raise InputError(f"{key} cannot change while the hive is open. Set it in the config passed to Hive.")
        return config

    @staticmethod
    def _resolve_tasks(tasks: Tasks, config: Config) -> Sequence[Task]:
        loaded_tasks = load_tasks(str(tasks), config.tasks) if isinstance(tasks, str | Path) else list(tasks)
        if not loaded_tasks:
            raise InputError("tasks is empty. Pass at least one task.")
        return loaded_tasks


async def _convert_group[T](
    runner: EpisodeRunner, task: Task, group_size: int, first_sample: int, convert: Callable[[list[Episode]], T]
) -> T:
    return convert(await runner.run_group(task, group_size, first_sample))


@contextlib.asynccontextmanager
async def open_hive(
    run_directory: RunDirectory,
    config: Config,
    services: Services,
    on_status: StatusCallback,
    bank_directory: Path,
    history_directory: Path | None,
) -> AsyncIterator[AsyncHive]:
    async with deploy_actors(
        config, run_directory, services, bank_directory=bank_directory, history_directory=history_directory
    ) as deployment:
        await grant_default_rights(deployment.bank, config.memory.namespace)
        population = Population(deployment)
        await population.resize(config.cluster.agents, config.cluster.agent_actors)
        deployment.memory.on_forget = lambda forgotten: scrub_run_directory(
            run_directory, deployment.bank, forgotten.wording_key
        )
        await scrub_run_directory(run_directory, deployment.bank)
        session = deployment.memory.session(OWNER, config.memory.namespace)
        registry = await ComposerRegistry.open(deployment, run_directory)
        yield AsyncHive(config, run_directory, deployment, population, session, registry, on_status)
        # Scrub again at shutdown: an agent's session may have forgotten an entry.
        await scrub_run_directory(run_directory, deployment.bank)
