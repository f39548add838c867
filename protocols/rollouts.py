"""The input records of training."""

from dataclasses import dataclass, replace

from .generation import Completion, Message
from .latents import ComposerRequest


@dataclass(frozen=True, slots=True)
class Example:
    """One supervised turn of the warm start."""

    messages: tuple[Message, ...]
    request: ComposerRequest
    reply: str


@dataclass(frozen=True, slots=True)
class Sample:
    """Every turn of one team run, as it was sampled."""

    reward: float
    completions: tuple[Completion, ...]

    def strip_for_training(self) -> Sample:
        """Drops what the learner does not read. The latents' bytes are about 90% of a turn."""
        return Sample(self.reward, tuple(map(_strip_completion, self.completions)))


@dataclass(frozen=True, slots=True)
class Group:
    """The samples of one task under one composer version."""

    task_id: str
    composer_version: int
    temperature: float
    samples: tuple[Sample, ...]


def _strip_completion(completion: Completion) -> Completion:
    latents = completion.prompt.latents
    prompt = replace(completion.prompt, latents=latents and replace(latents, data=b""))
    return replace(completion, prompt=prompt, text="", alternatives=())
