"""Administration of a bank on three nodes, without Ray: each other node's disk is a directory."""

import asyncio
import contextlib
import itertools
import json
import pickle
import shutil
from pathlib import Path

import pytest
from bank_contents import (
    COMPOSER,
    GRANTS,
    NOTE,
    NOTE_ON_NOTE,
    RETAINED_ENTRIES,
    SETTINGS,
    TRAJECTORY_ENTRIES,
    add_entries,
    assert_bank_intact,
    contains_secret,
    create_empty_bank,
    create_populated_bank,
    embed_keys,
    make_entry,
    make_reflection,
    read_contents,
    run_with_crash_at,
)

from latenthive.memory_hierarchy.bank import admin
from latenthive.memory_hierarchy.bank.admin import node_disk
from latenthive.memory_hierarchy.bank.admin.distribution import recover_and_read_manifest
from latenthive.memory_hierarchy.bank.admin.local import open_local_bank
from latenthive.memory_hierarchy.bank.admin.logs import LogView
from latenthive.memory_hierarchy.bank.admin.nodes import OtherNodes
from latenthive.memory_hierarchy.bank.admin.rebuilding import copy_resharded
from latenthive.memory_hierarchy.bank.client import Bank
from latenthive.memory_hierarchy.bank.manifest import read_manifest
from latenthive.memory_hierarchy.bank.shard import Shard
from latenthive.protocols.codec import get_shard_index
from latenthive.protocols.errors import InputError, ServiceError

NODES = ("a", "b", "c")


class FakeDisk:
    """A `NodeDisk` that maps paths under node a's directory to its own. `before_call` injects faults."""

    def __init__(self, root, name):
        self.before_call = lambda method: None
        self.max_result_bytes = 0
        self._root, self._name, self._disk = root, name, node_disk.NodeDisk()

    def __getattr__(self, method):
        def call(*args):
            self.before_call(method)
            args = [
                self._root / self._name / arg.relative_to(self._root / "a") if isinstance(arg, Path) else arg
                for arg in args
            ]
            result = getattr(self._disk, method)(*args)
            self.max_result_bytes = max(self.max_result_bytes, len(pickle.dumps(result)))
            return result

        return call


class FakeCluster:
    def __init__(self, root):
        self.root, self.bank = root, root / "a/bank"
        self.nodes = OtherNodes({name: FakeDisk(root, name) for name in NODES[1:]})

    def list_directories(self, name="bank"):
        return [sorted(path.name for path in (self.root / node).glob(f"{name}/*/")) for node in NODES]

    def gather_bank(self, name="bank"):
        """Copies the nodes' files into one directory, without the code under test."""
        shutil.rmtree(self.root / "gathered", ignore_errors=True)
        for path in self.root.glob(f"?/{name}"):
            shutil.copytree(path, self.root / "gathered", dirs_exist_ok=True)
        return self.root / "gathered"

    def run_on_bank(self, operation):
        async def run_operation():
            manifest = read_manifest(self.bank)
            shards = [Shard(self.root / node / "bank", index, manifest, SETTINGS) for index, node in enumerate(NODES)]
            async with contextlib.AsyncExitStack() as stack:
                for shard in shards:
                    stack.push_async_callback(shard.close)
                return await operation(Bank(shards))

        return asyncio.run(run_operation())

    def add_entries(self, entries):
        self.run_on_bank(lambda bank: bank.add(entries, embed_keys([entry.key for entry in entries])))


@pytest.fixture(scope="module")
def original_disks(tmp_path_factory):
    root = tmp_path_factory.mktemp("disks")
    admin.reshard(create_populated_bank(root / "a/bank"), 3)
    admin.backup(root / "a/bank", root / "backup")
    for index in (1, 2):
        (root / NODES[index] / "bank").mkdir(parents=True)
        (root / f"a/bank/shard-{index}").rename(root / NODES[index] / f"bank/shard-{index}")
    return root


@pytest.fixture
def cluster(original_disks, tmp_path):
    return FakeCluster(Path(shutil.copytree(original_disks, tmp_path / "disks")))


def fail_on(failing_method):
    def before_call(method):
        if method == failing_method:
            raise ServiceError("The node does not answer.")

    return before_call


def test_running_bank_is_streamed_to_backup_export_and_resharded_copy(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(node_disk, "CHUNK_BYTES", 500)
    monkeypatch.setattr("latenthive.memory_hierarchy.bank.database._OWNER_LOCK_TIMEOUT_SECONDS", 0)

    async def read_running_bank(_):
        admin.backup(cluster.bank, tmp_path / "backup", nodes=cluster.nodes)
        admin.copy_bank(cluster.bank, tmp_path / "copy", cluster.nodes)
        copy_resharded(cluster.bank, cluster.root / "a/wider", 4, lambda count: None, cluster.nodes)
        with pytest.raises(ServiceError, match="Another process"):
            admin.reshard(cluster.bank, 2, nodes=cluster.nodes)
        return list(admin.export_bank(cluster.bank, vectors=True, nodes=cluster.nodes))

    assert cluster.run_on_bank(read_running_bank) == list(admin.export_bank(cluster.gather_bank(), vectors=True))
    assert max(disk.max_result_bytes for disk in cluster.nodes.disks.values()) < 1500
    admin.restore(tmp_path / "backup", tmp_path / "restored")
    assert_bank_intact(tmp_path / "restored", composer=None)
    assert_bank_intact(tmp_path / "copy")
    assert_bank_intact(cluster.gather_bank("wider"), composer=None)
    assert cluster.list_directories("wider") == [["shard-0", "shard-3"], ["shard-1"], ["shard-2"]]
    assert not contains_secret(tmp_path)


@pytest.mark.parametrize("operation", ["backup", "export"])
def test_reflection_written_between_shard_snapshots_is_omitted_with_its_source(operation, cluster, tmp_path):
    def find_on_shard(index, make_candidate):
        return next(entry for entry in map(make_candidate, range(100, 200)) if get_shard_index(entry.id, 3) == index)

    source = find_on_shard(0, make_entry)
    note = find_on_shard(2, lambda number: make_reflection(f"note {number}", source))
    note_on_note = find_on_shard(2, lambda number: make_reflection(f"note on note {number}", note))
    valid_note = find_on_shard(2, lambda number: make_reflection(f"valid {number}", TRAJECTORY_ENTRIES[0]))
    opened_logs = itertools.count(1)

    def write_before_last_snapshot(method):
        if method == "open_log" and next(opened_logs) == 2:  # The first call only reads the head.
            cluster.add_entries([source, note, note_on_note, valid_note])

    cluster.nodes.disks["c"].before_call = write_before_last_snapshot
    if operation == "backup":
        admin.backup(cluster.bank, tmp_path / "backup", nodes=cluster.nodes)
        admin.restore(tmp_path / "backup", tmp_path / "restored")
        ids = set(read_contents(tmp_path / "restored").entries)
    else:
        lines = map(json.loads, admin.export_bank(cluster.bank, nodes=cluster.nodes))
        ids = {line["id"] for line in lines if line["type"] == "entry"}
    assert ids == {entry.id for entry in (*RETAINED_ENTRIES, valid_note)}


def test_errors_name_the_shard_of_a_lost_node_and_leave_no_files(cluster, tmp_path):
    with pytest.raises(ServiceError, match=r"Shard 2 .* no live node \(down: c\)"):
        admin.backup(cluster.bank, tmp_path / "backup", nodes=OtherNodes({"b": cluster.nodes.disks["b"]}, ["c"]))
    cluster.nodes.disks["c"].before_call = fail_on("start_query")
    with pytest.raises(ServiceError, match="Shard 2, on the node c"):
        admin.backup(cluster.bank, tmp_path / "backup", nodes=cluster.nodes)
    with pytest.raises(ServiceError, match="Shard 2, on the node c"):
        admin.reshard(cluster.bank, 2, nodes=cluster.nodes)
    assert [path.name for path in tmp_path.iterdir()] == ["disks"]
    assert cluster.list_directories() == [["shard-0"], ["shard-1"], ["shard-2"]]


def test_duplicate_and_foreign_shards_are_rejected(cluster, tmp_path):
    shutil.copytree(cluster.root / "b/bank/shard-1", cluster.root / "c/bank/shard-1")
    with pytest.raises(InputError, match=r"Shard 1 .* copies on b and c"):
        list(admin.export_bank(cluster.bank, nodes=cluster.nodes))
    shutil.rmtree(cluster.root / "c/bank/shard-1")
    create_empty_bank(tmp_path / "foreign")
    (tmp_path / "foreign/shard-1").rename(cluster.root / "c/bank/shard-1")
    admin.copy_bank(cluster.bank, tmp_path / "copy", cluster.nodes)
    assert_bank_intact(tmp_path / "copy")
    with pytest.raises(InputError, match="on the node c is a shard of another bank"):
        admin.reshard(cluster.bank, 2, nodes=cluster.nodes)
    shutil.copy(tmp_path / "foreign/manifest.json", cluster.root / "c/bank")
    with pytest.raises(InputError, match="bank of its own"):
        admin.restore(cluster.root / "backup", cluster.bank, replace=True, nodes=cluster.nodes)


def test_restore_replaces_stale_shards_and_keeps_their_forgets(cluster):
    cluster.run_on_bank(lambda bank: bank.forget(TRAJECTORY_ENTRIES[0].id))
    admin.reshard(cluster.bank, 5, nodes=cluster.nodes)
    shutil.rmtree(cluster.bank)
    with pytest.raises(InputError, match="--replace"):
        admin.restore(cluster.root / "backup", cluster.bank, nodes=cluster.nodes)
    admin.restore(cluster.root / "backup", cluster.bank, replace=True, nodes=cluster.nodes)
    assert cluster.list_directories() == [["shard-0"], ["shard-1"], ["shard-2"]]
    forgotten_ids = {TRAJECTORY_ENTRIES[0].id, NOTE.id, NOTE_ON_NOTE.id}
    assert set(read_contents(cluster.gather_bank()).entries) == {entry.id for entry in RETAINED_ENTRIES} - forgotten_ids


def test_import_merges_into_remote_shards(cluster, tmp_path):
    create_empty_bank(tmp_path / "other")
    add_entries(tmp_path / "other", [make_entry(50)])
    (tmp_path / "export").write_text("".join(f"{line}\n" for line in admin.export_bank(tmp_path / "other")))
    assert admin.import_bank(tmp_path / "export", cluster.bank, embed_keys, nodes=cluster.nodes).added == 1
    actual = read_contents(cluster.gather_bank())
    assert set(actual.entries) == {entry.id for entry in (*RETAINED_ENTRIES, make_entry(50))}
    assert (actual.grants, actual.composer) == (GRANTS, COMPOSER)


def test_reshard_keeps_shards_in_place_on_a_shared_file_system(cluster):
    bank = cluster.gather_bank()
    admin.reshard(bank, 2, nodes=OtherNodes({"b": node_disk.NodeDisk()}))
    assert_bank_intact(bank)


def test_failed_move_blocks_opening_until_it_is_completed(cluster):
    cluster.nodes.disks["c"].before_call = fail_on("install_shard")
    with pytest.raises(ServiceError, match="Shard 2, on the node c"):
        admin.reshard(cluster.bank, 4, nodes=cluster.nodes)
    assert cluster.list_directories() == [["shard-0", "shard-2", "shard-3"], ["shard-1"], []]
    with pytest.raises(ServiceError, match="bank stats"):
        admin.recover_bank(cluster.bank)
    cluster.nodes.disks["c"].before_call = fail_on(None)
    recover_and_read_manifest(cluster.bank, cluster.nodes)
    admin.recover_bank(cluster.bank)
    assert cluster.list_directories() == [["shard-0", "shard-3"], ["shard-1"], ["shard-2"]]
    assert_bank_intact(cluster.gather_bank())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.slow), 9])
@pytest.mark.parametrize("operation", ["reshard", "restore"])
def test_crash_at_any_step_leaves_one_intact_bank(operation, stride, cluster, original_disks):
    rewrite = {
        "reshard": lambda: admin.reshard(cluster.bank, 2, nodes=cluster.nodes),
        "restore": lambda: admin.restore(cluster.root / "backup", cluster.bank, replace=True, nodes=cluster.nodes),
    }[operation]
    bank_ids = set()
    for step in itertools.count(0, stride):
        shutil.rmtree(cluster.root)
        shutil.copytree(original_disks, cluster.root)
        if not run_with_crash_at(step, rewrite):
            break
        manifest = recover_and_read_manifest(cluster.bank, cluster.nodes)
        bank_ids.add(manifest.id)
        assert cluster.list_directories() == [[f"shard-{index}"] * (index < manifest.shards) for index in range(3)]
        assert_bank_intact(cluster.gather_bank())
    assert read_manifest(original_disks / "a/bank").id in bank_ids and len(bank_ids) > 1


async def test_entry_forgotten_during_a_snapshot_is_erased_when_it_ends(tmp_path):
    create_empty_bank(tmp_path, shards=1)
    secret = make_entry(99, "hunter2")
    async with open_local_bank(tmp_path, SETTINGS) as bank, asyncio.timeout(20):
        await bank.add([secret], embed_keys([secret.key]))
        with contextlib.closing(LogView(tmp_path / "shard-0")):
            await bank.forget(secret.id)
        while contains_secret(tmp_path):
            await asyncio.sleep(0.05)
