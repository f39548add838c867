import asyncio
import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
from fakes import embed_texts, make_fake_latents
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from memory_harness import SOLVER, MemoryHarness, make_trajectory

from latenthive.memory_hierarchy.cache.faults import roll_back_redis, save_redis
from latenthive.memory_hierarchy.cache.settings import FaultSettings
from latenthive.protocols import codec
from latenthive.protocols.access import Principal
from latenthive.protocols.changes import Change, ChangeLogTail, ShardUpdate
from latenthive.protocols.entries import Entry, Provenance
from latenthive.protocols.errors import AccessError
from latenthive.protocols.latents import ComposerVersion
from latenthive.protocols.levels import LEVELS
from latenthive.protocols.reads import Hit, Query
from latenthive.protocols.trajectories import Trajectory, Turn
from latenthive.protocols.versions import Version

TEXTS = st.sampled_from(["red", "red fox", "blue fox"])
TASKS = st.sampled_from("abc")
AGENTS = st.integers(0, 3)


class CoherenceStateMachine(RuleBasedStateMachine):
    """Four agents in two processes, checked against a model that lists every past state of the bank."""

    redis_url = None

    def __init__(self):
        super().__init__()
        self.directory, self.runner = Path(tempfile.mkdtemp()), asyncio.Runner()
        self.harness = MemoryHarness(self.directory, self.redis_url, lease_seconds=0.01)
        self.run_coroutine(self.harness.__aenter__())
        self.states = [{}]  # Each maps ids to trajectories, in write order.
        self.forgotten_ids, self.composer_number, self.is_revoked, self.redis_snapshot = set(), 0, False, {}

    def run_coroutine(self, coroutine):
        return self.runner.run(coroutine)

    @initialize(seed=st.integers(0, 9), drop=st.sampled_from([1.0, 0.5]))
    def create_agents(self, seed, drop):
        faults = FaultSettings(seed=seed, drop=drop, duplicate=0.3, reorder=0.3)
        options = {"faults": faults, "max_versions": 2, "max_seconds": 600, "converge_seconds": 600}
        memories = [
            self.harness.create_memory(**options),
            self.harness.create_memory(cache={"local_megabytes": 0}, **options),
        ]
        self.agents = [memories[n % 2].session(Principal(f"agent {n}")) for n in range(4)]

    @precondition(lambda self: not self.is_revoked)
    @rule(agent=AGENTS, task=TASKS, text=TEXTS, answer=st.sampled_from("AB"))
    def remember_trajectory(self, agent, task, text, answer):
        trajectory, state = make_trajectory(answer, task, text), self.states[-1]
        [id] = self.run_coroutine(self.agents[agent].remember([trajectory]))
        newest_trajectory = next(
            (stored_trajectory for stored_trajectory in reversed(state.values()) if stored_trajectory.task_id == task),
            None,
        )
        was_forgotten = codec.compute_entry_id("default", "successes", text, task, trajectory) in self.forgotten_ids
        assert bool(id) != was_forgotten
        if id and newest_trajectory != trajectory:
            assert id not in state
            self.states.append(state | {id: trajectory})

    @precondition(lambda self: self.states[-1] and not self.is_revoked)
    @rule(agent=AGENTS, choice=st.integers(0, 9))
    def forget_entry(self, agent, choice):
        ids = list(self.states[-1])
        id = ids[-1 - choice % len(ids)]
        revisions = {
            other_id: stored_trajectory
            for other_id, stored_trajectory in self.states[-1].items()
            if stored_trajectory.task_id == self.states[-1][id].task_id
        }
        duplicate_ids = [
            other_id
            for other_id, stored_trajectory in revisions.items()
            if stored_trajectory.answer == revisions[id].answer
        ]
        expected_ids = list(revisions) if list(revisions)[-1] in duplicate_ids else duplicate_ids
        assert self.run_coroutine(self.agents[agent].forget(id)) == len(expected_ids)
        self.forgotten_ids.update(expected_ids)
        for removed_id in expected_ids:
            self.states.append(
                {
                    other_id: stored_trajectory
                    for other_id, stored_trajectory in self.states[-1].items()
                    if other_id != removed_id
                }
            )

    @rule(sender=AGENTS, receiver=AGENTS)
    def send_token(self, sender, receiver):
        self.agents[receiver].observe(self.agents[sender].token)

    @rule()
    def publish_composer(self):
        self.composer_number += 1
        self.run_coroutine(
            self.harness.bank.publish_composer(
                ComposerVersion(self.composer_number, f"weights {self.composer_number % 2}")
            )
        )

    @rule(fault=st.sampled_from(["save", "roll back", "restart the bank", "revoke", "grant", "grant"]))
    def inject_fault(self, fault):
        if fault == "save":
            self.redis_snapshot = self.run_coroutine(save_redis(self.redis_url))
        elif fault == "roll back":
            self.run_coroutine(roll_back_redis(self.redis_url, self.redis_snapshot))
        elif fault == "restart the bank":
            self.run_coroutine(self.harness.restart_bank())
        else:
            self.is_revoked = fault == "revoke"
            self.run_coroutine(getattr(self.harness.bank, fault)("everyone"))

    @rule(agent=AGENTS, level=st.sampled_from(LEVELS), k=st.integers(1, 2), exclude=st.sampled_from(["", "a"]))
    def check_recall(self, agent, level, k, exclude):
        for text in ("red fox", "blue"):
            query, recall = Query(text, k, exclude), None
            with contextlib.suppress(AccessError):
                recall = self.run_coroutine(self.agents[agent].recall(query, SOLVER, level))
            assert (recall is None) == self.is_revoked
            if recall is not None:
                assert self.forgotten_ids.isdisjoint(recall.retrieval.ids)
                assert recall.latents == make_fake_latents(
                    recall.retrieval.build_composer_request(text, SOLVER), recall.composer
                )
                assert level != "strong" or recall.composer.number == self.composer_number
                allowed_states = {"strong": self.states[-1:], "bounded": self.states[-3:]}.get(level, self.states)
                assert recall.retrieval.ids in [find_nearest_ids(state, query) for state in allowed_states]

    def teardown(self):
        try:
            assert not self.harness.find_anomalies()  # The checker verifies the causal reads, and rechecks the others.
        finally:
            self.run_coroutine(self.harness.__aexit__())
            self.runner.close()
            shutil.rmtree(self.directory)


def find_nearest_ids(state, query):
    newest_by_task = {
        stored_trajectory.task_id: (id, stored_trajectory.task)
        for id, stored_trajectory in state.items()
        if stored_trajectory.task_id != query.exclude_task
    }
    query_vector = embed_texts([query.text])[0].astype(np.float64)
    ranking = sorted(
        (-round(float(embed_texts([text])[0] @ query_vector), 6), id) for id, text in newest_by_task.values()
    )
    return tuple(id for _, id in ranking[: query.k])


def test_coherence_protocol_matches_model_under_faults(redis_server, monkeypatch):
    monkeypatch.setattr(CoherenceStateMachine, "redis_url", redis_server.url)
    run_state_machine_as_test(CoherenceStateMachine, settings=settings(max_examples=20, stateful_step_count=40))


@given(st.lists(st.tuples(st.lists(st.sampled_from("nfr-"), max_size=12), st.booleans()), max_size=8))
def test_tail_does_not_revalidate_across_dropped_or_missed_changes(updates):
    """Each change is a near entry (n), a far entry (f), the hit's removal (r), or a no-op (-)."""
    near_vector, far_vector = np.eye(2, dtype=np.float32)
    hit = Hit(Entry("hit", "default", "successes", "", "", None, "", Provenance("", "", 0)), 0.5)
    kinds = {
        "n": Change("default", "successes", "", near_vector.tobytes()),
        "f": Change("default", "successes", "", far_vector.tobytes()),
        "r": Change(unindexed_id="hit", removed=True),
        "-": Change(),
    }
    tail, log, complete_from_seq = ChangeLogTail(8), "", 0
    for new_kinds, is_delivered in [([], False), *updates]:
        log += "".join(new_kinds)
        complete_from_seq = complete_from_seq if is_delivered else len(log)
        changes = tuple(kinds[kind] for kind in new_kinds) if is_delivered else ()
        tail.apply_update(ShardUpdate("", "", len(log), changes, log.rfind("r") + 1, 0, 1, True, False))
        for since_seq in range(len(log) + 1):
            is_unaffected = not {"n", "r"} & set(log[since_seq:])
            is_revalidated = tail.is_search_valid(Query(""), ("default",), near_vector, (hit,), since_seq)
            assert (
                is_revalidated == is_unaffected
                if since_seq >= max(complete_from_seq, len(log) - 4)
                else is_revalidated <= is_unaffected
            )
            assert not tail.has_removals_since(since_seq) or tail.is_removed("hit", since_seq) == (
                "r" in log[since_seq:]
            )


TEXT = st.text(max_size=8)
TURNS = st.builds(Turn, TEXT, TEXT, st.integers(0, 99), st.lists(st.integers(0, 9), max_size=2).map(tuple))
TRAJECTORIES = st.builds(
    Trajectory, TEXT, TEXT, TEXT, st.floats(-9, 9), st.booleans(), st.lists(TURNS, max_size=2).map(tuple)
)


@settings(max_examples=50)
@given(
    st.builds(
        Entry, TEXT, TEXT, TEXT, TEXT, TEXT, st.none() | TRAJECTORIES, TEXT, st.just(Provenance("a", "b", 1.5, ("c",)))
    )
)
def test_pack_entry_round_trips(entry):
    assert codec.unpack_entry(codec.pack_entry(entry)) == entry


def test_entry_id_is_stable_and_delimits_fields():
    assert (
        codec.compute_entry_id("default", "successes", "q", "t", Trajectory("t", "q", "a", reward=1))
        == "03751320ef4f6bf8f11d435eb638b5c1"
    )
    assert codec.compute_entry_id("ab", "c", "", "", None) != codec.compute_entry_id("a", "bc", "", "", None)


VERSIONS = st.builds(Version, st.lists(st.integers(0, 3), max_size=3).map(tuple), st.integers(-1, 2))


@given(VERSIONS, VERSIONS, VERSIONS)
def test_version_join_is_least_upper_bound(a, b, c):
    assert a.join(b) == b.join(a) and a.join(b).covers(a) and a.join(b).covers(b)
    assert c.covers(a.join(b)) == (c.covers(a) and c.covers(b))
