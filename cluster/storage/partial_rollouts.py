"""The partial output file of `latenthive collect`, which the same command resumes."""

import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...memory_hierarchy.io.durable import write_durably
from ...protocols.episode_records import Episode
from .rollout_files import serialize_rollout


@dataclass(frozen=True, slots=True)
class EncodedGroup:
    lines: bytes
    rewards: list[float]
    truncated_count: int


def encode_group(episodes: Sequence[Episode]) -> EncodedGroup:
    """Runs in the agent actor, so that the driver only appends bytes."""
    lines = "".join(json.dumps(serialize_rollout(episode), separators=(",", ":")) + "\n" for episode in episodes)
    rewards = [episode.trajectory.reward for episode in episodes]
    return EncodedGroup(lines.encode(), rewards, sum(episode.is_truncated for episode in episodes))


class PartialRollouts:
    def __init__(self, output_path: Path) -> None:
        self._output_path = output_path
        self.path = output_path.with_name(f"{output_path.name}.partial")
        self._job_path = output_path.with_name(f"{output_path.name}.partial.job")

    def resume(self, job_digest: str, task_ids: Sequence[str], group_size: int) -> tuple[int, list[float]]:
        """Truncates the file to its complete groups. Returns the count of tasks that they cover, and their rewards.

        `job_digest` identifies the tasks, config and composer. The file of another job is renamed, not truncated.
        """
        if self.path.stat().st_size and not (self._job_path.exists() and self._job_path.read_text() == job_digest):
            candidate_paths = (self.path.with_name(f"{self.path.name}.{number}") for number in itertools.count(1))
            renamed_path = self.path.rename(next(path for path in candidate_paths if not path.exists()))
            logging.getLogger(__name__).warning("%s is from another job. It is now %s.", self.path, renamed_path)
            self.path.touch()
        write_durably(self._job_path, job_digest.encode())
        task_count, byte_count, rewards = 0, 0, []
        with self.path.open("r+b") as file:
            for lines in itertools.batched(file, group_size, strict=False):
                try:
                    rows = [json.loads(line) for line in lines if line.endswith(b"\n")]
                    # An ungradable task has no lines, so the group may belong to a later one.
                    index = task_ids.index(rows[group_size - 1]["task_id"], task_count)
                except ValueError, LookupError:
                    break
                task_count, byte_count = index + 1, byte_count + sum(map(len, lines))
                rewards += [row["reward"] for row in rows]
            file.truncate(byte_count)
        return task_count, rewards

    def finish(self) -> None:
        self.path.replace(self._output_path)
        self._job_path.unlink()
