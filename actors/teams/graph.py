"""Teams whose flow is fixed in advance."""

from collections.abc import Awaitable, Iterable, Mapping, Sequence

from ...protocols.errors import InputError
from ...protocols.trajectories import Role
from ..runtime.concurrency import gather_or_cancel
from .base import Ask, Reply, Team


async def together(turns: Iterable[Awaitable[Reply]]) -> list[Reply]:
    """Runs turns concurrently. If one fails, the others are cancelled and its own error is raised."""
    return await gather_or_cancel(turns)


def graph_team(reads: Mapping[Role, Sequence[Role]]) -> Team:
    """Each role runs once, after the roles that it reads. The reply of the role listed last is the action."""
    if not reads:
        raise InputError("A team needs at least one role.")
    layers = _compute_layers(reads)
    final_role = list(reads)[-1]

    async def run_team(ask: Ask) -> Reply:
        replies_by_role: dict[Role, Reply] = {}
        for layer in layers:
            replies = await together(ask(role, [replies_by_role[parent] for parent in reads[role]]) for role in layer)
            replies_by_role.update(zip(layer, replies, strict=True))
        return replies_by_role[final_role]

    return Team(tuple(role for layer in layers for role in layer), run_team)


def _compute_layers(reads: Mapping[Role, Sequence[Role]]) -> list[list[Role]]:
    """Topological layers of roles. Turns thus start in a deterministic order, which replay requires."""
    layers: list[list[Role]] = []
    scheduled_roles: set[Role] = set()
    while pending_roles := [role for role in reads if role not in scheduled_roles]:
        layer = [role for role in pending_roles if scheduled_roles.issuperset(reads[role])]
        if not layer:
            names = ", ".join(role.name for role in pending_roles)
            raise InputError(
                f"These roles have unsatisfiable dependencies: {names}. Remove the cycle, or add the missing role."
            )
        layers.append(layer)
        scheduled_roles.update(layer)
    return layers
