"""Principals, rights and grants per namespace. Access is denied by default."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from .errors import InputError

DEFAULT_NAMESPACE = "default"
MAX_NAME_LENGTH = 1024

Right = Literal["read", "cite", "write", "act"]
RIGHTS: tuple[Right, ...] = ("read", "cite", "write", "act")

EVERYONE = "everyone"
"""A subject, as are `agent:NAME`, `role:NAME` and `team:NAME`."""

Grant = tuple[str, str, Right]
"""Subject, namespace and right."""


@dataclass(frozen=True, slots=True)
class Principal:
    agent: str
    role: str = ""
    team: str = ""
    owner: bool = False
    """The bank's owner holds every right in every namespace."""
    tenant: str = ""
    """Tenants share no cache entries, because cache hits would leak through latency."""

    @property
    def subjects(self) -> tuple[str, ...]:
        return EVERYONE, f"agent:{self.agent}", f"role:{self.role}", f"team:{self.team}"


OWNER = Principal("owner", owner=True)


class Rights:
    """The current grants. Namespaces match exactly, never by prefix."""

    def __init__(self, grants: Iterable[Grant] = ()) -> None:
        self._subjects: dict[tuple[str, Right], set[str]] = {}
        self.update(grants, ())

    def update(self, granted: Iterable[Grant], revoked: Iterable[Grant]) -> None:
        for subject, namespace, right in granted:
            self._subjects.setdefault((namespace, right), set()).add(subject)
        for subject, namespace, right in revoked:
            self._subjects.get((namespace, right), set()).discard(subject)

    def is_allowed(self, principal: Principal, namespace: str, right: Right) -> bool:
        if principal.owner:
            return True
        granted_subjects = self._subjects.get((namespace, right), frozenset())
        return EVERYONE in granted_subjects or not granted_subjects.isdisjoint(principal.subjects)


def build_grants(subject: str, namespace: str, rights: Iterable[Right]) -> list[Grant]:
    check_subject(subject)
    check_name("namespace", namespace)
    new_grants: list[Grant] = [(subject, namespace, right) for right in rights]
    if any(right not in RIGHTS for _, _, right in new_grants):
        raise InputError(f"{rights!r} is not a list of rights. Choose from {', '.join(RIGHTS)}.")
    return new_grants


def check_subject(subject: str) -> None:
    kind, _, name = subject.partition(":")
    if subject != EVERYONE and not (kind in ("agent", "role", "team") and name):
        raise InputError(f"subject={subject!r} names nobody. Use {EVERYONE}, agent:NAME, role:NAME or team:NAME.")
    check_name("subject", subject)


def check_name(kind: str, name: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise InputError(f"{name!r:.60} cannot be a {kind}. Use 1 to {MAX_NAME_LENGTH} printable characters.")
