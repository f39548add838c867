"""Finds a team, a task kind or a design by its built-in name or by import path."""

import os
import pkgutil
import sys
from collections.abc import Mapping

from ..protocols.errors import InputError


def resolve_plugin[T](name: str, registry: Mapping[str, T], kind: str) -> T:
    if name in registry:
        return registry[name]
    if ":" not in name:
        raise InputError(
            f"Unknown {kind} {name!r}. Choose from {', '.join(registry)}, or give your own as module:name."
        )
    # A console script's sys.path lacks the current directory. Append it last, so that it shadows no library.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import the {kind} {name!r}: {error}. Put its module in the current directory or on PYTHONPATH."
        ) from None
