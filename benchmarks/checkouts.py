"""Runs a subprocess on another checkout's source, with this environment's interpreter and libraries."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latenthive.cluster.services import redis_binary

CURRENT_CHECKOUT = Path(__file__).parents[1]


@contextmanager
def make_environment(checkout: Path) -> Iterator[dict[str, str]]:
    """Environment variables under which `latenthive` is imported from `checkout`, with the same Redis server."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "latenthive").symlink_to(checkout.resolve())
        search_path = os.pathsep.join([os.path.dirname(redis_binary.find_server()), os.environ["PATH"]])
        yield os.environ | {"PYTHONPATH": directory, "PATH": search_path}
