"""API keys. The config defines their rights; their secrets come from the environment and are stored as hashes."""

import hashlib
import hmac
import os
from collections.abc import Mapping
from dataclasses import dataclass

from ...actors.runtime.concurrency import gather_or_cancel
from ...memory_hierarchy.bank.client import Bank
from ...protocols.access import Principal, build_grants
from ...protocols.errors import InputError
from ..config import Config

API_KEY_VARIABLE = "LATENTHIVE_API_KEY"
_PRINCIPAL_PREFIX = "key:"


@dataclass(frozen=True, slots=True)
class ApiKey:
    principal: Principal
    """Has no role: the caller selects the role of each request, and must not gain that role's rights."""
    namespace: str
    can_train: bool


class ApiKeyRegistry:
    def __init__(self, config: Config, main_secret: str, environment: Mapping[str, str] = os.environ) -> None:
        """`main_secret` is the secret of the main key, which owns the bank."""
        self._settings = config.serve.keys
        self._keys_by_hash: dict[bytes, ApiKey] = {}
        self._add_key(
            API_KEY_VARIABLE,
            main_secret,
            ApiKey(Principal(_PRINCIPAL_PREFIX, owner=True, tenant=_PRINCIPAL_PREFIX), config.memory.namespace, True),
        )
        for name, settings in self._settings.items():
            variable = f"{API_KEY_VARIABLE}_{name.upper()}"
            key = ApiKey(
                Principal(_PRINCIPAL_PREFIX + name, tenant=_PRINCIPAL_PREFIX + name),
                settings.namespaces[0],
                settings.trains,
            )
            self._add_key(variable, environment.get(variable, ""), key)

    def find_key(self, authorization: str) -> ApiKey | None:
        """Compares in constant time, whichever key matches and however much of the secret is correct."""
        scheme, _, secret = authorization.partition(" ")
        request_hash = _hash_secret(secret.strip())
        matches = [key for key_hash, key in self._keys_by_hash.items() if hmac.compare_digest(key_hash, request_hash)]
        return matches[0] if matches and scheme.lower() == "bearer" else None

    async def sync_grants(self, bank: Bank) -> None:
        """Makes the bank's grants to API keys match the config, revoking any right that was removed from it."""
        configured_grants = {
            grant
            for name, key in self._settings.items()
            for namespace in key.namespaces
            for grant in build_grants(f"agent:{_PRINCIPAL_PREFIX}{name}", namespace, key.rights)
        }
        current_grants = {
            grant for grant in await bank.list_grants() if grant[0].startswith(f"agent:{_PRINCIPAL_PREFIX}")
        }
        await gather_or_cancel(
            bank.revoke(subject, namespace, [right]) for subject, namespace, right in current_grants - configured_grants
        )
        await gather_or_cancel(
            bank.grant(subject, namespace, [right]) for subject, namespace, right in configured_grants - current_grants
        )

    def _add_key(self, variable: str, secret: str, key: ApiKey) -> None:
        secret = secret.strip()
        if not (secret and secret.isascii() and secret.isprintable()):
            raise InputError(
                f"{variable} must be set to a printable ASCII secret. Try: export {variable}=$(openssl rand -hex 16)"
            )
        if self._keys_by_hash.setdefault(_hash_secret(secret), key) is not key:
            raise InputError(f"{variable} has the same secret as another key. Use a distinct secret for each key.")


def _hash_secret(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
