"""A team and a kind of task of your own, trained and scored.

python examples/custom_team.py [KEY=VALUE ...]
"""

import sys
from dataclasses import dataclass

from latenthive.actors.tasks.base import Outcome, task_id
from latenthive.actors.teams.base import Ask, Reply, Team
from latenthive.cluster import Hive
from latenthive.protocols.trajectories import Role

CLERK = Role("clerk", "routes a ticket", "Name the desk that handles this ticket.")
MANAGER = Role("manager", "settles doubts", "Reply with the name of the desk alone.")


async def escalate(ask: Ask) -> Reply:
    """The manager speaks only when the clerk's reply is more than a name."""
    reply = await ask(CLERK)
    return reply if len(reply.text.split()) == 1 else await ask(MANAGER, [reply])


help_desk = Team((CLERK, MANAGER), escalate)


@dataclass(frozen=True)
class Ticket:
    question: str
    gold: str
    instructions: str = ""

    @property
    def id(self) -> str:
        return task_id(self.question)

    def start(self) -> Ticket:
        return self

    async def step(self, action: str) -> Outcome:
        """A reply that names the desk among other words earns half."""
        right = action.strip().lower() == self.gold
        return Outcome(reward=1.0 if right else 0.5 * (self.gold in action.lower()), success=right)


DESKS = {"printer": "falcon", "password": "maple", "invoice": "harbour", "laptop": "tiger"}
TRAIN = ["My {} does not work.", "Who can help with a {}?", "Trouble with the {} again.", "I need a new {}."]
TEST = ["Something is wrong with my {}.", "A question about the {}, please."]


def tickets(wordings: list[str]) -> list[Ticket]:
    return [Ticket(wording.format(thing), desk) for thing, desk in DESKS.items() for wording in wordings]


def train_and_score(hive: Hive) -> dict[str, float]:
    hive.train(tickets(TRAIN))
    designs = ("none", "latent")
    return {design: hive.evaluate(tickets(TEST), overrides={"memory.design": design}).accuracy for design in designs}


SETTINGS = ["team.name=custom_team:help_desk", "memory.k=3", "sampling.max_new_tokens=8", "lmpo.steps=2"]

if __name__ == "__main__":
    with Hive(overrides=[*SETTINGS, *sys.argv[1:]]) as hive:
        for design, accuracy in train_and_score(hive).items():
            print(f"{design:>6} memory: {accuracy:.0%}")
