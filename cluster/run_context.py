"""The state of an open hive, which the API, the training stages and the endpoint share."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..actors.episode_runner import RolloutSpec
from ..memory_hierarchy.designs.base import MemoryRequest
from ..memory_hierarchy.memory import Session
from ..protocols.errors import InputError
from ..protocols.generation import Message
from ..protocols.latents import ComposerVersion
from ..protocols.levels import Level
from ..protocols.reads import Query
from ..protocols.trajectories import Role
from .config import Config
from .conversation import Conversation, add_system_prompt, collect_roles, extract_task, to_messages
from .deployment.deployment import Deployment
from .deployment.population import Population, make_rollout_spec
from .storage.metrics_log import StatusCallback
from .storage.run_directory import RunDirectory
from .training.composer_registry import ComposerRegistry


@dataclass(eq=False, repr=False)
class RunContext:
    config: Config
    run_directory: RunDirectory
    deployment: Deployment
    population: Population
    session: Session
    """The owner's session, in the configured namespace."""
    versions: ComposerRegistry
    on_status: StatusCallback
    _logged_warnings: set[str] = field(default_factory=set, init=False)

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        return collect_roles(self.config)

    @functools.cached_property
    def default_spec(self) -> RolloutSpec:
        return make_rollout_spec(self.config, None)

    def choose_design(self, config: Config | None = None) -> str:
        """The effective memory design. Another replaces `latent` while its composer is untrained, or is worse."""
        config, progress = config or self.config, self.versions.progress
        memory = config.memory
        if memory.design != "latent" or config.simulation.enabled:
            return memory.design
        if progress.current is None and memory.text_until_trained:
            self._warn_once("The composer is untrained, so the agents answer from text memory.")
            return "text"
        if progress.fallback_design and memory.fall_back:
            self._warn_once(
                f"memory.design={progress.fallback_design} beat latent memory on the validation tasks, so the agents "
                "use it. Set memory.fall_back=false to use latent memory."
            )
            return progress.fallback_design
        return memory.design

    def make_rollout_specs(
        self, composer: ComposerVersion, temperature: float = 0.0, design: str | None = None
    ) -> list[RolloutSpec]:
        """One RolloutSpec for each team that the composer trains on."""
        config = self.config.override({"memory.design": design}) if design else self.config
        teams, tokens = (config.team.name, *config.team.also), (self.session.token,)
        return [replace(make_rollout_spec(config, composer, temperature, team), tokens=tokens) for team in teams]

    def make_turn_spec(
        self, composer: ComposerVersion, namespace: str | None, level: Level | None, design: str | None = None
    ) -> RolloutSpec:
        """For a turn outside any team."""
        namespace = self.config.memory.namespace if namespace is None else namespace
        memory = self.default_spec.memory.model_copy(
            update={"namespace": namespace, "design": design or self.choose_design()}
        )
        return replace(self.default_spec, memory=memory, composer=composer, level=level)

    def make_turn_input(self, conversation: Conversation, role: Role) -> tuple[MemoryRequest, Sequence[Message]]:
        messages = to_messages(conversation)
        return MemoryRequest("", extract_task(messages), role), add_system_prompt(messages, role, self.config)

    def make_query(self, task: str, k: int | None, namespace: str | None) -> Query:
        return Query(task, self.config.memory.k if k is None else k, "", () if namespace is None else (namespace,))

    def resolve_role(self, role: Role | str | None) -> Role:
        if isinstance(role, Role):
            return role
        if role is not None and role not in self.roles:
            raise InputError(f"Unknown role {role!r}. Choose from {', '.join(self.roles)}, or give a Role.")
        return self.default_spec.team.roles[0] if role is None else self.roles[role]

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logging.getLogger(__name__).warning(message)
