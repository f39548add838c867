"""DyLAN: rounds of debate that stop at consensus, with a ranker that drops the weaker half midway."""

import random
import re
from collections.abc import Sequence

from ..tasks.matching import normalize_answer
from .base import Ask, Reply, Team
from .graph import together
from .roles import make_peer_role, make_ranker_role
from .settings import TeamSettings


def make_dylan_team(settings: TeamSettings, seed: int) -> Team:
    debaters = tuple(make_peer_role("debater", number) for number in range(1, settings.debaters + 1))
    top_k = max(2, len(debaters) // 2)
    ranker_role = make_ranker_role(top_k)
    ranking_round = (settings.rounds + 1) // 2 if settings.rounds > 1 and len(debaters) > top_k else None

    async def run_team(ask: Ask) -> Reply:
        active_roles = debaters
        replies: list[Reply] = []
        for round_number in range(1, settings.rounds + 1):
            replies = await together([ask(role, replies) for role in active_roles])
            if len(_find_plurality(replies)) > 2 * len(active_roles) // 3:
                break
            if round_number == ranking_round:
                # Shuffle to counter the ranker's position bias.
                rng = random.Random(repr((seed, [reply.text for reply in replies])))
                ranking = await ask(ranker_role, rng.sample(replies, len(replies)))
                if top_names := _parse_ranking(ranking.text, [role.name for role in active_roles], top_k):
                    active_roles = tuple(role for role in active_roles if role.name in top_names)
                    replies = [reply for reply in replies if reply.role in top_names]
        return (_find_plurality(replies) or replies)[0]

    return Team(debaters if ranking_round is None else (*debaters, ranker_role), run_team)


def _find_plurality(replies: Sequence[Reply]) -> list[Reply]:
    """The replies with the most frequent answer. The earliest answer wins a tie; empty replies are ignored."""
    replies_by_answer: dict[str, list[Reply]] = {}
    for reply in replies:
        if text := reply.text.strip():
            # Case and punctuation are significant in a program.
            is_program = "\n" in text or "`" in text
            replies_by_answer.setdefault(text if is_program else normalize_answer(text), []).append(reply)
    return max(replies_by_answer.values(), key=len, default=[])


def _parse_ranking(ranking: str, names: Sequence[str], count: int) -> list[str]:
    """The first `count` debaters that the ranker names, or an empty list if it names fewer."""
    numbers = re.findall(r"(?<![\d.])\d+(?!\.?\d)", ranking)
    ranked_names = [name for name in dict.fromkeys(f"debater_{number}" for number in numbers) if name in names]
    return ranked_names[:count] if len(ranked_names) >= count else []
