"""Runs one episode of a task with a team, and builds each turn's messages."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence

from ..protocols.episode_records import Decision, Episode, Spoken, TurnKey, TurnRequest
from ..protocols.generation import Message
from ..protocols.trajectories import Role, Trajectory, Turn
from .tasks.base import Task
from .tasks.guarded import GuardedEnvironment
from .teams.base import Reply, Team

RunTurn = Callable[[TurnRequest], Awaitable[Spoken]]


class _EpisodeState:
    """The `Ask` that a team receives."""

    def __init__(self, task: Task, run_turn: RunTurn, recorded_turns: Mapping[TurnKey, Spoken]) -> None:
        self.task_id = task.id
        self.question = self.transcript = task.question
        self.turns: list[Turn] = []
        self.turn_results: dict[int, Spoken] = {}
        self.observations: list[str] = []
        self.decisions: list[Decision] = []
        self._instructions = task.instructions
        self._run_turn = run_turn
        self._recorded_turns = recorded_turns
        self._occurrences = Counter[str]()

    async def __call__(self, role: Role, context: Sequence[Reply] = (), /) -> Reply:
        position, step, parents = len(self.turns), len(self.observations), tuple([reply.position for reply in context])
        self.turns.append(Turn(role.name, "", step, parents))
        occurrence = self._occurrences[role.name]
        self._occurrences[role.name] += 1
        if (turn_result := self._recorded_turns.get((role.name, occurrence))) is None:
            parent_tokens = tuple([self.turn_results[parent].token for parent in parents])
            request = TurnRequest(role, self._build_messages(role, context), occurrence, parent_tokens)
            turn_result = await self._run_turn(request)
        text = turn_result.completion.text
        self.turns[position], self.turn_results[position] = Turn(role.name, text, step, parents), turn_result
        return Reply(role.name, text, position)

    def record_decision(self, name: str, choice_index: int, logprob: float | None = None) -> None:
        self.decisions.append(Decision(name, choice_index, logprob))

    def _build_messages(self, role: Role, context: Sequence[Reply]) -> tuple[Message, ...]:
        # The most widely shared text comes first, so that the engine's prefix cache reuses it.
        system = "\n".join(filter(None, (role.instructions, self._instructions)))
        user = Message("user", "\n\n".join([self.transcript, *(f"{reply.role}: {reply.text}" for reply in context)]))
        return (Message("system", system), user) if system else (user,)


async def run_episode(
    task: Task, team: Team, run_turn: RunTurn, recorded_turns: Mapping[TurnKey, Spoken] | None = None
) -> Episode:
    """A turn in `recorded_turns` is taken from there, and not run."""
    start_time, environment = time.time(), GuardedEnvironment(task)
    state = _EpisodeState(task, run_turn, recorded_turns or {})
    while True:
        action = (await team.play(state)).text
        outcome = await environment.step(action)
        state.observations.append(outcome.observation)
        if outcome.done:
            break
        state.transcript += f"\n\nAction: {action}\nResult: {outcome.observation}"
    observations = tuple(state.observations) if any(state.observations) else ()
    trajectory = Trajectory(
        state.task_id, state.question, action, outcome.reward, outcome.success, tuple(state.turns), observations
    )
    turn_results = tuple([turn_result for _, turn_result in sorted(state.turn_results.items())])
    return Episode(trajectory, turn_results, 0, start_time, decisions=tuple(state.decisions))
