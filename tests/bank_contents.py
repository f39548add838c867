"""A small bank with every kind of content. `python tests/bank_contents.py DIRECTORY` saves it as a fixture."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import sys
from pathlib import Path

from fakes import embed_texts

from latenthive.memory_hierarchy.bank import admin
from latenthive.memory_hierarchy.bank.admin.local import open_local_bank
from latenthive.memory_hierarchy.bank.manifest import open_manifest
from latenthive.memory_hierarchy.bank.settings import BankSettings
from latenthive.protocols.codec import compute_entry_id, pack_value
from latenthive.protocols.entries import Entry, Provenance
from latenthive.protocols.latents import ComposerVersion
from latenthive.protocols.reads import Query
from latenthive.protocols.trajectories import Trajectory, Turn

DIMENSIONS = 16
SETTINGS = BankSettings(shards=2, lease_seconds=0.01)
COMPOSER = ComposerVersion(3, "ab" * 16)


def embed_keys(texts):
    return embed_texts(texts, DIMENSIONS)


def make_entry(number, answer="yes", namespace="default", expires=None):
    turns = (Turn("solver", "línea\n\u2028two"), Turn("critic", answer, 1, (0,)))
    trajectory = Trajectory(
        f"task-{number}", f"question {number} on topic{number % 5}", answer, 0.5, True, turns, ("ok",)
    )
    content = namespace, "successes", trajectory.task, trajectory.task_id, trajectory, ""
    return Entry(compute_entry_id(*content), *content, Provenance("agent-1", "solver", 1e9 + number / 7), expires)


def make_reflection(text, source):
    content = "default", "notes", text, "", None, f"a note: {text}"
    return Entry(
        compute_entry_id(*content, (source.id,)), *content, Provenance("agent-2", "", 2e9, (source.id,), "reflection")
    )


TRAJECTORY_ENTRIES = [make_entry(number) for number in range(24)]
RETRY, SECRET = make_entry(3, "no"), make_entry(99, "hunter2")
NOTE, SECRET_NOTE = make_reflection("first", TRAJECTORY_ENTRIES[0]), make_reflection("hunter2 again", SECRET)
NOTE_ON_NOTE = make_reflection("second", NOTE)
OTHER_NAMESPACE_ENTRY = make_entry(1, namespace="default/other", expires=4e9)
RETAINED_ENTRIES = [*TRAJECTORY_ENTRIES, RETRY, NOTE, NOTE_ON_NOTE, OTHER_NAMESPACE_ENTRY]
GRANTS = {("everyone", "default", "read"), ("team:red", "default/other", "write")}
RECORDS = {
    ("default", "", "plan"): pack_value({"steps": [1, 2.5, None, "é"]}),
    ("default", "task-1", "blob"): pack_value([b"\xff\x00", float("inf")]),
    ("default/other", "", "count"): pack_value(7),
}


def create_empty_bank(directory, shards=2):
    return open_manifest(directory, "fake", DIMENSIONS, SETTINGS.model_copy(update={"shards": shards}))


def run_on_bank(directory, operation):
    async def run_operation():
        async with open_local_bank(directory, SETTINGS) as bank:
            return await operation(bank)

    return asyncio.run(run_operation())


def add_entries(directory, entries):
    return run_on_bank(
        directory, lambda bank: bank.add(entries, embed_keys([entry.key for entry in entries]))
    ).added_count


def create_populated_bank(directory):
    async def populate_bank(bank):
        for entries in (TRAJECTORY_ENTRIES, [*RETAINED_ENTRIES, SECRET, SECRET_NOTE]):
            await bank.add(entries, embed_keys([entry.key for entry in entries]))
        await bank.forget(SECRET.id)
        for subject, namespace, right in GRANTS:
            await bank.grant(subject, namespace, [right])
        for address, value in RECORDS.items():
            await bank.put(address, value)
        await bank.publish_composer(COMPOSER, await bank.claim_learner())
        for shard in bank.shards:
            await shard.save_snapshots()

    create_empty_bank(directory)
    run_on_bank(directory, populate_bank)
    return directory


@dataclasses.dataclass
class BankContents:
    """A bank's contents as read through its client, independent of sharding."""

    entries: dict
    searches: list
    forgotten: set
    grants: set
    records: dict
    composer: ComposerVersion | None


def read_contents(directory):
    async def read_from_bank(bank):
        entries = {}
        for namespace in (await bank.get_stats()).namespaces:
            async for page, _ in bank.iter_pages(namespace):
                entries |= {entry.id: entry for entry in page}
        texts = [entry.key for entry in TRAJECTORY_ENTRIES[:6]]
        hits, _ = await bank.search([Query(text, 3) for text in texts], embed_keys(texts))
        statuses, _ = await bank.get_entry_statuses([entry.id for entry in (*RETAINED_ENTRIES, SECRET, SECRET_NOTE)])
        return BankContents(
            entries,
            [[(hit.entry.id, round(hit.score, 4)) for hit in query_hits] for query_hits in hits],
            {id for id, status in statuses.items() if status.is_forgotten},
            set(await bank.list_grants()),
            {address: await bank.get(address) for address in RECORDS},
            await bank.get_composer_version(),
        )

    return run_on_bank(directory, read_from_bank)


def assert_bank_intact(directory, composer=COMPOSER):
    actual = read_contents(directory)
    assert actual.entries == {entry.id: entry for entry in RETAINED_ENTRIES}
    assert [hits[0] for hits in actual.searches] == [
        (entry.id, 1) for entry in (*TRAJECTORY_ENTRIES[:3], RETRY, *TRAJECTORY_ENTRIES[4:6])
    ]
    assert actual.forgotten == {SECRET.id, SECRET_NOTE.id}
    assert (actual.grants, actual.records, actual.composer) == (GRANTS, RECORDS, composer)


def contains_secret(directory):
    return any(b"hunter2" in path.read_bytes() for path in directory.rglob("*") if path.is_file())


def run_with_crash_at(step, operation):
    """Runs `operation` in a child that exits before its `step`-th directory change. Returns whether it did so."""
    if (child_pid := os.fork()) == 0:
        steps = itertools.count()

        def wrap_with_crash(call):
            return lambda *args, **kwargs: os._exit(9) if next(steps) == step else call(*args, **kwargs)

        for name in ("rename", "replace", "mkdir", "rmdir", "unlink"):
            setattr(os, name, wrap_with_crash(getattr(os, name)))
        os.fsync = lambda descriptor: None
        status = 1
        try:
            operation()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    assert status in (0, 9)
    return status == 9


if __name__ == "__main__":
    target = Path(sys.argv[1])
    create_populated_bank(target / "bank")
    admin.backup(target / "bank", target / "backup")
    (target / "export.jsonl").write_text(
        "".join(f"{line}\n" for line in admin.export_bank(target / "bank", vectors=True))
    )
    for pattern in ("*.lock", "*-wal", "*-shm"):
        for path in target.rglob(pattern):
            with contextlib.suppress(FileNotFoundError):
                path.unlink()
