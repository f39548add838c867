import pytest

from latenthive.cluster.server.layout import read_conversation
from latenthive.cluster.server.requests import ChatMessage


@pytest.mark.parametrize(
    ("request_messages", "expected_messages"),
    [
        pytest.param(
            [("system", "", "S"), ("user", "user", "T"), ("user", "solver", "A")],
            [("system", "S"), ("user", "T\n\nsolver: A")],
            id="others as named users",
        ),
        pytest.param(
            [("user", "", "T"), ("assistant", "", "A"), ("assistant", "critic", "B")],
            [("user", "T\n\nassistant: A\n\ncritic: B")],
            id="others as the assistant",
        ),
        pytest.param(
            [("user", "user", "T"), ("assistant", "", "A"), ("user", "critic", "B")],
            [("user", "T\n\nassistant: A\n\ncritic: B")],
            id="a second round",
        ),
        pytest.param(
            [("user", "", "T"), ("assistant", "", "A"), ("user", "", "Why?")],
            [("user", "T"), ("assistant", "A"), ("user", "Why?")],
            id="an ordinary chat",
        ),
        pytest.param(
            [("developer", "", "S"), ("user", "", "T"), ("assistant", "", "A"), ("system", "", "Be brief")],
            [("system", "S\n\nBe brief"), ("user", "T\n\nassistant: A")],
            id="a late system message",
        ),
    ],
)
def test_read_conversation_matches_team_message_layout(request_messages, expected_messages):
    task, messages = read_conversation(
        [ChatMessage(role=role, name=name, content=text) for role, name, text in request_messages]
    )
    assert (task, [(message.speaker, message.text) for message in messages]) == ("T", expected_messages)
