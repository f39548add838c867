"""Holds an actor's finished training groups until their step commits. Learners fetch them from here."""

from dataclasses import dataclass

from ..protocols.rollouts import Group


@dataclass(frozen=True, slots=True)
class GroupReference:
    actor_name: str
    queue_id: str
    """Identifies one run of the training loop."""
    number: int


class GroupOutbox:
    """Pacing bounds it: at most `max_lag + 1` steps of groups are uncommitted."""

    def __init__(self, actor_name: str) -> None:
        self._actor_name = actor_name
        self._groups: dict[GroupReference, Group] = {}

    def put(self, queue_id: str, number: int, group: Group, committed_count: int) -> GroupReference:
        """Drops the groups numbered below `committed_count`, and those of other queues."""
        for old in [old for old in self._groups if old.queue_id != queue_id or old.number < committed_count]:
            del self._groups[old]
        reference = GroupReference(self._actor_name, queue_id, number)
        self._groups[reference] = group
        return reference

    def get(self, reference: GroupReference) -> Group | None:
        """None if the actor has restarted since it ran the group."""
        return self._groups.get(reference)
