import json
import pickle
import sys

import pytest

from latenthive.actors.tasks.grading import grade_answer
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.settings import TaskSettings
from latenthive.protocols.errors import InputError

DOMAIN = """; Parcels go from the depot to homes.
(DEFINE (DOMAIN Post)
  (:types place parcel - object home - place)
  (:constants depot - place)
  (:predicates (van ?p - place) (loaded ?x - parcel) (left ?x - parcel ?h - home) (waiting ?x - parcel))
  (:action drive :parameters (?from ?to - place)
    :precondition (and (van ?from) (not (= ?from ?to))) :effect (and (not (van ?from)) (van ?to)))
  (:action load :parameters (?x - parcel)
    :precondition (and (van depot) (waiting ?x)) :effect (and (loaded ?x) (not (waiting ?x))))
  (:action leave :parameters (?x - parcel ?h - home)
    :precondition (and (van ?h) (loaded ?x)) :effect (and (left ?x ?h) (not (loaded ?x))))
  (:action idle :parameters (?p - place) :precondition () :effect (and (not (van depot)) (van depot))))
"""
PROBLEM = """(define (problem one) (:domain post) (:objects Box - parcel hut - home)
  (:init (van depot) (waiting box)) (:goal (and (left box hut) (van depot))))"""
PLAN = "(load box)\nI will DRIVE from depot to hut.\n\nleave(box, hut)\n(drive hut depot)"


@pytest.fixture
def pddl_directory(tmp_path):
    (tmp_path / "post").mkdir()
    (tmp_path / "post.pddl").write_text(DOMAIN)
    (tmp_path / "post/one.pddl").write_text(PROBLEM)
    return tmp_path


def test_domain_directory_and_problem_paths_load_same_task(pddl_directory):
    [task] = load_tasks(pddl_directory / "post.pddl")
    assert (
        load_tasks(pddl_directory / "post")
        == load_tasks(pddl_directory / "post/one.pddl")
        == load_tasks(pddl_directory)
        == [task]
    )
    assert pickle.loads(pickle.dumps(task)).id == task.id


async def test_reward_is_maximum_goal_fraction_so_far(pddl_directory):
    [task] = load_tasks(pddl_directory)
    outcomes = [await grade_answer(task, plan) for plan in (PLAN, "(load box)\n(drive depot hut)", "(fly box)", "")]
    assert [outcome.reward for outcome in outcomes] == [1, 0.5, 0, 0]
    assert [outcome.success for outcome in outcomes] == [True, False, False, False]
    [limited_task] = load_tasks(pddl_directory, TaskSettings(max_steps=3))
    outcome = await grade_answer(limited_task, PLAN)
    assert outcome.done and not outcome.success


async def test_invalid_action_leaves_state_unchanged(pddl_directory):
    environment = load_tasks(pddl_directory)[0].start()
    initial_outcome = await environment.step("look")
    for action in ("(leave box hut)", "(drive depot box)", "(drive depot depot)", "(load)", "(load box box)"):
        assert (await environment.step(action)).observation.startswith("Invalid")
    await environment.step("(idle hut)")  # Deletes and adds the same fact, which therefore remains true.
    assert (await environment.step("look")).observation == initial_outcome.observation
    action_list = (await environment.step("actions")).observation
    assert action_list == "Valid actions: (drive depot hut) (idle depot) (idle hut) (load box)"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("post/one.pddl", PROBLEM.replace("(left box", "(left crate"), "crate.*not declared"),
        ("post/one.pddl", PROBLEM.replace("- home", "- castle"), "castle"),
        ("post/one.pddl", PROBLEM.replace("(:init", "(:innit"), "line 2"),
        ("post/one.pddl", PROBLEM.replace("post", "mail"), "domain 'mail'"),
        ("post.pddl", DOMAIN.replace("(loaded ?x) (not (w", "(when (van depot) (loaded ?x)) (not (w"), "beyond STRIPS"),
    ],
    ids=["object", "type", "syntax", "domain", "conditional effect"],
)
def test_invalid_pddl_is_rejected(pddl_directory, name, text, message):
    (pddl_directory / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load_tasks(pddl_directory / "post")
    assert getattr(sys, "tracebacklimit", None) is None


@pytest.fixture
def search_task(tmp_path):
    passages = [{"title": "Zorn", "text": "The capital of Zorn is Quill."}, {"text": "Bread needs flour."}]
    (tmp_path / "corpus.json").write_text(json.dumps(passages))
    (tmp_path / "quiz.csv").write_text("question,answer\nWhat is the capital of Zorn?,Quill\n")
    return load_tasks(tmp_path / "quiz.csv", TaskSettings(corpus=str(tmp_path / "corpus.json"), max_steps=3))[0]


async def test_search_returns_passages_and_answer_is_graded(search_task):
    environment = pickle.loads(pickle.dumps(search_task)).start()
    outcome = await environment.step("<think><answer>maybe</answer></think><search>ZORN capital</search>")
    assert (outcome.observation, outcome.done) == ("[1] Zorn: The capital of Zorn is Quill.", False)
    assert (await environment.step("<search>xylophone</search>")).observation == "Nothing was found."
    assert (await environment.step("So <answer>quill</answer>")).success
    assert (await grade_answer(search_task, search_task.gold)).success


async def test_searches_count_toward_max_steps(search_task):
    outcome = await grade_answer(
        search_task, "<search>Quill</search>\n<search>?</search>\n<search>Quill</search>\nQuill"
    )
    assert outcome.done and outcome.reward == 0


def test_missing_corpus_is_rejected_at_load(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load_tasks("builtin:test", TaskSettings(corpus=str(tmp_path / "none.jsonl")))
