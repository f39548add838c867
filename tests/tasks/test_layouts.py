"""Data sets in the layouts that the hubs publish."""

import json
from compression import zstd

import pytest

from latenthive.actors.tasks.grading import grade_answer
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.questions import Question
from latenthive.actors.tasks.search import Corpus
from latenthive.actors.tasks.selection import split_tasks
from latenthive.actors.tasks.settings import TaskSettings
from latenthive.protocols.errors import InputError
from latenthive.protocols.task_identity import compute_wording_key

ANIMALS = ["trout", "otter", "gecko", "heron"]
MAMMAL = {"question": "Which is a mammal?", "subject": "biology"}


@pytest.fixture
def load_rows(tmp_path):
    def load_rows(*rows, **settings):
        is_text = isinstance(rows[0], str)
        path = tmp_path / ("rows.csv" if is_text else "rows.jsonl")
        path.write_text("\n".join(rows if is_text else map(json.dumps, rows)))
        return load_tasks(path, TaskSettings(**settings))

    return load_rows


async def get_rewards(task, *replies):
    return [(await grade_answer(task, reply)).reward for reply in replies]


@pytest.mark.parametrize(
    "rows",
    [
        [MAMMAL | {"choices": ANIMALS, "answer": 1}],
        [MAMMAL | {"options": ANIMALS, "answer": "B", "category": "nature"}],
        [MAMMAL | {"options": ANIMALS, "answer": "Otter"}],
        [MAMMAL | {"choices": {"text": ANIMALS, "label": list("ABCD")}, "answerKey": "B"}],
        [MAMMAL | {"choices": {"text": ANIMALS, "label": list("1234")}, "answerKey": "2"}],
        [MAMMAL | {"choices": [{"label": a, "text": b} for a, b in zip("ABCD", ANIMALS, strict=True)], "label": "B"}],
        [MAMMAL | {"options": dict(zip("ABCD", ANIMALS, strict=True)), "answer_idx": "B", "answer": "otter"}],
        [MAMMAL | {"options": [f"{a}){b}" for a, b in zip("ABCD", ANIMALS, strict=True)], "correct": "B"}],
        [MAMMAL | dict(zip(["opa", "opb", "opc", "opd"], ANIMALS, strict=True)) | {"cop": 1}],
        [MAMMAL | {"choices": ANIMALS, "answer": 2}, MAMMAL | {"choices": ANIMALS[::-1], "answer": 4}],
        [{"ctx": MAMMAL["question"], "endings": ANIMALS, "label": "1"}],
        ["Question,A,B,C,D,Answer", "Which is a mammal?,trout,otter,gecko,heron,b"],
        ["question,option1,option2,option3,option4,answer", "Which is a mammal?,trout,otter,gecko,heron,2"],
        ["question,choices,answer", f'Which is a mammal?,"{ANIMALS}",1'],
    ],
)
async def test_multiple_choice_row_lists_its_options_and_accepts_letter_or_text(load_rows, rows):
    task = load_rows(*rows)[0]
    assert task.question == "Which is a mammal?\nA. trout\nB. otter\nC. gecko\nD. heron"
    correct_replies = (
        task.gold,
        "B",
        "otter",
        "B. otter",
        "Answer: B",
        "(b)",
        "The answer is B.",
        "**B) Otter**",
        "\\boxed{B}",
    )
    assert await get_rewards(task, *correct_replies) == [1] * len(correct_replies)
    assert not any(await get_rewards(task, "A", "1", "trout", "B. trout", "A. otter", "Answer: C", "A or B", ""))


async def test_distractors_are_shuffled_with_correct_answer(load_rows):
    distractors = {"distractor1": "trout", "distractor2": "gecko", "correct_answer": "otter"}
    tasks = load_rows(*({"question": f"Which is mammal {number}?"} | distractors for number in range(12)))
    assert {task.gold for task in tasks} == {"A. otter", "B. otter", "C. otter"}
    assert await get_rewards(tasks[0], "otter", "trout") == [1, 0]


def test_numeric_answers_resolve_by_type_or_are_rejected(load_rows):
    row = {"question": "1 + 1?", "choices": ["2", "1", "3"]}
    assert [load_rows(row | {"answer": answer})[0].gold for answer in (2, "2")] == ["C. 3", "A. 2"]
    with pytest.raises(InputError, match="both the options' indices and their texts"):
        load_rows("question,A,B,C,answer", "1 + 1?,2,1,3,2")
    with pytest.raises(InputError, match=r"line 2.*none of the options"):
        load_rows(row | {"answer": "A"}, row | {"answer": "F"})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"context": "Pier 4.", "question": "Where?", "answers": {"text": ["4"]}}, "Pier 4.\n\nWhere?"),
        ({"instruction": "Where?", "context": "Pier 4.", "response": "4"}, "Pier 4.\n\nWhere?"),
        ({"instruction": "Add.", "input": "2, 2", "output": "4", "text": "Add. 2, 2: 4"}, "Add.\n\n2, 2"),
        ({"instruction": "Add 2 and 2.", "input": "", "output": "4"}, "Add 2 and 2."),
        ({"premise": "It rains.", "hypothesis": "It is wet.", "label": 4}, "It rains.\n\nIt is wet."),
        ({"context": {"title": ["Pier"], "sentences": [["4."]]}, "question": "Q", "answer": 4}, "Pier\n4.\n\nQ"),
        ({"prompt": [{"role": "user", "content": "Q"}], "completion": [{"role": "assistant", "content": "4"}]}, "Q"),
        ({"prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": "4"}}, "Q"),
        (
            {"conversations": [{"from": a, "value": b} for a, b in zip(["human", "gpt"] * 2, "abc4", strict=True)]},
            "user: a\n\nassistant: b\n\nuser: c",
        ),
    ],
)
def test_question_is_joined_from_columns_or_messages(load_rows, row, expected):
    (task,) = load_rows(row)
    assert (task.question, task.gold, type(task.gold)) == (expected, "4", str)


def test_system_message_sets_instructions_and_context_columns_are_configurable(load_rows):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}]
    assert load_rows({"prompt": messages, "answer": "4"})[0].instructions == "Be brief."
    row = {"context": "C", "notes": "N", "question": "Q", "answer": "4"}
    assert [load_rows(row, context_columns=columns)[0].question for columns in ((), ("notes",))] == ["Q", "N\n\nQ"]


@pytest.mark.parametrize(("labels", "line"), [([-1, -1, -1], 1), (["N/A", "N/A"], 1), ([0, 2, -1, 1], 3)])
def test_withheld_labels_are_rejected(load_rows, labels, line):
    rows = [{"sentence": f"Film {index}", "label": label} for index, label in enumerate(labels)]
    with pytest.raises(InputError, match=f"line {line}.*withheld"):
        load_rows(*rows)
    assert len(load_rows(*rows, answer_column="label")) == len(labels)


@pytest.mark.parametrize("labels", [[-1, 1], [-1, 0, 1]])
def test_minus_one_is_accepted_as_class_label(load_rows, labels):
    assert load_rows(*({"sentence": f"Film {label}", "label": label} for label in labels))[0].gold == "-1"


@pytest.mark.filterwarnings("error")
def test_list_in_csv_cell_is_parsed_like_json(load_rows, recwarn):
    assert load_rows("question,answers", "Q,[1.50]")[0].answers == ("1.50",)
    assert load_rows("question,answer", r"Q,['\d']")[0].answers == (r"['\d']",)
    assert not recwarn


def test_json_nesting_limit_is_1000_levels(tmp_path):
    path = tmp_path / "deep.jsonl"
    path.write_text('{"question": "Q", "answer": "A", "extra": ' + "[" * 999 + "]" * 999 + "}")
    assert load_tasks(path)[0].gold == "A"
    path.write_text(path.read_text().replace("[]", "[[]]"))
    with pytest.raises(InputError, match="1,000 levels"):
        load_tasks(path)


def test_zstandard_file_is_read(tmp_path):
    (tmp_path / "rows.CSV.zst").write_bytes(zstd.compress(b"question,answer\nQ,A"))
    assert load_tasks(tmp_path / "rows.CSV.zst") == [Question("Q", "A")]


def test_split_keeps_question_variants_in_same_partition():
    tasks = [
        Question(text, "key") for n in range(100) for text in (f"What opens locker {n}?", f"what opens locker {n}")
    ]
    train_tasks, holdout_tasks = split_tasks(tasks, 20, "test")
    assert (len(train_tasks), len(holdout_tasks)) == (160, 20)
    assert not {t.question.lower().strip("?") for t in train_tasks} & {
        t.question.lower().strip("?") for t in holdout_tasks
    }


@pytest.mark.parametrize(
    ("first", "second", "are_equal"),
    [
        ("The printer is jammed", "the  printer is jammed.", True),
        ("Hi, what's my top-up limit?!", "hi whats my top up limit", True),
        ('Who wrote "Emma"?', "who wrote 'Emma'", True),
        ("退款进度？", "退款进度", True),  # noqa: RUF001
        ("What is 2-3?", "What is 2 3?", False),
        ("What is 5!?", "What is 5?", False),
        ("Is 1.5 even?", "Is 15 even?", False),
        ("Find f'(x)", "Find f(x)", False),
        ("Learn C++", "Learn C", False),
        ("?", "!", False),
    ],
)
def test_wording_key_ignores_only_case_and_sentence_punctuation(first, second, are_equal):
    assert (compute_wording_key(first) == compute_wording_key(second)) == are_equal


@pytest.mark.parametrize(("query", "index"), [("退款要多久", 0), ("怎么找回密码", 1), ("ลืมรหัสผ่าน", 2), ("ค่าส่ง", 3)])
def test_corpus_search_splits_scripts_without_spaces(tmp_path, query, index):
    passages = ["退款会在三天内到账", "忘记密码可以通过邮箱找回", "ถ้าลืมรหัสผ่านให้ติดต่อเรา", "ค่าส่งสินค้าคือห้าสิบบาท"]
    (tmp_path / "corpus.jsonl").write_text("\n".join(json.dumps({"text": passage}) for passage in passages))
    assert Corpus(str(tmp_path / "corpus.jsonl")).search_passages(query)[0] == passages[index]
