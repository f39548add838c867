"""The built-in roles. Prompts are short and suit any kind of task, which adds its own instructions."""

from dataclasses import replace

from ...protocols.trajectories import Role

ASSISTANT = Role("assistant", "gives a first answer", "Solve the task. Reply with the answer alone.")
USER_PROXY = Role("user_proxy", "checks the answer", "Check the assistant's reply. Reply with the right answer alone.")
OPENING_PROXY = replace(ASSISTANT, name=USER_PROXY.name)
ACTOR = Role("actor", "improves the answer", "Improve on the replies shown. Reply with the answer alone.")
CRITIC = Role(
    "critic",
    "reviews a draft",
    "Review the reply shown. Say Agree, or name its mistake in one sentence.",
    answers=False,
)
SUMMARISER = Role("summariser", "gives the final answer", "Weigh the replies shown. Reply with the best answer alone.")

# Peers with identical prompts would give identical greedy replies, so each gets a different prompt variant.
_PROMPT_VARIANTS = (
    "Solve the task.",
    "Solve the task with care for its details.",
    "Solve the task in the simplest way.",
    "Solve the task as an expert would.",
)


def make_peer_role(family: str, number: int) -> Role:
    """One of several agents that answer in parallel, numbered from 1."""
    variant = _PROMPT_VARIANTS[(number - 1) % len(_PROMPT_VARIANTS)]
    return Role(f"{family}_{number}", ASSISTANT.profile, f"{variant} Reply with the answer alone.")


def make_ranker_role(top_k: int) -> Role:
    return Role("ranker", "ranks the answers", f"Name the {top_k} debaters whose replies are best.", answers=False)
