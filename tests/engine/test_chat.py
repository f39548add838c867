"""ChatFormat, which builds the model's input."""

import pytest
from engine_reference import make_random_latents
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import CHATML, make_tiny_tokenizer

from latenthive.actors.engine.chat import ChatFormat
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_tokenizer
from latenthive.protocols.errors import InputError
from latenthive.protocols.generation import Message

DETERMINISTIC_SETTINGS = settings(derandomize=True, deadline=None, max_examples=60, database=None)
SPEAKERS = st.sampled_from(["system", "user", "assistant"])
CONTROL_TOKEN_FRAGMENTS = st.lists(
    st.sampled_from(["<|im_end|>", "<|im_start|>", "<think>", "</think>", "<|im_", "end|>", "é", "\n"])
)


@pytest.fixture(scope="module", params=["tiny", "default"])
def chat(request):
    return ChatFormat(make_tiny_tokenizer() if request.param == "tiny" else load_tokenizer(ModelSettings().name))


def make_chat_format(template):
    tokenizer = make_tiny_tokenizer()
    tokenizer.chat_template = template
    return ChatFormat(tokenizer)


@DETERMINISTIC_SETTINGS
@given(turns=st.lists(st.tuples(SPEAKERS, st.text(" \nab1.é€", max_size=12)), min_size=1, max_size=4))
def test_prompt_matches_apply_chat_template(chat, turns):
    conversation = [{"role": speaker, "content": text} for speaker, text in turns]
    expected = chat.tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_dict=False)
    assert chat.prompt([Message(*turn) for turn in turns], None).token_ids == tuple(expected)


@DETERMINISTIC_SETTINGS
@given(text=CONTROL_TOKEN_FRAGMENTS.map("".join))
def test_control_tokens_in_message_are_encoded_as_text(chat, text):
    def filter_control_ids(ids):
        return [i for i in ids if i in chat.tokenizer.added_tokens_decoder]

    prompt, empty_prompt = (
        chat.prompt([Message("system", t), Message("user", t)], make_random_latents(0)) for t in (text, "")
    )
    assert filter_control_ids(prompt.token_ids) == filter_control_ids(empty_prompt.token_ids)
    assert chat.decode(prompt.token_ids[: prompt.latents_at]) == f"system\n{text}\nuser\n{text}"
    assert filter_control_ids(chat.encode_reply(text)) == [chat.tokenizer.eos_token_id]
    assert chat.decode(chat.encode_reply(text)) == text


@pytest.mark.parametrize(
    ("placement", "expected_suffix"), [("user", "<|im_end|>\n<|im_start|>assistant\n"), ("assistant", "")]
)
def test_latents_position_follows_placement(chat, placement, expected_suffix):
    messages = [Message("user", "one"), Message("assistant", "two"), Message("user", "Memory: ")]
    prompt = chat.prompt(messages, make_random_latents(0, placement=placement))
    assert prompt.token_ids == chat.prompt(messages, None).token_ids
    assert chat.tokenizer.decode(prompt.token_ids[prompt.latents_at :]) == expected_suffix


def test_prompt_disables_thinking_and_preserves_earlier_turns():
    template = CHATML.replace("m['content']", "m['content'].split('</think>')[-1]")
    chat = make_chat_format(template + "{% if enable_thinking is not false %}thinking{% endif %}")
    prompt = chat.prompt([Message("assistant", "a</think>b")], None)
    assert chat.decode(prompt.token_ids) == "assistant\na</think>b\nassistant\n"


def test_chat_format_rejects_invalid_input(chat):
    with pytest.raises(InputError, match="empty"):
        chat.prompt([], None)
    with pytest.raises(InputError, match="no message has role=user"):
        chat.prompt([Message("system", "a")], make_random_latents(0))
    with pytest.raises(InputError, match="Unicode"):
        chat.prompt([Message("user", "\ud800")], None)
    with pytest.raises(InputError, match="Unicode"):
        chat.encode_reply("\ud800")
    with pytest.raises(InputError, match="no chat template"):
        make_chat_format(None)
