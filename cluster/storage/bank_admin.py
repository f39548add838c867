"""Administration of a run directory's bank, on one node or on several."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Self

from ...memory_hierarchy.bank import admin
from ...memory_hierarchy.bank.admin.contents import (
    BankReader,
    EmbedFunction,
    ProgressCallback,
)
from ...memory_hierarchy.bank.admin.distribution import recover_and_read_manifest
from ...memory_hierarchy.bank.admin.exchange import ExportFile, ImportResult
from ...memory_hierarchy.bank.admin.nodes import SINGLE_NODE, OtherNodes
from ...memory_hierarchy.bank.admin.rebuilding import check_shard_count, copy_resharded
from ...memory_hierarchy.bank.admin.staging import (
    get_staging_directory,
    is_distribution_pending,
    is_missing_or_empty,
    recover_replacement,
)
from ...memory_hierarchy.bank.client import Bank, BankStats, ForgetResult
from ...memory_hierarchy.bank.index.installation import check_faiss
from ...memory_hierarchy.bank.manifest import (
    MANIFEST_FILE,
    PROBE_TEXT,
    REEMBED_REMEDY,
    Manifest,
    create_bank,
    get_shard_directory,
    make_manifest_template,
    read_embedding_version,
    read_manifest,
)
from ...memory_hierarchy.memory import Memory
from ...memory_hierarchy.models.embedding_process import EmbedderProcess
from ...protocols.access import OWNER, Grant, Right, check_name
from ...protocols.changes import Vectors
from ...protocols.errors import HiveError, InputError, ServiceError
from ...protocols.reads import Hit, Query
from ...protocols.trajectories import Trajectory
from ...protocols.versions import Version
from ..config import Config, Overrides, load_config
from ..deployment.default_grants import grant_default_rights
from .run_directory import RunDirectory
from .scrubbing import scrub_run_directory

_WRITE_BATCH_SIZE = 512

logger = logging.getLogger(__name__)


class BankAdmin:
    """Methods that write lock the run directory. `namespace=None` means the configured one, or all where that applies.

    Use it in a `with` block, whose exit closes any connection to the cluster.
    """

    def __init__(self, path: Path, overrides: Overrides | None = None, create: bool = False) -> None:
        self.run_directory = RunDirectory(path) if create else RunDirectory(path).require_exists()
        self.config = self.run_directory.load_config(overrides)
        # While the directory is locked no cache exists, so writes need not wait for leases to expire.
        self._settings = self.config.bank.model_copy(update={"lease_seconds": 0.01})
        self._stack = contextlib.ExitStack()
        self._nodes: OtherNodes | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def load_manifest(self) -> Manifest:
        return recover_and_read_manifest(self.run_directory.bank, self._connect_nodes())

    def back_up(self, target: Path) -> Manifest:
        attachments = {self.run_directory.config.name: self.run_directory.config.read_bytes()}
        return admin.backup(self.run_directory.bank, target, attachments, self._connect_nodes())

    def copy_to(self, target: Path) -> None:
        admin.copy_bank(self.run_directory.bank, target, self._connect_nodes())

    def export_lines(self, namespace: str | None, vectors: bool) -> Iterator[str]:
        return admin.export_bank(self.run_directory.bank, namespace, vectors=vectors, nodes=self._connect_nodes())

    def add_demonstrations(
        self, trajectories: Sequence[Trajectory], namespace: str | None, advance: ProgressCallback
    ) -> tuple[int, int, int]:
        """Returns the count of new trajectories, the namespace's total afterwards, and the count evicted."""
        namespace = self._resolve_namespace(namespace)

        async def store_trajectories(bank: Bank) -> tuple[int, int, int]:
            async def embed_in_loop(texts: list[str]) -> Vectors:
                return embed(texts)

            await grant_default_rights(bank, self.config.memory.namespace)
            stats_before = await bank.get_stats(namespace)
            memory = Memory(bank, embed_in_loop)
            try:
                for batch in batched(trajectories, _WRITE_BATCH_SIZE, strict=False):
                    await memory.session(OWNER, namespace).remember(batch, origin="demonstration")
                    advance(len(batch))
            finally:
                await memory.close()
            stats_after = await bank.get_stats(namespace)
            evicted_count = stats_after.evicted_count - stats_before.evicted_count
            return (
                stats_after.entry_count - stats_before.entry_count + evicted_count,
                stats_after.trajectory_count,
                evicted_count,
            )

        with self._open_embedder() as embed, self._lock_and_ensure_bank(lambda: self._describe_new_bank(embed)):
            return self._run_with_bank(store_trajectories, should_build_indexes=True)

    def import_entries(
        self, export: ExportFile, namespace: str | None, rights: bool | None, advance: ProgressCallback
    ) -> ImportResult:
        def describe_bank() -> Manifest:
            if export.embedder != self.config.memory.embedder or (export.entry_count and not export.has_vectors):
                return self._describe_new_bank(embed)
            # The export describes its embedder, so an export with vectors is imported without loading the model.
            return Manifest(
                "",
                0,
                export.embedder,
                export.dimensions,
                probe=export.probe,
                embedding_version=export.embedding_version,
            )

        with self._open_embedder() as embed, self._lock_and_ensure_bank(describe_bank):
            import_result = admin.import_bank(
                export,
                self.run_directory.bank,
                embed,
                namespace=namespace,
                rights=rights,
                advance=advance,
                nodes=self._connect_nodes(),
            )
            self._build_local_indexes()
        return import_result

    def search(self, text: str, k: int, namespace: str | None, shelf: str) -> tuple[Hit, ...]:
        query = Query(text, k, namespaces=(self._resolve_namespace(namespace),), shelves=(shelf,))
        if not text.strip():
            raise InputError("The query is empty. Pass the text of a task.")

        async def search_nearest(bank: Bank) -> tuple[Hit, ...]:
            return (await bank.search([query], embed([text])))[0][0]

        with self._open_embedder() as embed, self.run_directory.hold_lock():
            self._check_embedder(self.load_manifest())
            return self._run_with_bank(search_nearest)

    def forget(self, id: str, namespace: str | None) -> ForgetResult:
        async def forget_entry(bank: Bank) -> ForgetResult:
            trace = (await bank.get_entry_statuses([id]))[0].get(id)
            if trace is None or namespace not in (None, trace.namespace):
                scope = "The bank" if namespace is None else f"The namespace {namespace!r}"
                raise InputError(f"{scope} has no entry {id!r:.60}. Pass a full id, as `bank search` shows it.")
            forgotten = await bank.forget(id)
            await scrub_run_directory(self.run_directory, bank, forgotten.wording_key)
            return forgotten

        with self.run_directory.hold_lock():
            return self._run_with_bank(forget_entry)

    def read_stats(self, namespace: str | None) -> tuple[BankStats, list[Grant]]:
        """Only reads the logs, so the bank may be in use or on a read-only disk."""
        with self._connect_nodes().open_logs(self.run_directory.bank, self.load_manifest(), as_owner=False) as logs:
            reader = BankReader(logs, namespace)
            return BankStats.from_shelves(list(reader.count_shelves()), Version()), reader.list_grants()

    def change_rights(
        self, subject: str, namespace: str | None, rights: Sequence[Right], should_grant: bool
    ) -> list[Grant]:
        """Returns all the grants of the namespace."""
        namespace = self._resolve_namespace(namespace)
        with self.run_directory.hold_lock():
            self._run_with_bank(lambda bank: (bank.grant if should_grant else bank.revoke)(subject, namespace, rights))
        return self.read_stats(namespace)[1]

    def reshard(self, shard_count: int, advance: ProgressCallback) -> int:
        """Returns the number of entries."""
        with self.run_directory.hold_lock():
            nodes = self._connect_nodes(for_new_shards=True)
            return self._apply_manifest(admin.reshard(self.run_directory.bank, shard_count, advance, nodes))

    def copy_resharded(self, path: Path, shard_count: int, advance: ProgressCallback) -> int:
        """Creates the run directory `path`, with this config and a snapshot of the bank. Returns the entry count."""
        check_shard_count(shard_count)
        nodes, target = self._connect_nodes(for_new_shards=True), RunDirectory(path)
        with target.hold_lock(), contextlib.ExitStack() as stack:
            # A config without a bank is what an interrupted copy leaves.
            if not is_missing_or_empty(target.bank) or target.progress.exists():
                raise InputError(f"{target.path} already holds a run. Pass a new directory as --out.")
            if not target.exists:
                _create_run_directory(target, self.config)
            manifest = copy_resharded(self.run_directory.bank, target.bank, shard_count, advance, nodes)
            copy = stack.enter_context(BankAdmin(path))
            copy._nodes = nodes
            return copy._apply_manifest(manifest)

    def reembed(self, advance: ProgressCallback) -> int:
        """Embeds every entry again with `memory.embedder`, and saves that setting. Returns the number of entries."""
        with (
            self.run_directory.hold_lock(),
            contextlib.closing(EmbedderProcess(self.config.memory.embedder)) as embedder,
        ):
            return self._apply_manifest(
                admin.reembed(
                    self.run_directory.bank, embedder.name, embedder.embed_texts, advance, self._connect_nodes()
                )
            )

    @classmethod
    def restore(cls, path: Path, source: Path, replace: bool) -> int:
        """Uses the backup's config only if `path` is not yet a run directory. Returns the number of entries."""
        manifest, run_directory = admin.verify_backup(source), RunDirectory(path)
        with run_directory.hold_lock():
            if not run_directory.exists:
                saved_config_path = source / run_directory.config.name
                embedder = {"memory.embedder": manifest.embedder}
                config = load_config(None, embedder, saved_config_path if saved_config_path.is_file() else None)
                _create_run_directory(run_directory, config)
            with cls(path) as bank:
                bank._check_embedder(manifest)
                nodes = bank._connect_nodes(for_new_shards=True)
                if replace and nodes.down_addresses:
                    logger.warning(
                        "These nodes are down, and keep any shards of the replaced bank: %s. Delete %s on them.",
                        ", ".join(nodes.down_addresses),
                        run_directory.bank,
                    )
                return bank._apply_manifest(admin.restore(source, run_directory.bank, replace=replace, nodes=nodes))

    def _connect_nodes(self, for_new_shards: bool = False) -> OtherNodes:
        """Joins the cluster if the bank needs it. `for_new_shards` also tries to when it does not."""
        if self._nodes is None and (address := self.config.cluster.ray_address):
            is_required = _needs_other_nodes(self.run_directory.bank)
            if is_required or for_new_shards:
                from .bank_cluster import connect_other_nodes

                try:
                    self._nodes = self._stack.enter_context(connect_other_nodes(address, self.config.cluster.deadline))
                except ServiceError as error:
                    if is_required:
                        raise ServiceError(
                            f"{self.run_directory.bank} has shards on other nodes (cluster.ray_address in "
                            f"{self.run_directory.config}). {error}"
                        ) from None
                    logger.warning("Every shard is written to this node. %s", error)
                    self._nodes = SINGLE_NODE
        return self._nodes or SINGLE_NODE

    def _apply_manifest(self, manifest: Manifest) -> int:
        self.run_directory.save_config(
            self.run_directory.load_config({"bank.shards": manifest.shards, "memory.embedder": manifest.embedder})
        )
        self._build_local_indexes()
        return self.read_stats(None)[0].entry_count

    def _resolve_namespace(self, namespace: str | None) -> str:
        namespace = self.config.memory.namespace if namespace is None else namespace
        check_name("namespace", namespace)
        return namespace

    @contextlib.contextmanager
    def _open_embedder(self) -> Iterator[EmbedFunction]:
        """The embedder loads on first use, and is then checked against the bank's manifest, if one exists."""
        bank, embedder = self.run_directory.bank, None

        def embed(texts: Sequence[str]) -> Vectors:
            nonlocal embedder
            if embedder is None:
                embedder = EmbedderProcess(self.config.memory.embedder, read_embedding_version(bank))
                stack.callback(embedder.close)
                if (bank / MANIFEST_FILE).exists():
                    read_manifest(bank).check_probe(bank, embedder.embed_texts([PROBE_TEXT])[0])
            return embedder.embed_texts(texts)

        with contextlib.ExitStack() as stack:
            yield embed

    def _describe_new_bank(self, embed: EmbedFunction) -> Manifest:
        return make_manifest_template(self.config.memory.embedder, embed([PROBE_TEXT])[0])

    def _check_embedder(self, manifest: Manifest) -> None:
        if manifest.embedder != self.config.memory.embedder:
            raise InputError(
                f"The bank was embedded by {manifest.embedder}, and memory.embedder is {self.config.memory.embedder}. "
                f"{REEMBED_REMEDY}"
            )

    @contextlib.contextmanager
    def _lock_and_ensure_bank(self, describe_bank: Callable[[], Manifest]) -> Iterator[None]:
        """Locks the directory, and creates its bank if there is none. If the embedder fails, no file is created."""
        self.run_directory.check_bank_is_not_lost()
        template = None if (self.run_directory.bank / MANIFEST_FILE).exists() else describe_bank()
        with self.run_directory.hold_lock():
            if template is not None and not (self.run_directory.bank / MANIFEST_FILE).exists():
                self.run_directory.save_config(self.config)
                create_bank(self.run_directory.bank, template, self.config.bank)
            self._check_embedder(self.load_manifest())
            yield

    def _run_with_bank[T](self, operation: Callable[[Bank], Awaitable[T]], should_build_indexes: bool = False) -> T:
        """Runs the shards in this process if all are on this node, and otherwise in actors."""
        directory, manifest = self.run_directory.bank, self.load_manifest()
        remote_addresses = self._connect_nodes().locate_shards(directory, manifest)

        async def run_in_actors() -> T:
            from .bank_cluster import open_cluster_bank

            config = self.config.model_copy(update={"bank": self._settings})
            async with open_cluster_bank(directory, manifest, remote_addresses, config) as bank:
                return await operation(bank)

        async def run_in_process() -> T:
            check_faiss()
            from ...memory_hierarchy.bank.admin.local import build_indexes, open_local_bank

            async with open_local_bank(directory, self._settings) as bank:
                result = await operation(bank)
                if should_build_indexes:
                    await build_indexes(bank, self._settings)
                return result

        return asyncio.run(run_in_actors() if remote_addresses else run_in_process())

    def _build_local_indexes(self) -> None:
        """A bank on several nodes builds its indexes when it next starts."""
        if not _needs_other_nodes(self.run_directory.bank):
            self._run_with_bank(lambda _: asyncio.sleep(0), should_build_indexes=True)


def _needs_other_nodes(directory: Path) -> bool:
    recover_replacement(directory)
    try:
        shard_count = read_manifest(directory).shards
    except HiveError:  # The caller reports it, or restores a backup.
        return False
    return is_distribution_pending(directory) or not all(
        get_shard_directory(directory, index).exists() for index in range(shard_count)
    )


def _create_run_directory(run_directory: RunDirectory, config: Config) -> None:
    get_staging_directory(run_directory.bank).mkdir(0o700, exist_ok=True)  # Marks the bank as missing, not new.
    run_directory.save_config(config)
