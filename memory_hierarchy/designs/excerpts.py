"""Formats trajectories as prompt text of bounded length."""

from collections.abc import Callable, Collection, Iterable, Sequence

from ...protocols.entries import Entry
from ...protocols.reads import Retrieval
from ...protocols.trajectories import Role, Trajectory
from .base import Remembered


def truncate_middle(text: str, limit: int) -> str:
    """Truncates the middle of `text` to fit `limit`, and inserts the count of removed characters."""
    if len(text) <= limit:
        return text
    length = max(0, limit - len(f" [{len(text)} characters cut] "))
    return f"{text[: length - length // 2]} [{len(text) - length} characters cut] {text[len(text) - length // 2 :]}"


def find_role_turn_index(trajectory: Trajectory, role: Role) -> int | None:
    """The index of the turn that `trajectory.get_reply(role)` returns. None for a demonstration."""
    turn_indices = [index for index, turn in enumerate(trajectory.turns) if turn.role == role.name]
    turn_indices = [index for index in turn_indices if trajectory.turns[index].reply == trajectory.get_reply(role)]
    answer_indices = (index for index, turn in enumerate(trajectory.turns) if turn.reply == trajectory.answer)
    return max(turn_indices or answer_indices, default=None)


def format_transcript(trajectory: Trajectory, turn_indices: Collection[int]) -> str:
    """The turns at `turn_indices`, with the environment's observations between the steps."""
    turns = [turn for index, turn in enumerate(trajectory.turns) if index in turn_indices]
    lines = [(turn.step, f"{turn.role}: {turn.reply}") for turn in turns]
    lines += [(step, f"Result: {text}") for step, text in enumerate(trajectory.observations[:-1]) if text]
    return "\n".join(line for _, line in sorted(lines, key=lambda line: line[0]))


def format_other_turns(role: Role, entry: Entry) -> str:
    """The transcript of `entry`, without the turn that `role` recalls as its reply."""
    if (trajectory := entry.trajectory) is None:
        return ""
    return format_transcript(trajectory, set(range(len(trajectory.turns))) - {find_role_turn_index(trajectory, role)})


def as_remembered(
    found: Retrieval, role: Role, limit: int, talk: Callable[[Entry], str] = lambda entry: ""
) -> Remembered:
    """Trajectories become chat turns, the best last, with `talk(entry)` after the task. Other entries form the note."""
    exchanges, note_lines = [], []
    for hit in found.hits:
        if (trajectory := hit.entry.trajectory) is None:
            note_lines.append(f"- {hit.entry.key}")
            continue
        transcript_text = truncate_middle(talk(hit.entry), max(limit // 2, limit - len(trajectory.task)) - 2)
        suffix = transcript_text and f"\n\n{transcript_text}"
        task_text = truncate_middle(trajectory.task, limit - len(suffix)) + suffix
        exchanges.append((task_text, truncate_middle(trajectory.get_reply(role), limit)))
    note = truncate_middle("\n".join(["Lessons from earlier tasks:", *note_lines]), limit) if note_lines else ""
    return Remembered(found, tuple(reversed(exchanges)), note)


def format_entries(entries: Sequence[Entry], limit: int) -> str:
    """Formats `entries` for a design's model calls, in about `limit` characters in total. Failures are labelled."""
    entry_limit = max(100, limit // max(1, len(entries)))

    def format_entry(entry: Entry) -> str:
        if (trajectory := entry.trajectory) is None:
            return f"Lesson: {truncate_middle(entry.key, entry_limit)}"
        label = "Right answer" if trajectory.success else "Wrong answer"
        task, answer = (truncate_middle(text, entry_limit // 2) for text in (trajectory.task, trajectory.answer))
        return f"Task: {task}\n{label}: {answer}"

    return "\n\n".join(map(format_entry, entries))


def format_numbered_list(items: Iterable[str], limit: int) -> str:
    lines = (truncate_middle(" ".join(item.split()), limit) for item in items)
    return "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))
