import csv
import gzip
import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latenthive.actors.tasks.builtin import REVISION_COUNT, TOPICS, builtin_tasks, topic_answer, topic_tasks
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.questions import Question
from latenthive.actors.tasks.settings import TaskSettings
from latenthive.memory_hierarchy.io.tables import read_text
from latenthive.protocols.errors import InputError

ROWS = [{"question": "Red, or blue?", "answer": "red"}, {"question": "Half of 3?", "answer": "1.50"}]
EXPECTED_TASKS = [Question(row["question"], row["answer"]) for row in ROWS]
LINES = "\n".join(map(json.dumps, ROWS))


@pytest.fixture
def load_file(tmp_path):
    def load_file(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_tasks(str(tmp_path / name), TaskSettings(**options))

    return load_file


FILE_VARIANTS = {
    "clean.csv": 'question,answer\n"Red, or blue?",red\nHalf of 3?,1.50\n',
    "excel.CSV": "\ufeffsep=;\r\nQuestion;ANSWER;;\r\nRed, or blue?;red;;\r\n;;;\r\nHalf of 3?;1.50;;",
    "title.csv": 'My quiz, week 1\n\n question , answer\n\n "Red, or blue?", red \nHalf of 3? ,1.50\n\n',
    "mac.tsv": "text\tcategory\rRed, or blue?\tred\rHalf of 3?\t1.50\r",
    "joined.csv": "q|a\nRed, or blue?|red\nq|a\nHalf of 3?|1.50\n",
    "lines.jsonl": '\n{"Question": "Red, or blue?", "answer": ["red"]}\r\n\r\n{"question":"Half of 3?","answer":1.50}',
    "lines.json": LINES,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "Data": ROWS}),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_format_variants_load_same_tasks(load_file, name):
    assert load_file(name, FILE_VARIANTS[name]) == EXPECTED_TASKS


INVALID_FILES = [
    ("a.csv", "question,answer\nok,1\nRed, or blue?,red\n", "line 3: 3 cells"),
    ("a.csv", 'Title\nquestion,answer\n"two\nlines",1\nwhy,\n', "line 5: 'answer' holds no answer"),
    ("a.csv", 'question,answer\n"open,1\nnext,2\n', "line 2: unexpected end"),
    ("a.csv", "question,answer,Answer\na,b,c\n", "two columns"),
    ("a.csv", "Title\nfoo;bar\n1;2\n", "columns are: foo, bar.*tasks.question_column"),
    ("a.csv", "query,prompt,output\na,b,c\n", "more than one possible question column"),
    ("a.csv", "question,answers\na,['b' 'c']\n", "line 2.*as JSON"),
    ("a.csv", "question,answer\n", "no rows"),
    ("a.csv", "", "no question column"),
    ("a.csv", "question,answer\ncafé,1".encode("latin-1"), "line 2.*UTF-8"),
    ("a.csv", "question,answer\na,1".encode("utf-16-le"), "UTF-16"),
    ("a.jsonl", LINES + "\n{oops}", "line 3"),
    ("a.jsonl", LINES + '\n\n{"question": "a", "answer": NaN}', "line 4.*no answer"),
    ("a.jsonl", LINES + "\n[1]", "line 3: expected an object"),
    ("a.jsonl", LINES + '\n{"question": "\\ud83d", "answer": "a"}', "line 3.*half of a character"),
    ("a.json", "[" * 100_000, "nested too deeply"),
    ("a.json.gz", gzip.compress(LINES.encode())[:-9], "Cannot read"),
    ("a.parquet", "text", "as Parquet"),
    ("a.xlsx", "text", "is not a .csv"),
]


@pytest.mark.parametrize(("name", "content", "message"), INVALID_FILES, ids=[case[2] for case in INVALID_FILES])
def test_invalid_file_is_rejected_with_cause(load_file, name, content, message):
    with pytest.raises(InputError, match=message):
        load_file(name, content)


def test_gzip_bomb_is_rejected(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a" * (4 << 20)))
    with pytest.raises(InputError, match="more than 1 MB"):
        read_text(tmp_path / "a.csv.gz", max_bytes=1 << 20)


def test_missing_path_is_not_treated_as_hub_name():
    with pytest.raises(InputError, match="does not exist"):
        load_tasks("owner/name")


CELLS = st.text('ab é,;|\t"\n', min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_csv_writer_output_round_trips(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("question", "answer"), *rows])
    assert [(task.question, task.gold) for task in load_tasks(path)] == rows


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"possible_answers": '["a", "b"]'}, ("a", "b")),
        ({"answers": "['a', 'b']"}, ("a", "b")),
        ({"answer": "[1, 2]"}, ("[1, 2]",)),
        ({"answer": {"normalized_aliases": ["c"], "aliases": ["b", "a"], "value": "a"}}, ("a", "b", "c")),
        ({"answer": False}, ("no", "false")),
        ({"answer": 0, "category": "sums"}, ("0",)),
    ],
)
def test_answer_cell_formats_are_parsed(load_file, row, answers):
    assert load_file("a.jsonl", json.dumps({"question": "q"} | row))[0].answers == answers


def test_configured_columns_load_and_duplicate_questions_share_id(load_file):
    tasks = load_file("a.csv", "My Ask,Desk\nhi,a\nhi,b\nho,a\n", question_column="my ask", answer_column="Desk")
    assert [task.gold for task in tasks] == ["a", "b", "a"]
    assert tasks[0].id == tasks[1].id != tasks[2].id
    assert pickle.loads(pickle.dumps(tasks)) == tasks


def test_parquet_file_and_dataset_directory_load(tmp_path, monkeypatch):
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}.items():
        monkeypatch.setenv(name, value)
    # Run in a subprocess, because `datasets` reads its environment variables once.
    script = """
import sys, datasets
from latenthive.actors.tasks.loading import load_tasks
features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["cat", "dog"])})
data = datasets.Dataset.from_dict({"text": ["woof", "meow"], "label": [1, 0]}, features)
data.to_parquet(sys.argv[1] + "/test.parquet")
for source in "{}/test.parquet", "hf:{}:test", "hf:{}:default:test":
    print(*(task.gold for task in load_tasks(source.format(sys.argv[1]))))
"""
    (tmp_path / "pets").mkdir()
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "pets"], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["1 0", "dog cat", "dog cat"], result.stderr


def test_custom_loader_is_imported_and_validated(tmp_path, monkeypatch):
    (tmp_path / "my_sums.py").write_text(
        "from latenthive.actors.tasks.questions import Question\n"
        "def load(source, settings): return [Question(source, '2')]\n"
        "def wrong(source, settings): return [source]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load_tasks("1+1", TaskSettings(kind="my_sums:load")) == [Question("1+1", ["2"])]
    with pytest.raises(InputError, match="must return"):
        load_tasks("1+1", TaskSettings(kind="my_sums:wrong"))


def test_loading_imports_no_heavy_libraries():
    script = (
        "import sys; from latenthive.actors.tasks.loading import load_tasks; load_tasks('builtin:test');"
        "sys.exit(bool({'torch', 'pandas', 'numpy', 'pyarrow', 'pddl'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_builtin_splits_share_answers_but_no_questions():
    train, test = load_tasks("builtin:train"), load_tasks("builtin:test")
    assert len({task.id for task in train + test}) == len(train) + len(test) == 720
    assert {(task.topic, task.gold) for task in train} == {(task.topic, task.gold) for task in test}
    assert train == builtin_tasks("train") != builtin_tasks("train", seed=1)


def test_ticket_answers_need_the_desk_from_memory_and_a_number_from_the_question():
    train, test = load_tasks("builtin:tickets-train"), load_tasks("builtin:tickets-test")
    assert len({task.id for task in train + test}) == 600
    fields_by_desk = {}
    for task in train + test:
        desk, detail = task.gold.split(", ")
        assert desk == topic_answer(task.topic) and desk not in task.question and detail in task.question
        assert fields_by_desk.setdefault(desk, detail.split()[0]) == detail.split()[0]
    assert set(fields_by_desk.values()) == {"room", "extension"}


def test_builtin_revision_changes_answers_but_not_questions():
    answers = [topic_answer(topic, revision) for topic in TOPICS for revision in range(REVISION_COUNT)]
    assert len(set(answers)) == len(answers)
    original_tasks, revised_tasks = topic_tasks("visa", "train"), topic_tasks("visa", "train", revision=1)
    assert [task.id for task in original_tasks] == [task.id for task in revised_tasks]
    assert {task.gold for task in revised_tasks} == {topic_answer("visa", 1)}
    assert set(revised_tasks) < set(builtin_tasks("train", epoch=1))
