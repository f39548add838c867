"""Config, start-up, the Python API, the CLI and the HTTP endpoint."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .async_hive import AsyncHive
    from .config import Config
    from .hive import Hive

__all__ = ["AsyncHive", "Config", "Hive"]

_MODULES = {"AsyncHive": ".async_hive", "Config": ".config", "Hive": ".hive"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line does not import Ray to print its help.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
