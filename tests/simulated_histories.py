"""Seeded histories of simulated systems that satisfy a level by construction, for checker tests and benchmarks."""

import itertools
import random
import zlib


def _interleave_operations(rng, session_count, operation_count, start_operation):
    """Interleaves generators that yield events, and None at points where other operations may run."""
    events, in_flight, op_ids = [], {}, itertools.count()
    while operation_count or in_flight:
        session = rng.randrange(session_count)
        if session not in in_flight:
            if not operation_count:
                continue
            operation_count -= 1
            in_flight[session] = (next(op_ids), start_operation(session))
        op_id, steps = in_flight[session]
        event = next(steps, StopIteration)
        if event is StopIteration:
            del in_flight[session]
        elif event:
            events.append({"process": session, "op": op_id, "time": len(events) / 1000, **event})
    return events


def generate_register_history(operations, *, seed=0, sessions=32, keys=1, values=None, unknown=0.0):
    """A linearizable store. Without `values`, every written value is new."""
    rng, unique_values, store = random.Random(seed), itertools.count(), {}

    def generate_operation(_):
        f, key = rng.choice(["read", "read", "write", "cas"]), f"k{rng.randrange(keys)}"
        new_value = next(unique_values) if values is None else rng.randrange(values)
        expected = store.get(key)
        value = {"read": None, "write": new_value, "cas": [expected, new_value]}[f]
        yield {"type": "invoke", "f": f, "key": key, "value": value}
        is_unknown = rng.random() < unknown
        takes_effect = (f != "cas" or store.get(key) == expected) and not (is_unknown and rng.random() < 0.5)
        if f == "read":
            value = store.get(key)
        elif takes_effect:
            store[key] = new_value
        yield None
        yield {"type": "info" if is_unknown else "ok" if takes_effect else "fail", "f": f, "key": key, "value": value}

    return _interleave_operations(rng, sessions, operations, generate_operation)


class SimulatedBank:
    """A sharded bank behind one cache. With `report_head`, the cache reports every result as current."""

    def __init__(self, level, *, seed=0, sessions=32, shards=4, queries=200, tasks=400, k=3, report_head=False):
        self.level = level
        self.sessions = sessions
        self.queries = queries
        self.tasks = tasks
        self.k = k
        self.report_head = report_head
        self.rng = random.Random(seed)
        self.head = [0] * (shards + 1)  # The last is the composer.
        self.shelf = {}  # task -> its entries that are not forgotten, the newest last
        self.written_entries, self.cache, self.pending_messages = [], {}, []
        self.tokens = [list(self.head) for _ in range(sessions)]
        self.scores = {}
        self.ids = itertools.count()

    def generate_history(self, operations):
        generators = (
            [self.simulate_read] * 170
            + [self.simulate_remember] * 18
            + [self.simulate_message] * 9
            + [self.simulate_forget] * 2
            + [self.simulate_publish]
        )
        return _interleave_operations(
            self.rng, self.sessions, operations, lambda session: self.rng.choice(generators)(session)
        )

    def compute_score(self, query, text):
        if (query, text) not in self.scores:
            self.scores[query, text] = 1.0 if query == text else zlib.crc32(f"{query}|{text}".encode()) % 9000 / 1e4
        return self.scores[query, text]

    def search_entries(self, query):
        hits = [
            (self.compute_score(query, entries[-1][1]), entries[-1][0]) for entries in self.shelf.values() if entries
        ]
        return [{"id": id, "score": score} for score, id in sorted(hits, reverse=True)[: self.k]]

    def update_token(self, session, version):
        self.tokens[session] = list(map(max, self.tokens[session], version, strict=False))

    def advance_log(self, log):
        self.head[log] += 1
        return [seq if index == log % len(self.head) else 0 for index, seq in enumerate(self.head)]

    def simulate_read(self, session):
        query = f"q{int(self.queries * self.rng.random() ** 3)}"
        level = {"name": self.level, "versions": 8} if self.level == "bounded" else {"name": self.level}
        request = {"text": query, "k": self.k, "namespaces": ["default"], "shelves": [""]}
        yield {"type": "invoke", "f": "recall", "value": request, "level": level}
        version, sources = self.cache.get(query, (None, None))
        is_cache_hit = (
            version is not None
            and {
                "strong": version == self.head,
                "bounded": sum(self.head) - sum(version) <= 8,
                "causal": all(seq >= min_seq for seq, min_seq in zip(version, self.tokens[session], strict=True)),
                "eventual": self.rng.random() < 0.9,
            }[self.level]
        )
        if not is_cache_hit:
            version, sources = self.cache[query] = list(self.head), self.search_entries(query)
        if self.report_head:
            version = list(self.head)
        yield None
        self.update_token(session, version)
        answer = {"shards": version[:-1], "composer": version[-1], "sources": sources}
        yield {"type": "ok", "f": "recall", "value": {**answer, "tier": "local" if is_cache_hit else "bank"}}

    def simulate_remember(self, session):
        task, id = self.rng.randrange(self.tasks), f"e{next(self.ids)}"
        text, shard = f"q{task}", task % (len(self.head) - 1)
        entry = {"id": id, "namespace": "default", "text": text, "task": f"t{task}"}
        yield {"type": "invoke", "f": "remember", "value": [entry]}
        version = self.advance_log(shard)
        self.shelf.setdefault(task, []).append((id, text))
        self.written_entries.append((id, task, text, shard))
        yield None
        if self.rng.random() < 0.02:
            yield {"type": "info", "f": "remember"}
            return
        self.update_token(session, version)
        yield {"type": "ok", "f": "remember", "value": [{"shard": shard, "seq": version[shard]}]}

    def simulate_forget(self, session):
        if not self.written_entries:
            return
        id, task, text, shard = self.written_entries.pop(self.rng.randrange(len(self.written_entries)))
        yield {"type": "invoke", "f": "forget", "key": id}
        version = self.advance_log(shard)
        self.shelf[task].remove((id, text))
        self.cache = {query: hit for query, hit in self.cache.items() if all(source["id"] != id for source in hit[1])}
        yield None
        self.update_token(session, version)
        yield {"type": "ok", "f": "forget", "value": {"shard": shard, "seq": version[shard]}}

    def simulate_publish(self, session):
        yield {"type": "invoke", "f": "publish"}
        version = self.advance_log(-1)
        yield None
        self.update_token(session, version)
        yield {"type": "ok", "f": "publish", "value": version[-1]}

    def simulate_message(self, session):
        if self.pending_messages and self.rng.random() < 0.6:
            name, token = self.pending_messages.pop(self.rng.randrange(len(self.pending_messages)))
            self.update_token(session, token)
            yield {"type": "ok", "f": "receive", "key": name}
        else:
            self.pending_messages.append((f"m{next(self.ids)}", self.tokens[session]))
            yield {"type": "ok", "f": "send", "key": self.pending_messages[-1][0]}
