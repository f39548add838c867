"""The staleness study's keys, and the topics that its agents read and rewrite."""

from dataclasses import dataclass

from pydantic import Field

from ....actors.tasks.builtin import TOPICS, topic_tasks
from ....actors.tasks.demonstrations import make_demonstrations
from ....actors.tasks.questions import Question
from ....protocols.settings import Settings
from ....protocols.trajectories import Trajectory


class StalenessWorkload(Settings):
    seconds: float = Field(default=3.0, ge=0.1, le=3600)
    """How long a cell is measured."""
    topics: int = Field(default=16, ge=1, le=100_000)
    """What agents ask about, and rewrite. With real models these are topics of the built-in task."""
    skew: float = Field(default=0.0, ge=0, le=10)
    """The Zipf exponent with which reads and writes choose a topic. 0 is uniform."""
    read_rate: float = Field(default=10.0, gt=0, le=10_000)
    """Reads a second by each agent, at Poisson times. With real models each is a whole episode."""
    write_rate: float = Field(default=5.0, ge=0, le=10_000)
    """Writes a second by all agents together, at Poisson times. Each gives one topic a new answer."""


@dataclass(frozen=True, slots=True)
class TopicDataset:
    """With simulated models a topic is one entry, and its question is that entry's key."""

    simulated: bool

    def build_questions(self, topic: int, revision: int = 0) -> list[Question]:
        if self.simulated:
            return [Question(f"question {topic}", f"answer {revision}")]
        return list(topic_tasks(TOPICS[topic], "test", revision))

    def build_trajectories(self, topic: int, revision: int = 0) -> list[Trajectory]:
        """Storing them replaces the topic's earlier trajectories."""
        if self.simulated:
            return [Trajectory(f"topic {topic}", f"question {topic}", f"answer {revision}")]
        return make_demonstrations(topic_tasks(TOPICS[topic], "train", revision))
