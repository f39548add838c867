import asyncio
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from bank_contents import (
    COMPOSER,
    GRANTS,
    NOTE,
    NOTE_ON_NOTE,
    OTHER_NAMESPACE_ENTRY,
    RETAINED_ENTRIES,
    SECRET,
    SECRET_NOTE,
    SETTINGS,
    TRAJECTORY_ENTRIES,
    add_entries,
    assert_bank_intact,
    contains_secret,
    create_empty_bank,
    create_populated_bank,
    embed_keys,
    make_entry,
    read_contents,
    run_on_bank,
    run_with_crash_at,
)
from fakes import embed_texts
from hypothesis import given, settings
from hypothesis import strategies as st

from latenthive.memory_hierarchy.bank import admin
from latenthive.memory_hierarchy.bank.admin.contents import BankWriter
from latenthive.memory_hierarchy.bank.admin.lines import RecordLine
from latenthive.memory_hierarchy.bank.admin.local import build_indexes, open_local_bank
from latenthive.memory_hierarchy.bank.manifest import open_manifest, read_manifest
from latenthive.memory_hierarchy.bank.shard import Shard
from latenthive.protocols.codec import get_shard_index, pack_value
from latenthive.protocols.errors import HiveError, InputError, ServiceError


@pytest.fixture(scope="module")
def original_bank(tmp_path_factory):
    return create_populated_bank(tmp_path_factory.mktemp("original") / "bank")


@pytest.fixture
def bank(original_bank, tmp_path):
    return Path(shutil.copytree(original_bank, tmp_path / "bank"))


def write_export(bank, **options):
    path = bank.parent / "export.jsonl"
    path.write_text("".join(f"{line}\n" for line in admin.export_bank(bank, **options)))
    return path


def fail_on_embed(texts):
    raise AssertionError(f"{texts} were embedded")


def test_reshard_preserves_contents_under_new_id(bank):
    initial_contents, ids = read_contents(bank), {read_manifest(bank).id}
    for shards in (5, 1, 3):
        ids.add(admin.reshard(bank, shards).id)
        assert read_contents(bank) == initial_contents and len(list(bank.glob("shard-*"))) == shards
    assert_bank_intact(bank)
    assert len(ids) == 4 and add_entries(bank, [*RETAINED_ENTRIES, SECRET, SECRET_NOTE]) == 0
    assert run_on_bank(bank, lambda client: client.forget(TRAJECTORY_ENTRIES[0].id)).removed_count == 3
    assert run_on_bank(bank, lambda client: client.claim_learner()) == 2


def test_forget_propagates_through_evicted_reflection_after_reshard_and_import(bank, tmp_path):
    async def evict_note(client):
        log = client.shards[get_shard_index(NOTE.id, 2)].log
        with log.transaction():
            log.remove_entry(NOTE.id)

    run_on_bank(bank, evict_note)
    admin.reshard(bank, 3)
    create_empty_bank(tmp_path / "new")
    admin.import_bank(write_export(bank), tmp_path / "new", embed_keys)
    for directory in (bank, tmp_path / "new"):
        assert NOTE_ON_NOTE.id in run_on_bank(directory, lambda client: client.forget(TRAJECTORY_ENTRIES[0].id)).ids


def test_running_bank_can_be_read_but_not_rewritten(bank, tmp_path, monkeypatch):
    monkeypatch.setattr("latenthive.memory_hierarchy.bank.database._OWNER_LOCK_TIMEOUT_SECONDS", 0)

    async def use_running_bank(client):
        await client.add([make_entry(50)], embed_keys([make_entry(50).key]))
        admin.copy_bank(bank, tmp_path / "copy")
        admin.backup(bank, tmp_path / "backup")
        file = write_export(bank)
        for rewrite in (
            lambda: admin.reshard(bank, 3),
            lambda: admin.restore(tmp_path / "backup", bank, replace=True),
            lambda: admin.import_bank(file, bank, embed_keys),
        ):
            with pytest.raises(ServiceError, match="Another process"):
                rewrite()
        return file

    assert make_entry(50).id in run_on_bank(bank, use_running_bank).read_text()
    admin.restore(tmp_path / "backup", tmp_path / "restored")
    assert read_contents(tmp_path / "copy") == read_contents(bank)
    assert read_contents(tmp_path / "restored").entries == read_contents(bank).entries
    assert len({read_manifest(tmp_path / name).id for name in ("bank", "copy", "restored")}) == 3
    assert (
        add_entries(tmp_path / "copy", [make_entry(51)]) == 1 and make_entry(51).id not in read_contents(bank).entries
    )


def test_interrupted_forget_is_completed_in_every_copy(bank, tmp_path):
    run_on_bank(
        bank,
        lambda client: client.shards[1 - get_shard_index(TRAJECTORY_ENTRIES[0].id, 2)].forget(
            [TRAJECTORY_ENTRIES[0].id]
        ),
    )
    assert TRAJECTORY_ENTRIES[0].id in read_contents(bank).entries
    admin.copy_bank(bank, tmp_path / "copy")
    create_empty_bank(tmp_path / "imported")
    admin.import_bank(write_export(bank), tmp_path / "imported", embed_keys)
    admin.reshard(bank, 3)
    for directory in (tmp_path / "copy", tmp_path / "imported", bank):
        assert read_contents(directory).entries.keys().isdisjoint({TRAJECTORY_ENTRIES[0].id, NOTE.id, NOTE_ON_NOTE.id})


def test_backup_restores_and_excludes_forgotten_entries(bank, tmp_path):
    admin.backup(bank, tmp_path / "backup", {"config.toml": b"seed = 1"})
    admin.restore(tmp_path / "backup", tmp_path / "restored")
    assert_bank_intact(tmp_path / "restored", composer=None)
    assert not contains_secret(tmp_path)
    with pytest.raises(InputError, match="exists already"):
        admin.backup(bank, tmp_path / "backup")
    with pytest.raises(InputError, match="--replace"):
        admin.restore(tmp_path / "backup", bank)


def test_restore_preserves_forgets_and_revocations(bank, tmp_path):
    admin.backup(bank, tmp_path / "backup")
    add_entries(bank, [make_entry(50)])
    run_on_bank(bank, lambda client: client.forget(TRAJECTORY_ENTRIES[0].id))
    run_on_bank(bank, lambda client: client.revoke("everyone"))
    admin.reshard(bank, 3)
    admin.restore(tmp_path / "backup", bank, replace=True)
    actual = read_contents(bank)
    assert actual.entries.keys() == {entry.id for entry in RETAINED_ENTRIES} - {
        TRAJECTORY_ENTRIES[0].id,
        NOTE.id,
        NOTE_ON_NOTE.id,
    }
    assert (actual.grants, actual.composer) == ({("team:red", "default/other", "write")}, COMPOSER)


@pytest.mark.parametrize("damage", ["missing shard", "garbled log", "empty log", "missing manifest"])
def test_restore_replaces_damaged_bank(damage, bank, tmp_path):
    admin.backup(bank, tmp_path / "backup")
    run_on_bank(bank, lambda client: client.forget(TRAJECTORY_ENTRIES[5].id))
    {
        "missing shard": lambda: shutil.rmtree(bank / "shard-0"),
        "garbled log": lambda: (bank / "shard-0/log.sqlite").write_bytes(b"x" * 9000),
        "empty log": lambda: (bank / "shard-0/log.sqlite").write_bytes(b""),
        "missing manifest": lambda: (bank / "manifest.json").unlink(),
    }[damage]()
    for operation in (admin.backup, admin.copy_bank):
        with pytest.raises(HiveError):
            operation(bank, tmp_path / "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup", "bank"]
    admin.restore(tmp_path / "backup", bank, replace=True)
    assert read_contents(bank).entries.keys() == {entry.id for entry in RETAINED_ENTRIES} - {TRAJECTORY_ENTRIES[5].id}


def test_restore_rejects_damaged_backup(bank, tmp_path):
    admin.backup(bank, tmp_path / "backup")
    log = tmp_path / "backup/shard-1.sqlite"
    log.write_bytes(log.read_bytes().replace(b"topic1", b"topic2"))
    with pytest.raises(InputError, match="checksum"):
        admin.restore(tmp_path / "backup", bank, replace=True)
    log.unlink()
    with pytest.raises(InputError, match="not a complete backup"):
        admin.restore(tmp_path / "backup", bank, replace=True)
    assert_bank_intact(bank)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("operation", [pytest.param("more shards", marks=pytest.mark.slow), "fewer shards", "restore"])
def test_crash_at_any_rewrite_step_leaves_intact_bank(operation, original_bank, tmp_path):
    bank, outcomes = tmp_path / "bank", set()
    admin.backup(original_bank, tmp_path / "backup")
    rewrite = {
        "more shards": lambda: admin.reshard(bank, 3),
        "fewer shards": lambda: admin.reshard(bank, 1),
        "restore": lambda: admin.restore(tmp_path / "backup", bank, replace=True),
    }[operation]
    for step in itertools.count():
        shutil.rmtree(bank, ignore_errors=True)
        shutil.copytree(original_bank, bank)
        if not run_with_crash_at(step, rewrite):
            break
        try:  # Without recovery, opening either fails or the write is preserved.
            shard = Shard(bank, 0, read_manifest(bank), SETTINGS)
        except HiveError:
            outcomes.add("refused")
            last_epoch = 1
        else:
            outcomes.add("old" if read_manifest(bank) == read_manifest(original_bank) else "new")
            last_epoch = asyncio.run(claim_and_close(shard))
        assert_bank_intact(bank)
        assert run_on_bank(bank, lambda client: client.claim_learner()) == last_epoch + 1
        assert {path.name for path in bank.iterdir() if path.is_dir()} == {
            f"shard-{n}" for n in range(read_manifest(bank).shards)
        }
    assert outcomes == {"old", "refused", "new"}


async def claim_and_close(shard):
    epoch = await shard.claim_learner()
    await shard.close()
    return epoch


def test_interrupted_backup_leaves_no_target_and_can_be_retried(bank, tmp_path):
    step = 1
    while run_with_crash_at(step, lambda: admin.backup(bank, tmp_path / "backup")):
        assert (tmp_path / ".backup.partial").exists() and not (tmp_path / "backup").exists()
        step += 1
    assert step > 2
    assert admin.verify_backup(tmp_path / "backup") == read_manifest(bank)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup", "bank"]


@pytest.mark.parametrize("vectors", [True, False])
def test_export_and_import_preserve_contents(vectors, bank, tmp_path):
    file = write_export(bank, vectors=vectors)
    create_empty_bank(tmp_path / "new", shards=3)
    result = admin.import_bank(file, tmp_path / "new", fail_on_embed if vectors else embed_keys)
    assert (result.added, result.records, result.grants) == (len(RETAINED_ENTRIES), 3, 2)
    assert_bank_intact(tmp_path / "new", composer=None)
    assert add_entries(tmp_path / "new", [SECRET]) == 0 and not contains_secret(tmp_path)
    repeat_result = admin.import_bank(file, tmp_path / "new", fail_on_embed)
    assert (repeat_result.added, repeat_result.skipped, repeat_result.records) == (0, len(RETAINED_ENTRIES), 0)


def test_interrupted_import_completes_on_retry(bank, tmp_path, monkeypatch):
    file = write_export(bank)
    create_empty_bank(tmp_path / "new")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        original_add_entries = BankWriter.add_entries

        def add_some_then_interrupt(writer, rows, vectors):
            if original_add_entries(writer, rows[:9], vectors[:9]):
                raise KeyboardInterrupt
            return 0

        patch.setattr(BankWriter, "add_entries", add_some_then_interrupt)
        admin.import_bank(file, tmp_path / "new", embed_keys)
    assert admin.import_bank(file, tmp_path / "new", embed_keys).added == len(RETAINED_ENTRIES) - 9
    assert_bank_intact(tmp_path / "new", composer=None)


def test_import_with_different_embedder_reembeds_all_entries(bank, tmp_path):
    open_manifest(tmp_path / "new", "wider", 24, SETTINGS)
    admin.import_bank(write_export(bank, vectors=True), tmp_path / "new", lambda texts: embed_texts(texts, 24))
    lines = map(json.loads, admin.export_bank(tmp_path / "new", vectors=True))
    assert {len(line["vector"]) for line in lines if line["type"] == "entry"} == {24 * 4 * 4 // 3}


def test_import_of_old_export_preserves_forgets_and_revocations(bank, tmp_path):
    old_export = write_export(bank).rename(tmp_path / "old.jsonl")
    admin.copy_bank(bank, tmp_path / "copy")
    run_on_bank(bank, lambda client: client.forget(TRAJECTORY_ENTRIES[0].id))
    run_on_bank(bank, lambda client: client.revoke("everyone"))
    initial_contents = read_contents(bank)
    admin.import_bank(old_export, bank, fail_on_embed)
    assert read_contents(bank) == initial_contents
    admin.import_bank(old_export, bank, fail_on_embed, rights=True)
    assert read_contents(bank).grants == GRANTS
    assert admin.import_bank(write_export(bank), tmp_path / "copy", fail_on_embed).forgotten == 3
    vector = embed_keys([TRAJECTORY_ENTRIES[0].key]).tobytes()
    assert not any(vector in path.read_bytes() for path in (tmp_path / "copy").rglob("*") if path.is_file())


def test_export_and_import_filter_by_namespace(bank, tmp_path):
    full_export = write_export(bank).rename(tmp_path / "whole.jsonl")
    assert "default/other" not in write_export(bank, namespace="default").read_text()
    namespace_export = write_export(bank, namespace="default/other")
    assert '"default"' not in namespace_export.read_text()
    for name, file, namespace in (("a", namespace_export, None), ("b", full_export, "default/other")):
        create_empty_bank(tmp_path / name)
        result = admin.import_bank(file, tmp_path / name, embed_keys, namespace=namespace)
        assert list(read_contents(tmp_path / name).entries) == [OTHER_NAMESPACE_ENTRY.id] and (
            result.records,
            result.grants,
        ) == (1, 1)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: "", "truncated"),
        (lambda text: text.rpartition('{"type":"end"}')[0], "truncated"),
        (lambda text: text[:-200], r"line \d+"),
        (lambda text: text + text, "one export"),
        (lambda text: text.partition("\n")[2], "not a bank's export"),
        (lambda text: text.replace('"format":1', '"format":2'), "Upgrade"),
        (lambda text: text.replace('"dimensions":16', '"dimensions":17'), "unit vector"),
        (lambda text: text.replace('"vector":"', '"vector":"!'), r"line \d+"),
        (lambda text: text.replace('"task_id":"task-23"', '"task_id":"task-x"'), "not an id"),
        (lambda text: text.replace('"reward":0.5', '"reward":"high"'), "reward"),
        (lambda text: text.replace('"everyone"', '"anyone"'), "names nobody"),
        (lambda text: text.replace('"shelf":"notes"', '"shelf":""'), "cannot be a"),
        (lambda text: text.replace('"msgpack":"', '"msgpack":"wcHB'), r"line \d+"),
        (lambda text: text.replace('"value":7', '"value":' + "[" * 9999), r"line \d+"),
    ],
)
def test_import_rejects_invalid_file_before_writing(corrupt_text, message, bank, tmp_path):
    file = write_export(bank, vectors=True)
    file.write_text(corrupt_text(file.read_text()))
    create_empty_bank(tmp_path / "new")
    with pytest.raises(InputError, match=message):
        admin.import_bank(file, tmp_path / "new", embed_keys)
    assert len(list(admin.export_bank(tmp_path / "new"))) == 2


LEAVES = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()


@settings(max_examples=60)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6))
def test_record_line_round_trips_through_json(value):
    text = RecordLine.from_record("default", "", "key", pack_value(value)).model_dump_json()
    json.loads(text, parse_constant=pytest.fail)
    assert RecordLine.model_validate_json(text).pack_value() == pack_value(value)


async def test_built_indexes_are_loaded_on_reopen(tmp_path):
    bank_settings = SETTINGS.model_copy(
        update={"index": SETTINGS.index.model_copy(update={"exact_limit": 1000, "device": "cpu"})}
    )
    create_empty_bank(tmp_path / "bank", shards=1)
    entries = [make_entry(number) for number in range(1200)]
    async with open_local_bank(tmp_path / "bank", bank_settings) as client:
        await client.add(entries, np.array(embed_keys([entry.key for entry in entries])))
        await build_indexes(client, bank_settings)
    async with open_local_bank(tmp_path / "bank", bank_settings) as client:
        assert client.shards[0].searcher.get_index(1).is_accelerated
