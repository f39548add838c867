"""How far the int8 engine's next-token distributions lie from those of transformers in float32."""

import argparse

import torch

from latenthive.actors.engine.engine import Engine
from latenthive.actors.engine.settings import EngineSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone
from latenthive.protocols.generation import Message, Sampling

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "My card has not arrived after two weeks. What should I do?",
    "What is 17 times 23? Work it out step by step.",
    "Who composed The Magic Flute, and when?",
    "Translate into French: the train leaves at noon.",
    "Tell me a short story about a lighthouse.",
    "List three differences between TCP and UDP.",
)
REPLY_TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ModelSettings().name)
    settings = ModelSettings(name=parser.parse_args().model, device="cpu")
    engine, reference_model = Engine(settings, EngineSettings(int8=True)), load_backbone(settings)
    for seed, question in enumerate(QUESTIONS):
        sampling = Sampling(REPLY_TOKENS, temperature=1.0, seed=seed, top_logprobs=20)
        engine.add(seed, engine.chat.prompt([Message("user", question)]), sampling)
    divergences, gaps, agreements = [], [], []
    while engine.busy:
        for _, completion in engine.step():
            ids, length = completion.prompt.token_ids + completion.reply_ids[:-1], len(completion.reply_ids)
            expected = reference_model(torch.tensor([ids]), logits_to_keep=length).logits[0].double().log_softmax(1)
            top_ids, top_logprobs = torch.tensor(completion.alternatives, dtype=torch.float64).unbind(2)
            p, q = (
                _append_remainder(logprobs.exp()) for logprobs in (top_logprobs, expected.gather(1, top_ids.long()))
            )
            divergences.append((p * (p / q).log()).sum(1))
            gaps.append((expected[range(length), list(completion.reply_ids)] - torch.tensor(completion.logprobs)).abs())
            agreements.append((top_ids[:, 0] == expected.argmax(1)).double())
    print(
        f"{len(torch.cat(gaps))} tokens: KL {torch.cat(divergences).mean():.4f} nats, "
        f"log-probability gap {torch.cat(gaps).mean():.3f}, same likeliest token {torch.cat(agreements).mean():.1%}"
    )


def _append_remainder(probabilities: torch.Tensor) -> torch.Tensor:
    """Adds one outcome for all the other tokens."""
    return torch.cat((probabilities, 1 - probabilities.sum(1, keepdim=True)), 1).clamp(min=1e-9)


if __name__ == "__main__":
    main()
