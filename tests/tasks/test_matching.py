import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latenthive.actors.tasks.matching import is_correct, normalize_answer


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Card arrival.", "card_arrival"),
        ("  **U.S.A.**\n", "usa"),
        ("O\u2019Neil", "oneil"),
        ("rock-and-roll", "Rock and roll"),
        ("1,000", "1000"),
        ("\u22125.", "-5"),
        ("STRASSE", "Straße"),
        ("cafe\u0301", "café"),
        ("東京。", "東京"),
        ("?!", "?!"),
        ("COVID-19", "covid 19"),
        ("`42`", "42"),
    ],
)
def test_case_and_punctuation_are_ignored(reply, answer):
    assert is_correct(reply, ["other", answer])


@pytest.mark.parametrize("match", ["exact", "contains"])
@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("-5", "5"),
        ("5", "-5"),
        ("1.5", "15"),
        ("1,5", "15"),
        (".5", "5"),
        ("15", "5"),
        ("5.5", "5"),
        ("1/2", "12"),
        ("C", "C++"),
        ("C", "C#"),
        ("", "..."),
        ("!", "?"),
        ("It is not known.", "."),
        ("unknown", "no"),
        ("no or yes", "yes"),
        ("大阪", "東京"),
        ("कल", "काल"),
    ],
)
def test_different_answers_do_not_match(reply, answer, match):
    assert not is_correct(reply, [answer], match)


def test_contains_mode_searches_only_first_line():
    assert is_correct("He was a Politician, I think.\nMore.", ["politician"], "contains")
    assert is_correct("In 1961.", ["1961"], "contains")
    assert not is_correct("He was a politician.", ["politician"], "exact")
    assert not is_correct("Let me think.\nA politician.", ["politician"], "contains")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(max_size=20).filter(str.strip), st.sampled_from(["exact", "contains"]))
def test_answer_matches_itself_but_not_blank_reply(answer, match):
    assert normalize_answer(answer)
    assert is_correct(answer, [answer], match)
    assert not is_correct(" ", [answer], match)
