"""Each case builds a history with one anomaly if `anomalous`, and otherwise a similar valid history."""

from typing import get_args

import pytest
from history_scripts import HistoryBuilder

from latenthive.protocols.checker import check
from latenthive.protocols.checker.verdict import Kind

CASES = {}
LEVELS = ("strong", "bounded", "causal", "eventual")


def register_case(kind, *levels, **bounds):
    def add_case(build_history):
        for level in levels or LEVELS:
            CASES[f"{build_history.__name__}-{level}"] = (build_history, kind, level, bounds)

    return add_case


@register_case("never-written")
def build_entry_of_a_failed_write(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1, outcome="fail" if anomalous else "info")
    script.add_recall("b", [1, 0], {"e": 0.5})


@register_case("never-written")
def build_entry_from_before_the_recording(script: HistoryBuilder, anomalous):
    script.add_start([0, 0] if anomalous else [1, 0])
    script.add_recall("b", [1, 0], {"e": 0.5})


@register_case("never-written")
def build_value_written_after_the_read(script: HistoryBuilder, anomalous):
    read = script.add_read("b", 1, done=anomalous)
    script.add_write("a", 1)
    if not anomalous:
        script.complete_operation(read)


@register_case("never-written")
def build_boolean_is_distinct_from_integer(script: HistoryBuilder, anomalous):
    script.add_write("a", {"b": [1], "a": 2})
    script.add_read("a", {"a": 2, "b": [True if anomalous else 1]})


@register_case("forgotten-entry", "causal", "eventual")
def build_served_after_forget(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_forget("a", "e", 2, done=anomalous)
    script.add_recall("b", [1, 0], {"e": 0.5})


@register_case("forgotten-entry")
def build_forgotten_entry_after_duplicate_write(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_forget("a", "e", 2)
    script.add_remember("a", "e", 1 if anomalous else 3)
    script.add_recall("b", [3, 0], {"e": 0.5})


@register_case("forgotten-entry")
def build_forgotten_entry_that_predates_recording(script: HistoryBuilder, anomalous):
    script.add_start([5, 0])
    script.add_forget("a", "e" if anomalous else "other", 6)
    script.add_recall("b", [6, 0], {"e": 0.5})


@register_case("forgotten-entry")
def build_reflection_of_forgotten_source(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_remember("a", "lesson", 2, derived_from=["e"] if anomalous else [])
    script.add_forget("a", "e", 3)
    script.add_recall("b", [3, 0], {"lesson": 0.5})


@register_case("revoked-entry")
def build_served_after_revoke(script: HistoryBuilder, anomalous):
    script.add_start(grants=[{"principal": "b", "namespace": "ns", "rights": ["read", "write"]}])
    script.add_remember("a", "e", 1)
    script.add_rights_change("revoke", "b", ["read" if anomalous else "write"])
    script.add_recall("b", [1, 0], {"e": 0.5})


@register_case("revoked-entry")
def build_right_granted_to_another_subject(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_rights_change("grant", "agent:b")
    script.add_rights_change("grant", "role:judge" if anomalous else "role:critic")
    script.add_rights_change("revoke", "agent:b")
    script.add_recall("b", [1, 0], {"e": 0.5}, principals=["agent:b", "role:critic"])


@register_case("revoked-entry")
def build_right_granted_again(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_rights_change("revoke", "b")
    script.add_rights_change("grant", "b", outcome="fail" if anomalous else "info")
    script.add_recall("b", [1, 0], {"e": 0.5})


@register_case("out-of-scope")
def build_other_namespace(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1, namespace="ns2" if anomalous else "ns")
    script.add_recall("b", [1, 0], {"e": 0.5})


@register_case("out-of-scope")
def build_other_shelf(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1, shelf="failures")
    script.add_recall("b", [1, 0], {"e": 0.5}, shelves=["successes"] if anomalous else ["successes", "failures"])


@register_case("out-of-scope")
def build_excluded_task(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1, task="t1")
    script.add_recall("b", [1, 0], {"e": 0.5}, exclude="t1" if anomalous else "t10")


@register_case("out-of-scope")
def build_more_than_k(script: HistoryBuilder, anomalous):
    script.add_start([2, 0])
    script.add_recall("b", [2, 0], {"e": 0.5, "f": 0.4}, k=1 if anomalous else 2)


@register_case("wrong-composer")
def build_pin_ignored(script: HistoryBuilder, anomalous):
    script.add_publish("a", 1)
    script.add_publish("a", 2)
    script.add_recall("a", [0, 0], {}, pinned=1, composer=2 if anomalous else 1)


@register_case("future-version")
def build_version_of_a_later_write(script: HistoryBuilder, anomalous):
    read = script.add_recall("b", [1, 0], {}, done=anomalous)
    script.add_remember("a", "e", 1, namespace="elsewhere")
    if not anomalous:
        script.complete_operation(read)


@register_case("future-version")
def build_version_of_retried_write(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1, namespace="elsewhere", outcome="fail" if anomalous else "info")
    script.add_recall("b", [1, 0], {})
    script.add_remember("a", "e", 1, namespace="elsewhere")


@register_case("future-version")
def build_version_of_a_write_repeated_from_before_the_recording(script: HistoryBuilder, anomalous):
    script.add_start([3, 0])
    script.add_recall("b", [4 if anomalous else 3, 0], {})
    script.add_remember("a", "e", 4 if anomalous else 2)


@register_case("omitted-entry")
def build_rejected_entry(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1 if anomalous else 0)
    script.add_recall("b", [1, 0], {})


@register_case("omitted-entry")
def build_duplicate_entry_that_predates_recording(script: HistoryBuilder, anomalous):
    script.add_start([3, 0])
    script.add_remember("a", "e", 4 if anomalous else 2)
    script.add_recall("b", [4, 0], {})


@register_case("omitted-entry")
def build_reflection_of_unrecorded_source(script: HistoryBuilder, anomalous):
    script.add_start([3, 0])
    script.add_remember("a", "parent", 4, namespace="elsewhere")
    script.add_remember("a", "lesson", 5, derived_from=["parent" if anomalous else "older"])
    script.add_forget("a", "oldest", 6)
    script.add_recall("b", [8, 0], {})


@register_case("omitted-entry")
def build_omitted_exact_text_match(script: HistoryBuilder, anomalous):
    script.add_remember("a", "far", 1)
    script.add_remember("a", "near", 2, text="query")
    script.add_recall("b", [2, 0], {"far": 0.5 if anomalous else 0.9995})


@register_case("omitted-entry")
def build_omitted_higher_scoring_entry(script: HistoryBuilder, anomalous):
    script.add_remember("a", "far", 1)
    script.add_remember("a", "near", 2)
    script.add_recall("b", [2, 0], {"far": 0.5})
    script.add_recall("c", [2, 0], {"near": 0.8}, text="query" if anomalous else "another query")


@register_case("omitted-entry")
def build_empty_answer(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1, expires=not anomalous)
    script.add_recall("b", [1, 0], {})


@register_case("omitted-entry")
def build_approximate_search(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_recall("b", [1, 0], {}, exact=anomalous)


@register_case("omitted-entry")
def build_omitted_while_it_is_forgotten(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_remember("a", "lesson", 2, derived_from=["e"])
    script.add_forget("a", "e", 3, outcome="fail" if anomalous else "info")
    script.add_recall("b", [2, 0], {})


@register_case("omitted-entry")
def build_omitted_for_a_newer_entry_of_its_task(script: HistoryBuilder, anomalous):
    script.add_remember("a", "old", 1, task="t", text="query")
    script.add_remember("a", "new", 2, task="u" if anomalous else "t")
    script.add_recall("b", [2, 0], {"new": 0.5})


@register_case("superseded-entry")
def build_older_entry_of_a_task(script: HistoryBuilder, anomalous):
    script.add_remember("a", "old", 1, task="t")
    script.add_remember("a", "new", 2, task="t")
    if not anomalous:
        script.add_forget("a", "new", 3)
    script.add_recall("b", [3, 0], {"old": 0.5})


@register_case("superseded-entry")
def build_successor_that_predates_recording(script: HistoryBuilder, anomalous):
    script.add_start([0 if anomalous else 2, 0])
    read = script.add_recall("b", [2, 0], {"old": 0.5}, done=not anomalous)
    script.add_remember("a", "old", 1, task="t")
    script.add_remember("a", "new", 2, task="t")
    if anomalous:
        script.complete_operation(read)


@register_case("not-linearizable")
def build_two_successful_conflicting_cas(script: HistoryBuilder, anomalous):
    first = script.add_cas("a", None, 1, done=False)
    second = script.add_cas("b", None, 2, done=False, outcome="ok" if anomalous else "info")
    script.complete_operation(first)
    script.complete_operation(second)


@register_case("not-linearizable", "strong")
def build_new_value_then_old(script: HistoryBuilder, anomalous):
    script.add_write("a", 1)
    script.add_write("a", 2, outcome="info")
    script.add_read("b", 2 if anomalous else 1)
    script.add_read("c", 1 if anomalous else 2)


@register_case("not-linearizable", "strong")
def build_unknown_write_applied_twice(script: HistoryBuilder, anomalous):
    script.add_write("a", 1, outcome="info")
    script.add_write("c", 3 if anomalous else 1, outcome="info")
    script.add_read("b", 1)
    script.add_write("b", 2)
    script.add_read("b", 1)


@register_case("stale-read", "strong")
def build_missed_acknowledged_entry(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1, shard=1, done=anomalous)
    script.add_recall("b", [0, 0], {})


@register_case("stale-read", "strong")
def build_missed_unpinned_composer(script: HistoryBuilder, anomalous):
    script.add_publish("a", 1)
    script.add_recall("b", [0, 0], {}, composer=0, pinned=None if anomalous else 0)


@register_case("stale-read", "strong")
def build_retrieve_without_composer(script: HistoryBuilder, anomalous):
    script.add_publish("a", 1)
    script.add_recall("b", [0, 0], {}, f="recall" if anomalous else "retrieve")


@register_case("stale-read", "strong")
def build_overwritten_value(script: HistoryBuilder, anomalous):
    script.add_start(records={"x": 1})
    script.add_write("a", 2, done=anomalous)
    script.add_read("b", 1)


@register_case("stale-read", "strong")
def build_cleared_record(script: HistoryBuilder, anomalous):
    script.add_write("a", 1, key="task/x")
    script.add_operation("a", "clear", "task/" if anomalous else "task/y")
    script.add_read("b", 1, key="task/x")


@register_case("never-written")
def build_record_from_before_the_recording(script: HistoryBuilder, anomalous):
    script.add_start()
    script.add_read("a", "old")
    script.add_read("b", "other" if anomalous else "old")


@register_case("too-many-versions", "bounded", versions=2)
def build_lag_summed_over_shards(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_remember("a", "f", 1, shard=1)
    script.add_remember("a", "g", 2, shard=1, done=anomalous)
    script.add_recall("b", [0, 0], {})


@register_case("too-many-versions", "bounded", versions=1)
def build_record_two_writes_behind(script: HistoryBuilder, anomalous):
    for value in (1, 2, 3):
        script.add_write("a", value)
    script.add_read("b", 1 if anomalous else 2)


@register_case("too-old", "bounded", seconds=1.0)
def build_age_from_first_missed_write(script: HistoryBuilder, anomalous):
    script.now = 5.0
    script.add_remember("a", "e", 1)
    script.now = 5.9
    script.add_remember("a", "f", 2)
    script.now = 6.01 if anomalous else 5.99
    script.add_recall("b", [0, 0], {})


@register_case("too-old", None)
def build_bound_that_the_read_recorded(script: HistoryBuilder, anomalous):
    script.add_write("a", 1)
    script.now = 3.0
    script.add_read("b", None, level={"name": "bounded", "seconds": 2 if anomalous else 4})


@register_case("read-your-writes", "causal")
def build_same_session_entry(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_recall("a" if anomalous else "b", [0, 0], {})


@register_case("read-your-writes", "causal")
def build_same_session_write_in_flight(script: HistoryBuilder, anomalous):
    write = script.add_remember("a", "e", 1, done=anomalous)
    read = script.add_recall("a", [0, 0], {}, done=False)
    if not anomalous:
        script.complete_operation(write)
    script.complete_operation(read)


@register_case("read-your-writes", "causal")
def build_same_session_record(script: HistoryBuilder, anomalous):
    script.add_write("a", 1)
    script.add_read("a" if anomalous else "b", None)


@register_case("monotonic-reads", "causal")
def build_version_regression(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.add_recall("b", [1, 0], {"e": 0.5})
    script.add_recall("b" if anomalous else "c", [0, 0], {})


@register_case("monotonic-reads", "causal")
def build_composer_regression(script: HistoryBuilder, anomalous):
    script.add_publish("a", 1)
    script.add_recall("b", [0, 0], {}, composer=1)
    script.add_recall("b", [0, 0], {}, composer=0, pinned=None if anomalous else 0)


@register_case("monotonic-reads", "causal")
def build_record_regression(script: HistoryBuilder, anomalous):
    script.add_write("a", 1)
    script.add_write("a", 2)
    script.add_read("b", 2)
    script.add_read("b" if anomalous else "c", 1)


@register_case("monotonic-reads", "causal")
def build_concurrent_writes_alternate(script: HistoryBuilder, anomalous):
    first, second = script.add_write("a", 1, done=False), script.add_write("b", 2, done=False)
    script.complete_operation(first)
    script.complete_operation(second)
    for value in (2, 1, 2 if anomalous else 1):
        script.add_read("c", value)


@register_case("missed-dependency", "causal")
def build_transitive_token_dependency(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    for sender, receiver in [("a", "b"), ("b", "c")][:: 1 if anomalous else -1]:
        script.add_message(sender, receiver)
    script.add_recall("c", [0, 0], {})


@register_case("missed-dependency", "causal")
def build_record_token_dependency(script: HistoryBuilder, anomalous):
    script.add_write("a", 1)
    script.add_message("a" if anomalous else "c", "b")
    script.add_read("b", None)


@register_case("missed-dependency", "causal")
def build_flag_seen_before_its_data(script: HistoryBuilder, anomalous):
    script.add_write("a", "draft", key="data")
    script.add_write("a" if anomalous else "c", "ready", key="flag")
    script.add_read("b", "ready", key="flag")
    script.add_read("b", None, key="data")


@register_case("not-converged", "eventual", seconds=2.0)
def build_stale_after_writes_stop(script: HistoryBuilder, anomalous):
    script.add_remember("a", "e", 1)
    script.now = 0.5 if anomalous else 1.5
    script.add_remember("a", "f", 2)
    script.now = 3.0
    script.add_recall("b", [0, 0], {})


@register_case("not-converged", None)
def build_record_stale_after_writes_stop(script: HistoryBuilder, anomalous):
    script.add_write("a", 1)
    script.now = 11.0
    script.add_read("b", None, level={"name": "eventual"} if anomalous else {"name": "eventual", "seconds": 60})


@pytest.mark.parametrize("name", CASES)
def test_check_reports_anomaly_and_accepts_similar_valid_history(name):
    build_history, kind, level, bounds = CASES[name]
    anomalous_script, valid_script = HistoryBuilder(), HistoryBuilder()
    build_history(anomalous_script, True)
    build_history(valid_script, False)
    assert anomalous_script.get_anomaly_kinds(level, **bounds) == [kind]
    assert valid_script.get_anomaly_kinds(level, **bounds) == []


def test_cases_cover_every_anomaly_kind():
    assert {kind for _, kind, _, _ in CASES.values()} == set(get_args(Kind))


def test_witness_lists_only_relevant_lines():
    script = HistoryBuilder()
    script.add_remember("a", "e", 1)
    script.add_recall("c", [0, 0], {})
    script.add_message("a", "b")
    script.add_write("c", 1)
    script.add_recall("b", [0, 0], {})
    (anomaly,) = check(script.events, "causal").anomalies
    assert (anomaly.line, anomaly.witness) == (9, (1, 2, 5, 6, 9, 10))
    assert anomaly.message == (
        'The recall by "b" (lines 9-10) saw shard 0 at 0, not 1, although it had learned of the remember by "a" '
        '(lines 1-2) through its receive by "b" (line 6).'
    )


def test_check_uses_recorded_levels_unless_overridden():
    script = HistoryBuilder()
    script.add_remember("a", "e", 1)
    script.add_recall("b", [0, 0], {}, level={"name": "eventual"})
    script.add_recall("b", [0, 0], {}, level={"name": "strong"})
    assert [anomaly.line for anomaly in check(script.events).anomalies] == [5]
    assert script.get_anomaly_kinds("strong") == ["stale-read"] * 2
    assert script.get_anomaly_kinds("eventual") == []


def test_check_counts_anomalies_beyond_limit():
    script = HistoryBuilder()
    script.add_write("a", 1)
    for _ in range(5):
        script.add_read("b", None)
    verdict = check(script.events, limit=2)
    assert (len(verdict.anomalies), verdict.counts) == (2, {"stale-read": 5})
