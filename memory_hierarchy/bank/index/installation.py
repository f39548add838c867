"""Checks how FAISS is installed, without importing it."""

from functools import cache
from importlib import metadata

from ....protocols.errors import InputError

_BUILDS = ("faiss-cpu", "faiss-gpu", "faiss-gpu-cuvs", "faiss-gpu-cu11", "faiss-gpu-cu12")


@cache
def check_faiss() -> None:
    """FAISS distributions install into the same directory, so two of them leave an unreliable mix of files."""
    builds = [name for name in _BUILDS if any(True for _ in metadata.distributions(name=name))]
    if len(builds) > 1:
        raise InputError(
            f"{' and '.join(builds)} are installed together, and overwrite each other's files. "
            f"Run `pip uninstall -y {' '.join(builds)}`, then install one of them."
        )
