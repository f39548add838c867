"""Compares latent memory with text memory and with copying from the bank, on a trained run directory.

python benchmarks/neighbours.py DIR --test F latent:5 latent:1 text:5

Each row is a design and its K. Every row is compared with the first, question by question, by an exact sign test.
`vote` sums the similarities of the K nearest runs that give each answer. `shuffled` is `latent` with shuffled
retrieval. `draft` grades the drafting composer's drafts alone, and `shown` gives them to one agent as an earlier turn.
"""

import argparse
import asyncio
from collections import Counter
from collections.abc import Sequence

from scipy.stats import binomtest

from latenthive.actors.runtime.concurrency import map_ordered
from latenthive.actors.tasks.base import Task
from latenthive.actors.tasks.grading import grade_answer
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.selection import sample_tasks
from latenthive.actors.turn_executor import insert_memory
from latenthive.cluster import AsyncHive, Hive
from latenthive.cluster.evaluation import compute_wilson_interval
from latenthive.memory_hierarchy.designs.base import Remembered
from latenthive.protocols.episode_records import Episode
from latenthive.protocols.generation import Sampling
from latenthive.protocols.reads import Query


async def evaluate_design(hive: AsyncHive, tasks: Sequence[Task], design: str, k: int) -> tuple[dict[str, bool], float]:
    """Whether each task was solved, and the mean prompt positions."""
    episodes: list[Episode] = []
    overrides = {"memory.design": design, "memory.k": k, "memory.fall_back": False}
    if design == "shuffled":
        overrides |= {"memory.design": "latent", "memory.retrieval": design}
    score = await hive.evaluate(tasks, overrides=overrides, on_episode=episodes.append)
    return {
        episode.trajectory.task_id: episode.trajectory.success for episode in episodes
    }, score.prompt_tokens / score.tasks


async def evaluate_drafts(
    hive: AsyncHive, tasks: Sequence[Task], k: int, is_shown: bool
) -> tuple[dict[str, bool], float]:
    role, candidate_count, position_counts = hive.resolve_role(None), hive.config.agent_memory.candidate_count, []

    async def grade_draft(task: Task) -> tuple[str, bool]:
        query = Query(task.question, candidate_count, task.id, max_sources=k)
        latents = (await hive.session.recall(query, role, composer=hive.versions.current)).latents
        text = latents.composer_input.draft.text
        if is_shown:
            _, messages = hive.make_turn_input(task.question, role)
            messages = insert_memory(messages, Remembered(exchanges=((task.question, text),) if text else ()))
            with hive.population.acquire_engine("") as engine:
                completion = await engine.generate(messages, None, Sampling(latents.count + 16))
            text = completion.text
            position_counts.append(len(completion.prompt.token_ids))
        return task.id, (await grade_answer(task, text)).success

    return dict([outcome async for outcome in map_ordered(grade_draft, tasks, 256)]), sum(position_counts) / len(tasks)


async def evaluate_voting(hive: AsyncHive, tasks: Sequence[Task], k: int) -> tuple[dict[str, bool], float]:
    async def vote_on_task(task: Task) -> tuple[str, bool]:
        weights = Counter[str]()
        for hit in (await hive.session.retrieve(Query(task.question, k, task.id))).hits:
            weights[hit.entry.trajectory.answer] += hit.score
        return task.id, (await grade_answer(task, weights.most_common(1)[0][0])).success

    return dict([outcome async for outcome in map_ordered(vote_on_task, tasks, 256)]), 0


async def compare_designs(options: argparse.Namespace) -> None:
    async with Hive(options.directory, overrides=options.set) as hive:
        tasks = sample_tasks(load_tasks(options.test, hive.config.tasks), options.limit, hive.config.seed)
        baseline: dict[str, bool] = {}
        for row in options.rows:
            design, k = row.split(":")
            if design == "vote":
                evaluation = evaluate_voting(hive, tasks, int(k))
            elif design in ("draft", "shown"):
                evaluation = evaluate_drafts(hive, tasks, int(k), design == "shown")
            else:
                evaluation = evaluate_design(hive, tasks, design, int(k))
            success_by_task, positions = await evaluation
            baseline = baseline or success_by_task
            correct_count = sum(success_by_task[task.id] for task in tasks)
            win_count, loss_count = (
                sum(a[id] > b[id] for id in a) for a, b in [(success_by_task, baseline), (baseline, success_by_task)]
            )
            p_value = binomtest(win_count, win_count + loss_count).pvalue if win_count + loss_count else 1
            low, high = compute_wilson_interval(correct_count, len(tasks))
            print(
                f"{row:10} {correct_count / len(tasks):.1%} ({low:.1%} to {high:.1%}) of {len(tasks)}; "
                f"{positions:.1f} prompt positions; "
                f"against the first row +{win_count} -{loss_count}, p = {p_value:.2g}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument(
        "rows",
        nargs="+",
        metavar="DESIGN:K",
        help="a memory design or `vote`, `shuffled`, `draft`, `shown`; vote:1 is the nearest",
    )
    parser.add_argument("--test", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    asyncio.run(compare_designs(parser.parse_args()))


if __name__ == "__main__":
    main()
