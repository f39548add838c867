import json

import pytest

from latenthive.cluster.commands.score import score_answers
from latenthive.protocols.errors import InputError


@pytest.fixture
def run_score(tmp_path, capsys):
    def run_score(rows, answers, *overrides, as_json=True):
        (tmp_path / "tasks.json").write_text(json.dumps(rows))
        (tmp_path / "answers.jsonl").write_text("\n".join(json.dumps({"answer": answer}) for answer in answers))
        score_answers(str(tmp_path / "tasks.json"), str(tmp_path / "answers.jsonl"), list(overrides), as_json)
        output = capsys.readouterr().out
        return json.loads(output) if as_json else output

    return run_score


def test_questions_are_scored_in_file_order(run_score):
    rows = [{"question": "q", "answer": answer} for answer in ("Lima", "Oslo", 7, True)]
    answers = ["It is Lima.", None, 7, True]
    assert run_score(rows, answers)["rewards"] == [0, 0, 1, 1]
    result = run_score(rows, answers, "tasks.match=contains")
    assert (result["accuracy"], result["tasks"]) == (0.75, 4)
    with pytest.raises(InputError, match="3 answers for 4 tasks"):
        run_score(rows, answers[:3])


def test_ungradable_tasks_are_reported_separately(run_score):
    row = {"prompt": "def one():\n", "entry_point": "one", "test": "def check(f):\n    assert f() == 1\n"}
    rows = [row, row | {"test": "import no_such_library\n" + row["test"]}]
    result = run_score(rows, ["return 1"] * 2)
    assert (result["accuracy"], result["tasks"], result["graded"]) == (1, 2, 1)
    assert [(entry["task"], entry["missing_library"]) for entry in result["ungradable"]] == [(2, True)]
    assert "no_such_library" in run_score(rows, ["return 1"] * 2, as_json=False)
