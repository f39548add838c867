"""Upgrades a shard's log from an earlier format, in the caller's transaction."""

import sqlite3

from ...protocols.codec import unpack_entry
from .rows import EntryRow

TASK_ALIASES_TABLE = """
-- The task ids that have been written under each wording key. It holds hashes only, and outlives the entries.
CREATE TABLE task_aliases (namespace TEXT, wording TEXT, task TEXT, PRIMARY KEY (namespace, wording, task))
    WITHOUT ROWID"""
_ROWS_PER_PAGE = 1024


def migrate_from_format_1(sql: sqlite3.Connection) -> None:
    sql.execute("ALTER TABLE parts ADD COLUMN evicted INTEGER DEFAULT 0")
    sql.execute("ALTER TABLE entries ADD COLUMN is_protected INTEGER DEFAULT 0")
    sql.execute("ALTER TABLE tombstones ADD COLUMN expires REAL")
    sql.execute(TASK_ALIASES_TABLE)
    select, last_seq = "SELECT seq, part, body FROM entries WHERE seq > ? ORDER BY seq LIMIT ?", 0
    while page := sql.execute(select, (last_seq, _ROWS_PER_PAGE)).fetchall():
        for seq, part, body in page:
            row = EntryRow.from_entry(unpack_entry(body))
            if row.wording_key:
                sql.execute(
                    "INSERT OR IGNORE INTO task_aliases VALUES (?, ?, ?)", (row.namespace, row.wording_key, row.task_id)
                )
            if row.is_demonstration:
                sql.execute(
                    "UPDATE entries INDEXED BY entries_by_task SET is_protected = 1 "
                    "WHERE part = ?1 AND task = ?2 AND (seq = ?3 OR (task != '' AND seq > ?3)) AND NOT is_protected",
                    (part, row.task_id, seq),
                )
        last_seq = page[-1][0]
