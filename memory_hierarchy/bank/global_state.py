"""Bank-wide state, stored on shard 0: grants, the current composer version and the learner epoch."""

from collections.abc import Sequence

from ...protocols.access import Grant
from ...protocols.changes import Change
from ...protocols.errors import InputError, ServiceError
from ...protocols.latents import ComposerVersion
from .log import ShardLog


class GlobalState:
    """Attributes reflect committed state only: `reload_state` updates them."""

    def __init__(self, log: ShardLog) -> None:
        self.grants_changed_seq = -1
        self.composer: ComposerVersion | None = None
        self._log = log
        self._database = log.database
        self.reload_state()

    def reload_state(self) -> None:
        self.composer = self._read_composer_version()
        self.grants_changed_seq = self._database.get("grants_changed", 0)

    @property
    def grants(self) -> tuple[Grant, ...]:
        """All grants, read from the log. A cache within the recent-change window receives only the changes."""
        with self._database.translate_errors():
            return tuple(self._database.connection.execute("SELECT subject, namespace, name FROM grants"))

    def add_grants(self, grants: Sequence[Grant]) -> None:
        self._update_grants("INSERT OR IGNORE INTO grants VALUES (?, ?, ?)", grants, Change(granted=tuple(grants)))

    def remove_grants(self, grants: Sequence[Grant]) -> None:
        statement = "DELETE FROM grants WHERE subject = ? AND namespace = ? AND name = ?"
        self._update_grants(statement, grants, Change(revoked=tuple(grants)))

    def _update_grants(self, statement: str, grants: Sequence[Grant], change: Change) -> None:
        if self._database.connection.executemany(statement, grants).rowcount > 0:
            self._database.set("grants_changed", self._log.record_change(change))

    def claim_learner(self) -> int:
        epoch = self._database.get("epoch", 0) + 1
        self._database.set("epoch", epoch)
        return epoch

    def publish_composer(self, version: ComposerVersion, epoch: int) -> Exception | None:
        """Returns the error instead of raising it, so that the transaction's other writes still commit."""
        current_version, latest_epoch = self._read_composer_version(), self._database.get("epoch", 0)
        if epoch != latest_epoch:
            return ServiceError(f"Learner {epoch} cannot publish: learner {latest_epoch} has superseded it.")
        if current_version is not None and version != current_version and version.number <= current_version.number:
            return InputError(
                f"Composer version {version.number} is not above the published {current_version.number}. "
                "To roll back, publish the old weights under a higher number."
            )
        self._database.set("composer_number", version.number)
        self._database.set("composer_digest", version.digest)
        return None

    def _read_composer_version(self) -> ComposerVersion | None:
        number = self._database.get("composer_number")
        return None if number is None else ComposerVersion(number, self._database.get("composer_digest"))
