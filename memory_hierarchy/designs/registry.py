"""The memory designs, by name."""

from collections.abc import Callable

from ...protocols.errors import InputError
from ..plugins import resolve_plugin
from .base import Design
from .baselines import Generative, GMemory, MetaGPT, Voyager
from .latent import Latent
from .settings import MemorySettings
from .text import Text

DESIGNS: dict[str, Callable[[], Design]] = {
    "none": Design,
    "text": Text,
    "latent": Latent,
    "metagpt": MetaGPT,
    "voyager": Voyager,
    "generative": Generative,
    "gmemory": GMemory,
}


def make_design(settings: MemorySettings) -> Design:
    """Builds a design from DESIGNS or an import path. All the agents of an actor share it."""
    entry = resolve_plugin(settings.design, DESIGNS, "memory design")
    try:
        design = entry() if callable(entry) else entry
    except TypeError as error:
        raise InputError(f"The memory design {settings.design!r} cannot be built without arguments: {error}") from error
    if not isinstance(design, Design):
        raise InputError(f"memory.design={settings.design!r} is not a Design. Name a subclass or an instance of it.")
    return design
