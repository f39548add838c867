"""A design's calls to the frozen model. A reply that cannot be parsed gives None, never a default score."""

import re

from ...protocols.codec import compute_digest
from ...protocols.generation import Message
from ..cache.single_flight import SingleFlight
from .base import DesignContext

_REPLY_CACHE_SIZE = 32_768

_RATING = re.compile(r"\**(?:[a-z]+:)?[\s*]*(10|[1-9])(?: ?/ ?10| out of 10)?[\s.*]*", re.IGNORECASE)
_NUMBERS = re.compile(r"(?:[a-z]+:? )?\d{1,4}(?:(?:,? and |, ?| )\d{1,4})*\.?", re.IGNORECASE)
_BULLET = re.compile(r"^(?:[-*]|\d+[.)])(?:\s+|$)")


class ModelCalls:
    """Runs each distinct prompt once, however many samples and roles request it.

    Replies are cached by a hash of the whole prompt. Prompts are built from fresh reads, so only a caller that may
    still read all of a reply's sources can get a cache hit.
    """

    def __init__(self) -> None:
        self._replies = SingleFlight[str](_REPLY_CACHE_SIZE)

    async def lines(self, context: DesignContext, prompt: str, tokens: int) -> list[str]:
        """The reply's lines, without bullets, blanks and headings."""
        reply = await self._generate_reply(context, prompt, tokens)
        lines = (_BULLET.sub("", line.strip()) for line in reply.splitlines())
        return list(dict.fromkeys(line for line in lines if line and not line.endswith(":")))

    async def sentence(self, context: DesignContext, prompt: str) -> str:
        """The reply's first line, or an empty string."""
        return next(iter(await self.lines(context, prompt, 48)), "")

    async def rating(self, context: DesignContext, prompt: str) -> int | None:
        reply = await self._generate_reply(context, f"{prompt} Reply with one number from 1 to 10.", 8)
        match = _RATING.fullmatch(reply.partition("\n")[0])
        return int(match[1]) if match else None

    async def choice(self, context: DesignContext, prompt: str, count: int) -> set[int] | None:
        """The zero-based indices that the model selects from `count` numbered items."""
        reply = await self._generate_reply(context, f"{prompt} Reply with their numbers alone.", 24)
        reply = reply.partition("\n")[0].strip()
        indices = {int(number) - 1 for number in re.findall(r"\d+", reply)} if _NUMBERS.fullmatch(reply) else None
        return indices if indices and indices <= set(range(count)) else None

    async def _generate_reply(self, context: DesignContext, prompt: str, tokens: int) -> str:
        messages = [Message("user", prompt)]
        key = compute_digest(context.session.principal.tenant, prompt, tokens)
        return (await self._replies.get(key, lambda: context.generate(messages, tokens))).strip()
