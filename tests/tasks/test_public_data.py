"""Tests on the unmodified files of public data sets."""

import os
from pathlib import Path

import pytest

from latenthive.actors.tasks.base import Outcome
from latenthive.actors.tasks.grading import grade_answer, grade_answers
from latenthive.actors.tasks.loading import load_tasks

DATA_DIRECTORY = Path(os.environ.get("LATENTHIVE_DATA", ""))
pytestmark = pytest.mark.skipif(not os.environ.get("LATENTHIVE_DATA"), reason="LATENTHIVE_DATA is not set")

QUESTION_ROW_COUNTS = {
    "banking77/train.csv": 10_003,
    "banking77/test.csv": 3_080,
    "popqa/popQA_1000.tsv": 1_000,
    "popqa/popqa_full_qa.jsonl": 14_267,
    "triviaqa/triviaqa_sample.json": 1,
    "triviaqa/triviaqa_test.jsonl": 1_000,
    "strategyqa/train.json": 2_061,
    "strategyqa/dev.json": 229,
}
CODE_ROW_COUNTS = {
    "humaneval/HumanEval.jsonl.gz": 164,
    "kodcode/KodCode_algorithm_100_1741212598.json": 31,
    "kodcode/KodCode_prefill_200_1741214325.json": 172,
    "bigcodebench/BigCodeBench.jsonl.gz": 1_140,
}


@pytest.mark.parametrize(("name", "count"), (QUESTION_ROW_COUNTS | CODE_ROW_COUNTS | {"pddl": 50}).items())
def test_every_row_is_loaded(name, count):
    assert len(load_tasks(DATA_DIRECTORY / name)) == count


@pytest.mark.parametrize("name", QUESTION_ROW_COUNTS)
async def test_gold_answers_pass_and_other_answers_fail(name):
    for task in load_tasks(DATA_DIRECTORY / name):
        assert (await grade_answer(task, task.gold)).success
        assert not (await grade_answer(task, "")).success
        assert not (await grade_answer(task, "xyzzy")).success


@pytest.mark.parametrize("domain", ["gripper", "blockworld"])
async def test_plans_from_independent_planner_succeed(domain):
    from pyperplan.planner import HEURISTICS, SEARCHES, search_plan

    directory = DATA_DIRECTORY / "pddl" / domain
    for task in load_tasks(directory):
        plan = search_plan(f"{directory}.pddl", f"{directory}/{task.name}.pddl", SEARCHES["gbf"], HEURISTICS["hff"])
        actions = [action.name for action in plan]
        assert (await grade_answer(task, "\n".join(actions))).reward == 1
        assert not (await grade_answer(task, "\n".join(actions[:-1]))).success
        assert (await grade_answer(task, "")).reward == 0


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", CODE_ROW_COUNTS)
async def test_reference_solutions_pass_and_empty_answers_fail(name):
    """With -s, lists the tasks that cannot be graded on this machine."""
    tasks = load_tasks(DATA_DIRECTORY / name)
    gold_results = await grade_answers(tasks, [task.gold for task in tasks])
    gradable_tasks = [task for task, result in zip(tasks, gold_results, strict=True) if isinstance(result, Outcome)]
    failures = {row: result for row, result in enumerate(gold_results, 1) if not getattr(result, "success", False)}
    print(f"\n{name}: {len(tasks) - len(failures)} of {len(tasks)} pass", *failures.items(), sep="\n")
    assert not any(outcome.success for outcome in await grade_answers(gradable_tasks, [""] * len(gradable_tasks)))
    if name.startswith("humaneval"):
        assert not failures
    # A few published tests are nondeterministic, so a solution that has just passed can fail.
    assert (
        gradable_tasks
        and sum(isinstance(result, Outcome) for result in failures.values()) <= len(gradable_tasks) // 100
    )
