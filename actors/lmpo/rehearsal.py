"""Selects the warm-start examples that are scored through the frozen model, except for the drafting composer.

A hit is an example whose top-ranked source contains the demonstrated reply. When the hit rate is high, the remaining
error is in copying replies exactly. A miss would train inexact copying, so it trains only the source vote. A hit is
repeated with a high-loss reply as both the source and the target. At a hit rate of 0.5 or less, the examples are
unchanged.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ...memory_hierarchy.composer.blob_headers import hash_reply
from ...protocols.rollouts import Example

MAX_REPLIES, MAX_REPLY_CHARACTERS = 4096, 256
INITIAL_LOSS = 5.0
LOSS_INCREMENT_PER_STEP = 0.01
"""Added to every reply's loss at each step, since later updates may have raised its true loss."""


@dataclass(slots=True)
class Rehearsal:
    examples: int = 0
    hits: int = 0
    """Examples whose top-ranked source contained the demonstrated reply."""
    losses: dict[str, float] = field(default_factory=dict)
    """Each recalled reply's latest loss, by its digest. Checkpoints omit the text, which `forget` may have to erase."""
    replies: dict[str, str] = field(default_factory=dict)
    """The text of those digests that has been seen since the last restore."""

    def add_replies(self, replies: Iterable[str]) -> None:
        """Supplies the text of replies that were recalled before a restore, so that they can be rehearsed again."""
        self.replies.update((digest, reply) for reply in replies if (digest := hash_reply(reply)) in self.losses)

    def select_examples(
        self, examples: Sequence[Example], hits: Sequence[bool], rehearsals_per_hit: int, rng: random.Random
    ) -> list[tuple[Example, bool]]:
        """The step's examples, each with whether it is scored through the frozen model."""
        self.examples += len(examples)
        self.hits += sum(hits)
        rehearsal_probability = (
            1 - min(1.0, 2 * (1 - self.hits / max(1, self.examples))) ** 2 if rehearsals_per_hit else 0.0
        )
        self.losses = {digest: loss + LOSS_INCREMENT_PER_STEP for digest, loss in self.losses.items()}
        for source in (source for example in examples for source in example.request.sources):
            if source.success and len(source.reply) <= MAX_REPLY_CHARACTERS and len(self.losses) < MAX_REPLIES:
                self.losses.setdefault(hash_reply(source.reply), INITIAL_LOSS)
        self.add_replies(source.reply for example in examples for source in example.request.sources)

        selected_examples = [
            (example, hit or rng.random() >= rehearsal_probability) for example, hit in zip(examples, hits, strict=True)
        ]
        base_examples = [
            e
            for e, hit in zip(examples, hits, strict=True)
            for _ in range(rehearsals_per_hit)
            if hit and rng.random() < rehearsal_probability
        ]
        losses = {reply: self.losses[digest] for digest, reply in self.replies.items()}
        ranked_replies = sorted(sorted(losses), key=lambda reply: -losses[reply] * rng.expovariate(1))
        return selected_examples + [
            (_replace_reply(base_example, reply), True)
            for base_example, reply in zip(base_examples, ranked_replies, strict=False)
        ]

    def record_loss(self, reply: str, loss: float) -> None:
        if (digest := hash_reply(reply)) in self.losses:
            self.losses[digest] = loss


def _replace_reply(base_example: Example, reply: str) -> Example:
    """Reuses `base_example`'s cached prompt, with a single source to keep the composer pass cheap."""
    source = replace(base_example.request.sources[0], reply=reply, success=True)
    return Example(base_example.messages, replace(base_example.request, sources=(source,)), reply)
