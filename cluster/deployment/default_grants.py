"""The default grants of a run's agents."""

from ...actors.roster import AGENTS_TEAM
from ...memory_hierarchy.bank.client import Bank
from ...protocols import codec


async def grant_default_rights(bank: Bank, namespace: str) -> None:
    """Grants the agents every right in `namespace`, only once, so that the owner's later revocations persist."""
    marker_key = (namespace, "", "latenthive/agents-admitted")
    if not codec.unpack_value(await bank.get(marker_key)):
        await bank.grant(f"team:{AGENTS_TEAM}", namespace)
        await bank.put(marker_key, codec.pack_value(True))
