"""Rewards for replies as models write them. The cases are model-labelled."""

import json
from pathlib import Path

import pytest

from latenthive.actors.tasks.grading import grade_answer
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.matching import is_correct
from latenthive.actors.tasks.questions import Question
from latenthive.protocols.errors import ServiceError

CASES = list(map(json.loads, (Path(__file__).parents[1] / "cases" / "grading.jsonl").read_text().splitlines()))
SOLUTION = "Each box has 6*14=<<6*14=84>>84 pens, and 2 are lost.\n#### 1,082"
CODE_TASK = next(case["task"] for case in CASES if case["kind"] == "fences")
CORRECT_ANSWER, WRONG_ANSWER = (
    f"def middle(items):\n    return {body}\n" for body in ("sorted(items)[len(items) // 2]", "items[1]")
)


def load_row(tmp_path, row):
    (tmp_path / "task.jsonl").write_text(json.dumps(row))
    return load_tasks(tmp_path / "task.jsonl")[0]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
async def test_grading_case_gets_expected_reward(case, tmp_path):
    assert (await grade_answer(load_row(tmp_path, case["task"]), case["reply"])).reward == case["reward"]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("1.50", "1.5"),
        ("1/2", "0.5"),
        (r"$\dfrac{3}{4}$", "0.75"),
        ("-$1,200.00", "-1200"),
        ("1e3", "1000"),
        ("**42**.", "42"),
        (r"50\%", "50%"),
        ("(2,7]", "(2, 7]"),
        (r"\left( 2, 7 \right]", "(2, 7]"),
        ("$x-3$.", "x - 3"),
        ("play(song='Hey Jude')", 'play(song="hey jude")'),
        ("```sql\nSELECT MAX(a) FROM b\n```", "SELECT MAX( a ) FROM b ;"),
        (r"So \boxed{\frac{1}{2}} is it.", r"First halve it: $\boxed{\frac{1}{2}}$."),
        ("<think>Perhaps Quito.</think>\nLima", "Lima"),
        ("Perhaps Quito.</think>Lima", "Lima"),
        ("Paris, France", "Paris (France)"),
        ("AC/DC", "ac dc"),
        ("No!", "no"),
        ("The answer is 1082 pens.", SOLUTION),
        ("6 * 14 = 84, so there are 1,082 pens.", SOLUTION),
        (r"\boxed{1082}", SOLUTION),
    ],
)
def test_equal_answers_match(reply, answer):
    assert is_correct(reply, [answer])


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("a/b", "a-b"),
        ("a b", "a-b"),
        ("n", "n!"),
        ("6!", "6"),
        ("f(x)", "f'(x)"),
        ("-total", "total"),
        ("total / tax", "total - tax"),
        ("(1, 2)", "[1, 2]"),
        ("1 2", "(1, 2)"),
        ("{1, 2}", "(1, 2)"),
        ("2*3", "2**3"),
        ("x > 1", "x >= 1"),
        ("ls l", "ls -l"),
        ("50", "50%"),
        ("€5", "$5"),
        ("2134", "02134"),
        ("0.33", "1/3"),
        ("1/0", "2/0"),
        ("9e999999999", "1"),
        ("<think>Lima", "Lima"),
        ("<think>\\boxed{5}</think>6", "5"),
        ("\\boxed{5} or \\boxed{6}", "5"),
        ("84", SOLUTION),
        ("It is 1082 less 2, so 1080.", SOLUTION),
        ("1082\n#### 84", SOLUTION),
        ("The change is -1082.", SOLUTION),
    ],
)
def test_different_answers_do_not_match(reply, answer):
    assert not is_correct(reply, [answer])


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        (f"{CORRECT_ANSWER}```\nThis sorts first.", 1),
        ("    return sorted(items)[len(items) // 2]\n```", 1),
        (f"```python\nranked = sorted(items)\n```\nIn full:\n```python\n{CORRECT_ANSWER}```", 1),
        (
            "```python\nPAIR = 2\n```\n```python\ndef middle(...\n```\n"
            f"```python\n{CORRECT_ANSWER.replace('2', 'PAIR')}```",
            1,
        ),
        (f"```python\n{WRONG_ANSWER}```\nNo, rather:\n```python\n{CORRECT_ANSWER}```", 1),
        (f"```python\n{CORRECT_ANSWER}```\nNo, rather:\n```python\n{WRONG_ANSWER}```", 0),
        (f"<think>\n```python\n{CORRECT_ANSWER}```\n</think>\nI give up.", 0),
        (f"```python\n{CORRECT_ANSWER}END = '</think>'\n```", 1),
    ],
)
async def test_last_program_in_reply_is_graded(reply, reward, tmp_path):
    assert (await grade_answer(load_row(tmp_path, CODE_TASK), reply)).reward == reward


async def test_grader_exception_message_names_task():
    class BrokenQuestion(Question):
        async def step(self, action):
            return {}[action]

    with pytest.raises(ServiceError, match=r"task 'Capital of Peru\?' raised KeyError.*test_grading_cases.py, line"):
        await grade_answer(BrokenQuestion("Capital of Peru?", "Lima"), "Lima")


@pytest.mark.parametrize(
    "path",
    [
        *(f"banking77/{split}.csv" for split in ("train", "test")),
        *(f"{name}/{split}.jsonl" for name in ("hwu64-calls", "geoquery") for split in ("train", "test")),
        *("gsm8k/train.jsonl.gz", "gsm8k/test.jsonl"),
    ],
)
async def test_gold_answers_match_themselves_and_not_their_nearest_neighbours(data, path):
    def get_final_answer(task):
        return task.gold.rpartition("#### ")[2].replace(",", "").casefold()

    # Sort, so that each answer is compared with a lexically close one.
    tasks = sorted(load_tasks(data / path), key=get_final_answer)
    for task, next_task in zip(tasks, tasks[1:] + tasks[:1], strict=True):
        assert (await task.step(task.gold)).success
        if get_final_answer(task) != get_final_answer(next_task):
            assert not (await task.step(next_task.gold)).success, (task.gold, next_task.gold)
