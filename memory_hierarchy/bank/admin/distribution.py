"""Spreads a bank that was built on this node over the cluster, and deletes the shards that it replaces.

The plan is written before the bank is committed, and deleted after the last step. While it exists the bank refuses to
open, and every step can be repeated, so a crash on any node leaves work that the next command completes.
"""

import contextlib
import json
import shutil
from pathlib import Path

from ....protocols.errors import ServiceError
from ...io.durable import fsync_path, write_durably
from ..database import LOG_FILE
from ..manifest import Manifest, get_shard_directory, read_manifest
from .node_disk import CHUNK_BYTES, TRANSFER_NAME, NodeDisk, name_shard_in_errors
from .nodes import OtherNodes
from .staging import get_plan_path, is_distribution_pending, lock_directory, recover_replacement, translate_disk_errors


def plan_distribution(directory: Path, manifest: Manifest, nodes: OtherNodes) -> None:
    """Assigns the shards to the nodes in turn, as for a new bank. None stands for this node."""
    if nodes.disks:
        addresses = [None, *sorted(nodes.disks)]
        shard_addresses = [addresses[index % len(addresses)] for index in range(manifest.shards)]
        _write_plan(get_plan_path(directory, manifest.id), sorted(nodes.disks), shard_addresses)


def recover_and_read_manifest(directory: Path, nodes: OtherNodes) -> Manifest:
    """Completes or rolls back an interrupted reshard or restore, on every node."""
    recover_replacement(directory)
    finish_distribution(directory, nodes)
    return read_manifest(directory)


def finish_distribution(directory: Path, nodes: OtherNodes) -> None:
    if not is_distribution_pending(directory):
        return
    with translate_disk_errors(directory), lock_directory(directory):
        plan_path = get_plan_path(directory, read_manifest(directory).id)
        plan = json.loads(plan_path.read_bytes())

        def get_disk(address: str) -> NodeDisk | None:
            """None if the node shares this node's file system, and so has the bank already."""
            if address not in nodes.disks:
                raise ServiceError(
                    f"An interrupted reshard or restore of {directory} needs the node {address}. Start it and run "
                    "`latenthive bank stats`, or restore a backup with --replace."
                )
            return None if nodes.disks[address].has_file(plan_path) else nodes.disks[address]

        for disk in filter(None, map(get_disk, plan["stale_nodes"])):
            disk.remove_shards(directory)
        _write_plan(plan_path, [], plan["shard_nodes"])  # From here on, the shards on other nodes are new.
        for index, address in enumerate(plan["shard_nodes"]):
            shutil.rmtree(directory / TRANSFER_NAME, ignore_errors=True)
            if address and get_shard_directory(directory, index).exists():
                with name_shard_in_errors(index, address):
                    if disk := get_disk(address):
                        _move_shard(directory, index, disk)
        # The others are the plans of replaced or uncommitted banks.
        for path in directory.glob(get_plan_path(directory, "*").name):
            path.unlink()
        fsync_path(directory)


def _write_plan(path: Path, stale_addresses: list[str], shard_addresses: list[str | None]) -> None:
    write_durably(path, json.dumps({"stale_nodes": stale_addresses, "shard_nodes": shard_addresses}).encode())


def _move_shard(directory: Path, index: int, disk: NodeDisk) -> None:
    shard_directory = get_shard_directory(directory, index)
    try:
        with (shard_directory / LOG_FILE).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                disk.write_chunk(directory, file.tell() - len(chunk), chunk)
        disk.install_shard(directory, index)
    except BaseException:
        with contextlib.suppress(ServiceError):
            disk.remove_transfer(directory)
        raise
    # Renamed first, so that a partly deleted shard is never sent again.
    shard_directory.rename(directory / TRANSFER_NAME)
    fsync_path(directory)
    shutil.rmtree(directory / TRANSFER_NAME)
