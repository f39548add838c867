"""Maps agents to roles and to actors. It is sent with every job, so an actor restart loses no routing state."""

from dataclasses import dataclass

from ..protocols.access import Principal

AGENTS_TEAM = "agents"
"""The team that every agent of a run belongs to."""


@dataclass(frozen=True, slots=True)
class Roster:
    """Agent `index` has the role `index % len(roles)`, and belongs to the team replica `index // len(roles)`."""

    roles: tuple[str, ...]
    agent_count: int
    actor_names: tuple[str, ...]
    generation: int
    """Rises whenever agents may have moved to other actors."""

    def get_agent_index(self, role: str, episode_number: int) -> int:
        """Assigns episodes to a role's agents round-robin. A role outside `roles` uses the first role's agents."""
        indices = range(self.roles.index(role) if role in self.roles else 0, self.agent_count, len(self.roles))
        return indices[episode_number % len(indices)]

    def get_principal(self, agent_index: int, role: str = "") -> Principal:
        replica_index, role_index = divmod(agent_index, len(self.roles))
        role = role or self.roles[role_index]
        return Principal(f"{role}-{replica_index}", role, AGENTS_TEAM)

    def get_actor_index(self, agent_index: int) -> int:
        return (agent_index // len(self.roles) if self._is_packed else agent_index) % len(self.actor_names)

    def get_episode_numbers(self, actor_index: int) -> range:
        """The episode numbers that an actor cycles through. If it hosts whole replicas, no turn leaves the actor."""
        replica_count = -(-self.agent_count // len(self.roles))
        return range(actor_index, replica_count, len(self.actor_names)) if self._is_packed else range(replica_count)

    @property
    def _is_packed(self) -> bool:
        return self.agent_count // len(self.roles) >= len(self.actor_names)
