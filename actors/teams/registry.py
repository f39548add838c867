"""The registry of built-in teams."""

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from ...memory_hierarchy.plugins import resolve_plugin
from ...protocols.errors import InputError
from ...protocols.trajectories import Role
from .base import Ask, Reply, Team
from .dylan import make_dylan_team
from .graph import graph_team
from .macnet import make_macnet_team
from .roles import ACTOR, ASSISTANT, CRITIC, OPENING_PROXY, SUMMARISER, USER_PROXY
from .settings import TeamSettings

TEAMS: dict[str, Team | Callable[[TeamSettings, int], Team]] = {
    "solo": graph_team({ASSISTANT: []}),
    "autogen": graph_team({ASSISTANT: [], USER_PROXY: [ASSISTANT]}),
    "macnet": make_macnet_team,
    "camel": graph_team({OPENING_PROXY: [], ACTOR: [OPENING_PROXY], CRITIC: [ACTOR], SUMMARISER: [ACTOR, CRITIC]}),
    "dylan": make_dylan_team,
}


class _MemberAsk:
    """Rejects roles outside the team, and applies `team.instructions`."""

    def __init__(self, ask: Ask, team_name: str, role_names: Container[str], settings: TeamSettings) -> None:
        self.task_id, self.question = ask.task_id, ask.question
        self._ask = ask
        self._team_name = team_name
        self._role_names = role_names
        self._settings = settings

    async def __call__(self, role: Role, context: Sequence[Reply] = (), /) -> Reply:
        if role.name not in self._role_names:
            raise InputError(
                f"Team {self._team_name!r} asked {role.name!r}, which is not among its roles. Add it to them."
            )
        return await self._ask(_apply_instructions(role, self._settings), context)

    def record_decision(self, name: str, choice_index: int, logprob: float | None = None) -> None:
        self._ask.record_decision(name, choice_index, logprob)


def make_team(name: str, settings: TeamSettings, seed: int) -> Team:
    """Builds a registered team, or the one at an import path, with the configured system prompts."""
    team = _build_team(name, settings, seed)
    if settings.instructions:
        _reject_unknown_roles(name, settings, seed)
    roles = {role.name: _apply_instructions(role, settings) for role in team.roles}

    async def run_team(ask: Ask) -> Reply:
        action = await team.play(_MemberAsk(ask, name, roles, settings))
        if not isinstance(action, Reply):
            raise InputError(f"Team {name!r} returned a {type(action).__name__}. Return a Reply from `ask`.")
        return action

    return Team(tuple(roles.values()), run_team)


def _build_team(name: str, settings: TeamSettings, seed: int) -> Team:
    entry = resolve_plugin(name, TEAMS, "team")
    try:
        team = entry(settings, seed) if callable(entry) else entry
    except TypeError as error:
        raise InputError(f"Team {name!r} cannot be built from (settings, seed): {error}") from error
    if not isinstance(team, Team):
        raise InputError(f"{name!r} is not a Team. Name a Team, or a function of (settings, seed) that returns one.")
    names = [role.name for role in team.roles]
    if not names or len(set(names)) < len(names):
        raise InputError(f"Team {name!r} has the roles {names}. Give it at least one role, with unique names.")
    return team


def _get_role_family(role: Role) -> str:
    return re.sub(r"(_\d+)+$", "", role.name)


def _apply_instructions(role: Role, settings: TeamSettings) -> Role:
    if not (prompts := settings.instructions):
        return role
    return replace(role, instructions=prompts.get(role.name, prompts.get(_get_role_family(role), role.instructions)))


def _reject_unknown_roles(name: str, settings: TeamSettings, seed: int) -> None:
    # Every built-in team counts, so that one config can be evaluated on teams that it was not trained with.
    teams = [_build_team(team_name, settings, seed) for team_name in {name, settings.name, *settings.also, *TEAMS}]
    known_names = {label for team in teams for role in team.roles for label in (role.name, _get_role_family(role))}
    if unknown_names := sorted(settings.instructions.keys() - known_names):
        raise InputError(
            f"team.instructions has unknown roles {unknown_names}. Choose from: {', '.join(sorted(known_names))}."
        )
