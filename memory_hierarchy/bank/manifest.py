"""A bank's id, shard count and embedder. A directory without a manifest is not a bank."""

import base64
import contextlib
import dataclasses
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from ...protocols.changes import Vectors
from ...protocols.errors import InputError, ServiceError
from ..io.durable import replace_atomically
from ..io.failures import get_remedy
from .database import Database
from .settings import BankSettings

MANIFEST_FILE = "manifest.json"
FORMATS = (1, 2)
"""Format 2 adds `probe` and `embedding_version`."""
EMBEDDING_VERSION = 2
PROBE_TEXT = "Which desk handles a request to reset a forgotten password?"
_MIN_PROBE_SIMILARITY = 0.999
REEMBED_REMEDY = "Use the bank's embedder, or run `latenthive bank reembed`, or export the bank and import it anew."


@dataclass(frozen=True, slots=True)
class Manifest:
    id: str
    shards: int
    embedder: str
    dimensions: int
    format: int = FORMATS[-1]
    probe: str = ""
    """The embedding of `PROBE_TEXT`, as float16 in base64. It identifies the embedder by its output."""
    embedding_version: int = 1
    """1 embeds only a text's first tokens. 2 also embeds the rest, and characters outside the model's vocabulary."""

    def with_probe(self, vector: Vectors) -> Manifest:
        """The manifest of a bank whose embedder gives `vector` for `PROBE_TEXT`."""
        probe = base64.b64encode(vector.astype("<f2").tobytes()).decode()
        return dataclasses.replace(self, dimensions=len(vector), format=FORMATS[-1], probe=probe)

    def check_probe(self, directory: Path, vector: Vectors) -> None:
        self.check_embedder(directory, self.embedder, len(vector))
        if not are_probes_equal(self.probe, self.with_probe(vector).probe):
            raise InputError(
                f"The embedder {self.embedder} no longer gives the vectors that the bank in {directory} holds: its "
                f"weights have changed. {REEMBED_REMEDY}"
            )

    def check_embedder(self, directory: Path, embedder: str, dimensions: int) -> None:
        if (embedder, dimensions) != (self.embedder, self.dimensions):
            raise InputError(
                f"The bank in {directory} was embedded by {self.embedder} ({self.dimensions} dimensions), not by "
                f"{embedder} ({dimensions}). {REEMBED_REMEDY}"
            )


def are_probes_equal(first: str, second: str) -> bool:
    """True also if either is empty, as in a bank of format 1."""
    if not (first and second):
        return True
    if len(first) != len(second):
        return False
    vectors = (np.frombuffer(base64.b64decode(probe), "<f2").astype(np.float32) for probe in (first, second))
    return bool(np.dot(*vectors) >= _MIN_PROBE_SIMILARITY)


def get_shard_directory(directory: Path, index: int) -> Path:
    return Path(directory) / f"shard-{index}"


def create_shard(directory: Path, index: int, manifest: Manifest) -> None:
    """Creates an empty shard in `directory`. `Shard` never does, so that missing files are always detected."""
    with (
        contextlib.closing(Database(get_shard_directory(directory, index), create=True)) as database,
        database.transaction(),
    ):
        if database.get("head", 0) and _read_shard_identity(database)[0] != manifest:
            raise ServiceError(f"{directory} holds a bank's shards but no {MANIFEST_FILE}. Restore it from a backup.")
        database.set("manifest", json.dumps(dataclasses.asdict(manifest)))
        database.set("index", index)


def open_shard(directory: Path, index: int, manifest: Manifest) -> Database:
    database = Database(get_shard_directory(directory, index))
    with contextlib.ExitStack() as cleanup_stack, database.translate_errors():
        cleanup_stack.callback(database.close)
        stored_manifest, stored_index = _read_shard_identity(database)
        stored_manifest.check_embedder(directory, manifest.embedder, manifest.dimensions)
        if (stored_manifest, stored_index) != (manifest, index):
            raise InputError(
                f"{database.path.parent} is not shard {index} of this bank. Restore the correct directory."
            )
        cleanup_stack.pop_all()
    return database


def _read_shard_identity(database: Database) -> tuple[Manifest, int]:
    return Manifest(**json.loads(database.get("manifest"))), database.get("index")


def read_manifest(directory: Path) -> Manifest:
    path = Path(directory) / MANIFEST_FILE
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] not in FORMATS:
            raise InputError(
                f"{path} has format {fields['format']}, which is newer than this release. Upgrade latenthive."
            )
        return Manifest(**fields)
    except FileNotFoundError:
        raise InputError(
            f"There is no bank in {directory}. Add entries to it first, or specify another directory."
        ) from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ServiceError(f"Cannot read {path}: {error}. Restore it from a backup.") from error


def read_embedding_version(directory: Path) -> int:
    """The embedding version of the bank in `directory`, or `EMBEDDING_VERSION` if there is no bank."""
    return read_manifest(directory).embedding_version if (directory / MANIFEST_FILE).exists() else EMBEDDING_VERSION


def write_manifest(directory: Path, manifest: Manifest) -> None:
    with replace_atomically(Path(directory) / MANIFEST_FILE) as file:
        file.write(json.dumps(dataclasses.asdict(manifest), indent=2).encode())


def open_manifest(
    directory: Path,
    embedder: str,
    dimensions: int,
    settings: BankSettings,
    create: Callable[[Path, int, Manifest], None] = create_shard,
    probe: Vectors | None = None,
) -> Manifest:
    """The manifest of the bank in `directory`, which is created first if there is none.

    For shards on other hosts, `create` runs `create_shard` there. `probe` embeds `PROBE_TEXT`.
    """
    directory = Path(directory)
    if not (directory / MANIFEST_FILE).exists():
        template = Manifest("", 0, embedder, dimensions, embedding_version=EMBEDDING_VERSION)
        create_bank(directory, template if probe is None else template.with_probe(probe), settings, create)
    manifest = read_manifest(directory)
    manifest.check_embedder(directory, embedder, dimensions)
    if probe is not None:
        manifest.check_probe(directory, probe)
    return manifest


def make_manifest_template(embedder: str, probe: Vectors) -> Manifest:
    """A template for `create_bank`."""
    return Manifest("", 0, embedder, len(probe), embedding_version=EMBEDDING_VERSION).with_probe(probe)


def create_bank(
    directory: Path,
    template: Manifest,
    settings: BankSettings,
    create: Callable[[Path, int, Manifest], None] = create_shard,
) -> None:
    """Creates a bank for `template`'s embedder, unless another process has just created one."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(directory / "create.lock", timeout=60):
            if not (directory / MANIFEST_FILE).exists():
                manifest = dataclasses.replace(template, id=uuid.uuid4().hex, shards=settings.shards)
                for index in range(manifest.shards):
                    create(directory, index, manifest)
                write_manifest(directory, manifest)
    except OSError as error:
        raise ServiceError(f"Cannot create a bank in {directory}: {error}. {get_remedy(error)}") from error
