"""Lets many cells share one running hive, and one trained composer."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from ...actors.tasks.base import Task
from ...protocols.access import OWNER
from ...protocols.codec import compute_digest
from ...protocols.errors import InputError
from ..async_hive import AsyncHive
from ..config import Config, iterate_config_keys
from ..deployment.default_grants import grant_default_rights
from .base import StudyContext


def reset_config_keys(config: Config, *prefixes: str, to: Config | None = None) -> Config:
    """Resets the keys that start with one of `prefixes` to their defaults, or to their values in `to`."""
    to = to or Config()
    return config.override({key: attrgetter(key)(to) for key, _ in iterate_config_keys() if key.startswith(prefixes)})


def get_training_directory(context: StudyContext, config: Config, tasks_digest: str = "") -> Path:
    """The run directory for `config` and the tasks with digest `tasks_digest`, shared by the whole study."""
    return context.output_directory / "runs" / compute_digest(config.model_dump_json(), tasks_digest)[:12]


def compute_data_digest(*splits: Sequence[Task]) -> str:
    """Covers the gold answers too, which task ids do not."""
    return compute_digest(*(repr([(task.id, task.instructions, task.gold) for task in tasks]) for tasks in splits))


async def create_isolated_hive(hive: AsyncHive, config: Config, context: StudyContext) -> AsyncHive:
    """A hive on the same actors with a cell's `config` and a new namespace, which isolates its entries and caches."""
    config = config.override({"memory.namespace": f"cell-{uuid.uuid4().hex[:12]}"})
    await grant_default_rights(hive.deployment.bank, config.memory.namespace)
    session = hive.deployment.memory.session(OWNER, config.memory.namespace)
    deployment = replace(hive.deployment, config=config)
    return replace(hive, config=config, deployment=deployment, session=session, on_status=context.watch)


def require_real_models(config: Config) -> None:
    if config.simulation.enabled:
        raise InputError(
            "This study trains and scores, which needs real models, got simulation.enabled=true. Set it to false."
        )
