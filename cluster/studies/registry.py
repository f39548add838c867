"""The kinds of study, by name. Each has a built-in study file of the same name beside this module."""

from typing import Any

from .base import StudyKind
from .lag import LagStudy
from .memory import MemoryStudy
from .scaling.study import ScalingStudy
from .staleness.study import StalenessStudy

STUDY_KINDS: dict[str, StudyKind[Any]] = {
    "staleness": StalenessStudy(),
    "lag": LagStudy(),
    "scaling": ScalingStudy(),
    "memory": MemoryStudy(),
}
