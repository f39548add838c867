"""The interaction graph: a run's turns, with an edge wherever one turn read another."""

from ....protocols.trajectories import Role, Trajectory
from ..base import DesignContext
from ..excerpts import find_role_turn_index, format_numbered_list, format_transcript, truncate_middle
from ..model_calls import ModelCalls

_MAX_UNFILTERED_TURNS = 2
_MAX_CANDIDATE_TURNS = 24


async def build_core_transcript(model: ModelCalls, context: DesignContext, trajectory: Trajectory, role: Role) -> str:
    """The transcript of the ancestors of the role's turn, filtered to those that the model selects as essential."""
    role_turn_index = find_role_turn_index(trajectory, role)
    ancestors = set() if role_turn_index is None else _find_ancestors(trajectory, role_turn_index)
    if len(ancestors) > _MAX_UNFILTERED_TURNS:
        # The prompt is the same for every role and task, so the model is called once per trajectory.
        limit, candidate_indices = context.settings.max_chars, range(len(trajectory.turns))[-_MAX_CANDIDATE_TURNS:]
        messages = [f"{turn.role}: {turn.reply}" for turn in trajectory.turns[-_MAX_CANDIDATE_TURNS:]]
        turns = format_numbered_list(messages, 2 * limit // len(messages))
        question = "Which of these messages were essential to solving it?"
        prompt = f"Task: {truncate_middle(trajectory.task, limit)}\n\n{turns}\n\n{question}"
        if essential_indices := await model.choice(context, prompt, len(candidate_indices)):
            ancestors -= set(candidate_indices) - {candidate_indices[index] for index in essential_indices}
    return format_transcript(trajectory, ancestors)


def _find_ancestors(trajectory: Trajectory, end: int) -> set[int]:
    """The ancestors of turn `end`, and the action of each earlier step, taken to be that step's last turn."""
    end_step = trajectory.turns[end].step
    actions = {turn.step: turn_index for turn_index, turn in enumerate(trajectory.turns) if turn.step < end_step}
    visited = {end}
    for turn_index in range(end, -1, -1):
        if turn_index in visited:
            visited.update(trajectory.turns[turn_index].parents)
    return {*visited, *actions.values()} - {end}
