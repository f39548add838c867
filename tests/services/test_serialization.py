from dataclasses import dataclass, field

from hypothesis import given
from hypothesis import strategies as st

from latenthive.actors.runtime.serialization import deserialize_value, serialize_value
from latenthive.protocols.generation import Completion
from latenthive.protocols.reads import Hit, Retrieval


@given(st.builds(Retrieval, st.lists(st.from_type(Hit), max_size=3).map(tuple)) | st.from_type(Completion))
def test_turn_records_round_trip(value):
    assert repr(deserialize_value(serialize_value(value))) == repr(value)


def test_non_init_and_keyword_only_fields_round_trip():
    @dataclass(slots=True)
    class Record:
        name: str
        size: int
        calls: int = field(init=False, default=0)
        label: str = field(kw_only=True, default="")

    record = Record("a", 1, label="b")
    record.calls = 3
    assert repr(deserialize_value(serialize_value(record))) == repr(record)
