"""Derives the role and the task of a conversation that does not come from a team."""

from collections.abc import Iterable, Mapping, Sequence

from ..actors.tasks.base import task_id
from ..actors.teams.registry import TEAMS, make_team
from ..protocols.entries import Origin
from ..protocols.errors import InputError
from ..protocols.generation import Message
from ..protocols.trajectories import Role, Trajectory
from .config import Config

Conversation = str | Sequence[Message]
"""A task, or messages whose first user message is the task."""


def collect_roles(config: Config) -> dict[str, Role]:
    """The configured team's roles first, then those of every other team, then `serve.roles`."""
    roles: dict[str, Role] = {}
    for team in (config.team.name, *config.team.also, *TEAMS):
        for role in make_team(team, config.team, config.seed).roles:
            roles.setdefault(role.name, role)
    return roles | {name: Role(name, profile, answers=False) for name, profile in config.serve.roles.items()}


def extract_task(messages: Sequence[Message]) -> str:
    """The first user message. Later ones are agents' replies or follow-ups, which would retrieve other tasks."""
    for message in messages:
        if message.speaker == "user":
            return message.text.strip()
    raise InputError("The conversation has no user message. Add one that states the task.")


def add_system_prompt(messages: Sequence[Message], role: Role, config: Config) -> tuple[Message, ...]:
    """Prepends the team system prompt of `role`, unless `messages` already has a system message."""
    system = "\n".join(filter(None, (role.instructions, config.tasks.instructions)))
    if not system or any(message.speaker == "system" for message in messages):
        return tuple(messages)
    return Message("system", system), *messages


def to_messages(conversation: Conversation) -> Sequence[Message]:
    if isinstance(conversation, str):
        return (Message("user", conversation),)
    if not all(isinstance(message, Message) for message in conversation):
        raise InputError('conversation must be a str, or a list such as [Message("user", "...")].')
    return conversation


def to_trajectories(runs: Mapping[str, str] | Iterable[Trajectory]) -> tuple[list[Trajectory], Origin]:
    """Answers by task count as demonstrations."""
    if isinstance(runs, Mapping):
        if not all(isinstance(text, str) for pair in runs.items() for text in pair):
            raise InputError("Tasks and answers must be text. Convert them with str().")
        return [
            Trajectory(task_id(str(task)), str(task), str(answer)) for task, answer in runs.items()
        ], "demonstration"
    trajectories = list(runs)
    if not all(isinstance(trajectory, Trajectory) for trajectory in trajectories):
        raise InputError("remember takes {task: answer}, or a list of Trajectory.")
    return trajectories, "original"
