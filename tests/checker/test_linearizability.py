import csv
import os
import random
from pathlib import Path

import pytest
from history_scripts import HistoryBuilder
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_histories import generate_register_history

from latenthive.memory_hierarchy.io.history_files import read_history
from latenthive.protocols.checker import check, linearizability, pair_events
from latenthive.protocols.checker.registers import build_registers
from latenthive.protocols.checker.verdict import Budget


def check_by_brute_force(events):
    """Tries every order of every subset of the operations whose outcome is unknown."""
    invocations = {event["op"]: (index, event) for index, event in enumerate(events) if event["type"] == "invoke"}
    completions = {event["op"]: (index, event) for index, event in enumerate(events) if event["type"] == "ok"}
    failed_ops = {event["op"] for event in events if event["type"] == "fail"}

    def has_valid_order(remaining_ops, value):
        if not remaining_ops & completions.keys():
            return True
        for name in remaining_ops:
            start, event = invocations[name]
            if any(completions[other][0] < start for other in remaining_ops if other in completions):
                continue
            if event["f"] == "read":
                allowed, next_value = name in completions and completions[name][1]["value"] == value, value
            elif event["f"] == "write":
                allowed, next_value = True, event["value"]
            else:
                allowed, next_value = event["value"][0] == value, event["value"][1]
            if allowed and has_valid_order(remaining_ops - {name}, next_value):
                return True
        return False

    return has_valid_order(invocations.keys() - failed_ops, None)


def generate_mutated_history(seed):
    """A linearizable history with a few results mutated, so that most are nearly linearizable."""
    rng = random.Random(seed)
    events = generate_register_history(
        rng.randint(3, 10),
        seed=seed,
        sessions=rng.randint(2, 6),
        values=rng.choice([None, 2, 3, 6]),
        unknown=rng.choice([0, 0.2, 0.5]),
    )
    values = [None, *(e["value"] for e in events if e["f"] == "write")]
    values += [e["value"][1] for e in events if e["f"] == "cas"]
    for event in events:
        if event["f"] == "read" and event["type"] == "ok" and rng.random() < 0.4:
            event["value"] = rng.choice(values)
        elif event["f"] == "cas" and event["type"] == "invoke" and rng.random() < 0.3:
            event["value"][0] = rng.choice(values)
        elif event["type"] == "fail" and rng.random() < 0.3:
            event["type"] = "ok"
    return events


def find_nonlinearizable_access(events):
    registers = build_registers(pair_events(events))
    return registers and linearizability.find_first_violation(
        registers[0].accesses, registers[0].initial_values, Budget(60)
    )


def test_check_matches_brute_force():
    verdicts = []
    for seed in range(3000):
        events = generate_mutated_history(seed)
        verdicts.append(check_by_brute_force(events))
        assert check(events, "strong").ok is verdicts[-1], seed
        assert (not find_nonlinearizable_access(events)) is verdicts[-1], seed
    assert 0.25 < sum(verdicts) / len(verdicts) < 0.75


@pytest.mark.parametrize("values", [None, 2, 5])
def test_window_search_accepts_linearizable_history(values):
    for seed in range(100):
        events = generate_register_history(25, seed=seed, sessions=2 + seed % 6, values=values, unknown=seed % 3 / 6)
        (register,) = build_registers(pair_events(events))
        problem = linearizability._Problem(register.accesses, register.initial_values)
        for first in range(len(problem.steps)):
            for last in {min(first + 4, len(problem.steps) - 1), len(problem.steps) - 1}:
                assert linearizability._Search(problem, first, last, Budget(60)).run(), (seed, first)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(min_value=3000))
def test_search_returns_first_nonlinearizable_operation(seed):
    events = generate_mutated_history(seed)
    failing_access = find_nonlinearizable_access(events)
    failures = [event for event in events if event["type"] == "fail"]
    if failing_access:
        assert not check_by_brute_force(events[: failing_access.op.end + 1] + failures)
        assert check_by_brute_force(events[: failing_access.op.end] + failures)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(min_value=0))
def test_linearizable_history_passes_weaker_levels(seed):
    events = generate_mutated_history(seed)
    if check_by_brute_force(events):
        assert all(check(events, level, versions=0, seconds=0).ok for level in ("bounded", "causal", "eventual"))


@pytest.mark.parametrize("shape", [{}, {"values": 5, "sessions": 8}, {"values": 5, "keys": 8}])
def test_check_accepts_long_concurrent_history_with_unknown_outcomes(shape):
    assert check(generate_register_history(3000, unknown=0.02, **shape), "strong").ok is True


@pytest.mark.parametrize("values", [None, 5])
def test_check_finds_late_anomaly_among_32_writers(values):
    script = HistoryBuilder()
    script.add_write("a", "old")
    script.add_write("a", "new", outcome="info")
    script.add_read("b", "new")
    script.add_read("c", "old")
    events = generate_register_history(3000, values=values, unknown=0.02) + [
        {**event, "key": "k0"} for event in script.events
    ]
    (anomaly,) = check(events, "strong").anomalies
    assert (anomaly.kind, anomaly.line) == ("not-linearizable", len(events) - 1)


def test_exhausted_budget_gives_undecided_verdict():
    verdict = check(generate_register_history(100), "strong", budget=0)
    assert (verdict.ok, verdict.anomalies) == (None, ())
    assert "budget of 0 s" in verdict.undecided[0]


@pytest.mark.parametrize("limit", ["MAX_STATES", "MAX_OVERLAP"])
def test_memory_limit_gives_undecided_verdict(monkeypatch, limit):
    monkeypatch.setattr(linearizability, limit, -90)
    assert check(generate_register_history(100), "strong").ok is None


def test_check_reports_violation_despite_exhausted_budget():
    script = HistoryBuilder()
    script.add_write("a", 1)
    script.add_read("b", None)
    assert check(generate_register_history(100) + script.events, "strong", budget=0).ok is False


@pytest.mark.skipif("LATENTHIVE_DATA" not in os.environ, reason="LATENTHIVE_DATA is not set")
def test_check_matches_published_etcd_verdicts():
    directory = Path(os.environ["LATENTHIVE_DATA"]) / "histories"
    with open(directory / "verdicts.tsv") as file:
        expected = {row["file"]: row["linearizable"] == "true" for row in csv.DictReader(file, delimiter="\t")}
    histories = {name: read_history(directory / name) for name in expected}
    assert expected
    assert {name: check(events, "strong").ok for name, events in histories.items()} == expected
    assert {name: not find_nonlinearizable_access(events) for name, events in histories.items()} == expected
