"""Key-value records. Each write carries the caller's operation id, so retries are idempotent."""

import time
from collections.abc import Callable

from ...protocols.codec import unpack_value
from .database import Database

PACKED_NONE = b"\xc0"
"""None, packed: the value of a record that does not exist."""

_OUTCOME_TTL_SECONDS = 86_400  # Far longer than any caller retries.

RecordAddress = tuple[str, str, str]
"""Namespace, task and key. The task is empty for a persistent record."""


class RecordStore:
    def __init__(self, database: Database) -> None:
        self._sql = database.connection

    def get(self, address: RecordAddress) -> bytes:
        select = "SELECT value FROM records WHERE namespace = ? AND task = ? AND key = ?"
        row = self._sql.execute(select, address).fetchone()
        return PACKED_NONE if row is None else row[0]

    def list_persistent_records(self) -> list[tuple[str, str, bytes]]:
        """Namespace, key and value of every record that belongs to no task."""
        return self._sql.execute("SELECT namespace, key, value FROM records WHERE task = ''").fetchall()

    def put(self, operation_id: str, address: RecordAddress, value: bytes, expected: bytes | None) -> bool:
        def write_record() -> bool:
            if expected is not None and not _are_values_equal(self.get(address), expected):
                return False
            if value == PACKED_NONE:
                self._sql.execute("DELETE FROM records WHERE namespace = ? AND task = ? AND key = ?", address)
            else:
                self._sql.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", (*address, value))
            return True

        return bool(self._execute_once(operation_id, write_record))

    def end_task(self, operation_id: str, namespace: str, task: str) -> int:
        delete = "DELETE FROM records WHERE namespace = ? AND task = ?"
        return self._execute_once(operation_id, lambda: self._sql.execute(delete, (namespace, task)).rowcount)

    def _execute_once(self, operation_id: str, execute_write: Callable[[], int]) -> int:
        row = self._sql.execute("SELECT result FROM outcomes WHERE operation = ?", (operation_id,)).fetchone()
        if row is not None:
            return row[0]
        result, now = execute_write(), time.time()
        self._sql.execute("DELETE FROM outcomes WHERE time < ?", (now - _OUTCOME_TTL_SECONDS,))
        self._sql.execute("INSERT INTO outcomes VALUES (?, ?, ?)", (operation_id, result, now))
        return result


def _are_values_equal(first: bytes, second: bytes) -> bool:
    """Equal dicts can pack differently, and NaN equals itself only when packed."""
    return first == second or unpack_value(first) == unpack_value(second)
