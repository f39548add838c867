"""Banks created by earlier releases. Add a directory for each new format, and never regenerate an old one."""

import shutil
from pathlib import Path

import pytest
from bank_contents import RETAINED_ENTRIES, SECRET, add_entries, assert_bank_intact, make_entry

from latenthive.memory_hierarchy.bank import admin
from latenthive.memory_hierarchy.bank.index.settings import IndexSettings
from latenthive.memory_hierarchy.bank.index.vector_index import VectorIndex
from latenthive.memory_hierarchy.bank.manifest import Manifest, create_bank
from latenthive.memory_hierarchy.bank.settings import BankSettings

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture(params=["bank-1"])
def fixture_copy(request, tmp_path):
    return Path(shutil.copytree(FIXTURES / request.param, tmp_path / "fixture"))


def test_stored_bank_opens_and_accepts_writes(fixture_copy):
    assert_bank_intact(fixture_copy / "bank")
    assert add_entries(fixture_copy / "bank", [*RETAINED_ENTRIES, SECRET, make_entry(50)]) == 1


def test_stored_index_snapshots_load(fixture_copy):
    snapshots = [
        VectorIndex.open(path, 16, IndexSettings()) for path in fixture_copy.glob("bank/shard-*/index/*.index")
    ]
    # One entry was replaced by a newer revision.
    assert sum(len(index) for index, _ in snapshots) == len(RETAINED_ENTRIES) - 1


def test_stored_backup_restores(fixture_copy):
    admin.restore(fixture_copy / "backup", fixture_copy / "restored")
    assert_bank_intact(fixture_copy / "restored", composer=None)


def test_stored_export_imports(fixture_copy):
    export = admin.check_export(fixture_copy / "export.jsonl")
    create_bank(fixture_copy / "imported", Manifest("", 0, export.embedder, export.dimensions), BankSettings())
    admin.import_bank(fixture_copy / "export.jsonl", fixture_copy / "imported", pytest.fail)
    assert_bank_intact(fixture_copy / "imported", composer=None)
