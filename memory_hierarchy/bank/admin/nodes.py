"""Finds and opens a bank's shards on the nodes of a cluster. Each node keeps its shards under the same path."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ....protocols.errors import InputError, ServiceError
from ..manifest import MANIFEST_FILE, Manifest, get_shard_directory
from .logs import ReadableLog, lock_if_readable, open_log, require_shard_files
from .node_disk import NodeDisk, RemoteLog, ShardListing, list_shards, name_shard_in_errors


@dataclass(frozen=True)
class OtherNodes:
    """The cluster's nodes other than this one, which has the bank's manifest."""

    disks: Mapping[str, NodeDisk] = field(default_factory=dict)
    """The live nodes, by address."""
    down_addresses: Sequence[str] = ()

    def list_remote_shards(self, directory: Path) -> dict[ShardListing, str]:
        """The shards of any bank under `directory` that this node's file system lacks, each with a node's address."""
        if not self.disks:
            return {}
        local_shards = set(list_shards(directory))
        return {
            shard: address
            for address, disk in self.disks.items()
            for shard in disk.list_shards(directory)
            if shard not in local_shards
        }

    def locate_shards(self, directory: Path, manifest: Manifest) -> dict[int, str]:
        """Maps the index of each shard that is on another node to its address. Ignores other banks' shards."""
        if not (self.disks or self.down_addresses):
            return {}
        remote_shards, addresses = self.list_remote_shards(directory), {}
        for index in range(manifest.shards):
            holders = [
                address
                for shard, address in remote_shards.items()
                if shard.index == index and shard.bank_id in (manifest.id, None)
            ]
            is_local = get_shard_directory(directory, index).exists()
            if len(holders) + is_local > 1:
                names = " and ".join(["this node"] * is_local + holders)
                raise InputError(f"Shard {index} of {directory} has copies on {names}. Move the stale copy elsewhere.")
            if holders:
                addresses[index] = holders[0]
            elif not is_local:
                down_nodes = f" (down: {', '.join(self.down_addresses)})" if self.down_addresses else ""
                raise ServiceError(
                    f"Shard {index} of {directory} is on no live node{down_nodes}. Start its node, or restore a backup."
                )
        return addresses

    @contextlib.contextmanager
    def open_logs(self, directory: Path, manifest: Manifest, *, as_owner: bool) -> Iterator[list[ReadableLog]]:
        """Opens every shard's log for reading: with its owner lock, or else as a snapshot."""
        require_shard_files(manifest.shards)
        addresses = self.locate_shards(directory, manifest)
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(
                    contextlib.closing(
                        self.open_log(directory, index, manifest, addresses.get(index), as_owner=as_owner)
                    )
                )
                for index in range(manifest.shards)
            ]

    def open_log(
        self, directory: Path, index: int, manifest: Manifest, address: str | None, *, as_owner: bool
    ) -> ReadableLog:
        """`address` is None for a shard on this node."""
        if address is None:
            return open_log(directory, index, manifest, as_owner)
        with name_shard_in_errors(index, address):
            handle = self.disks[address].open_log(directory, index, manifest, as_owner)
        return RemoteLog(self.disks[address], handle, address, directory, index)

    def lock_readable_shards(self, directory: Path, stack: contextlib.ExitStack) -> dict[ShardListing, ReadableLog]:
        """Acquires the owner locks of a possibly damaged bank's shards. Returns the readable ones, local ones first."""
        logs: dict[ShardListing, ReadableLog] = {}
        for shard in list_shards(directory):
            if (log := lock_if_readable(get_shard_directory(directory, shard.index))) is not None:
                logs[shard] = stack.enter_context(contextlib.closing(log))
        for shard, address in self.list_remote_shards(directory).items():
            disk = self.disks[address]
            if disk.has_file(directory / MANIFEST_FILE):
                raise InputError(f"The node {address} has a bank of its own in {directory}. Move it elsewhere first.")
            with name_shard_in_errors(shard.index, address):
                handle = disk.lock_if_readable(get_shard_directory(directory, shard.index))
            if handle is not None:
                logs[shard] = RemoteLog(disk, handle, address, directory, shard.index)
                stack.callback(logs[shard].close)
        return logs

    def reject_foreign_shards(self, directory: Path, bank_id: str | None) -> None:
        """Raises InputError if another node has a shard in `directory` that is not of the bank `bank_id`."""
        for shard, address in self.list_remote_shards(directory).items():
            if bank_id is None or shard.bank_id != bank_id:
                raise InputError(
                    f"{get_shard_directory(directory, shard.index)} on the node {address} is a shard of another bank. "
                    "Move it elsewhere, or discard it with `bank restore --replace`."
                )


SINGLE_NODE = OtherNodes()
