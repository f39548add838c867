"""Builds small histories for tests."""

import itertools

from latenthive.protocols.checker import check


class HistoryBuilder:
    """Each method adds a whole operation. With `done=False`, pass its result to `complete_operation`."""

    def __init__(self):
        self.events = []
        self.now = 0.0
        self._op_ids = itertools.count()

    def _add_event(self, **event):
        self.events.append({**event, "time": self.now})
        return self.events[-1]

    def add_operation(self, process, f, key=None, value=None, result=None, *, outcome="ok", done=True, level=None):
        event = self._add_event(
            process=process, type="invoke", f=f, key=key, value=value, op=next(self._op_ids), level=level
        )
        pending = {"process": process, "type": outcome, "f": f, "value": result, "op": event["op"]}
        return self.complete_operation(pending) if done else pending

    def complete_operation(self, pending):
        self._add_event(**pending)

    def add_start(self, shards=(0, 0), composer=0, **fields):
        self._add_event(
            process="driver", type="ok", f="start", value={"shards": list(shards), "composer": composer, **fields}
        )

    def add_remember(self, process, id, seq, *, shard=0, outcome="ok", done=True, **entry):
        entries = [{"id": id, "namespace": "ns", "text": f"about {id}", **entry}]
        return self.add_operation(
            process, "remember", None, entries, [{"shard": shard, "seq": seq}], outcome=outcome, done=done
        )

    def add_forget(self, process, id, seq, **options):
        return self.add_operation(process, "forget", id, None, {"shard": 0, "seq": seq}, **options)

    def add_rights_change(self, f, principal, rights=("read",), **options):
        return self.add_operation("owner", f, "ns", {"principal": principal, "rights": list(rights)}, **options)

    def add_publish(self, process, number, **options):
        return self.add_operation(process, "publish", None, number, number, **options)

    def add_recall(self, process, shards, sources, *, composer=0, f="recall", done=True, level=None, **query):
        request = {"text": "query", "k": 1, "namespaces": ["ns"], "shelves": [""], **query}
        hits = [{"id": id, "score": score} for id, score in sources.items()]
        answer = {"shards": list(shards), "composer": composer, "sources": hits, "tier": "local"}
        return self.add_operation(process, f, None, request, answer, done=done, level=level)

    def add_message(self, sender, receiver):
        name = f"token {next(self._op_ids)}"
        self._add_event(process=sender, type="ok", f="send", key=name)
        self._add_event(process=receiver, type="ok", f="receive", key=name)

    def add_write(self, process, value, key="x", **options):
        return self.add_operation(process, "write", key, value, value, **options)

    def add_read(self, process, value, key="x", **options):
        return self.add_operation(process, "read", key, None, value, **options)

    def add_cas(self, process, expected, new, key="x", **options):
        return self.add_operation(process, "cas", key, [expected, new], **options)

    def get_anomaly_kinds(self, level=None, **bounds):
        verdict = check(self.events, level, **bounds)
        assert verdict.ok is (not verdict.anomalies)
        return [anomaly.kind for anomaly in verdict.anomalies]
