"""Token sampling and incremental detokenization."""

import pytest
import torch
from tiny_models import make_tiny_tokenizer

from latenthive.actors.engine.chat import ChatFormat
from latenthive.actors.engine.request import Request, SampledToken
from latenthive.actors.engine.sampler import sample_tokens
from latenthive.protocols.generation import Prompt, Sampling


def make_request(**options):
    return Request(Prompt((3,)), Sampling(100, **options), vocabulary_size=1024, hidden_size=1)


def sample_from_logits(logits, count, **options):
    requests = [make_request(seed=seed, **options) for seed in range(count)]
    tokens = sample_tokens(requests, [0] * count, logits.repeat(count, 1), lambda states: states)
    return torch.tensor([token.id for token in tokens])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [1, 2, 3, 4]),
        ({"temperature": 0.5}, [1, 4, 9, 16]),
        ({"temperature": 1.0, "top_p": 0.6}, [0, 0, 3, 4]),
        ({"temperature": 1.0, "top_p": 0.0}, [0, 0, 0, 1]),
        ({"temperature": 1e-40}, [0, 0, 0, 1]),
    ],
)
def test_sampled_frequencies_match_probabilities(options, weights):
    tokens, logits = [0, 255, 256, 1023], torch.full((1024,), -1e4)
    logits[tokens] = torch.tensor([1.0, 2.0, 3.0, 4.0]).log()
    counts = sample_from_logits(logits, 3000, **options).bincount(minlength=1024)[tokens]
    assert counts.sum() == 3000
    assert (counts / 3000).tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)


def test_top_p_truncates_nucleus_larger_than_top_k():
    tokens = sample_from_logits(-1e-4 * torch.arange(1024), 1000, temperature=1.0, top_p=0.8)
    assert 790 < tokens.max() < 820


@pytest.mark.parametrize(
    ("reply", "stop", "expected_partial_texts", "expected_text"),
    [
        ("a€b", (), ["a", "a", "a", "a€", "a€b"], "a€b"),
        ("aENxEND!", ("END",), ["a", "a", "a", "aENx", "aENx", "aENx"], "aENx"),
        ("aaab", ("aab",), ["", "", "a"], "a"),
        ("x€y", ("zz", "x€"), ["", "", ""], ""),
        ("abE", ("END",), ["a", "ab", "ab"], "abE"),
    ],
)
def test_partial_text_omits_incomplete_characters_and_stop_prefixes(reply, stop, expected_partial_texts, expected_text):
    chat, request, partial_texts = ChatFormat(make_tiny_tokenizer()), make_request(stop=stop), []
    for token in chat.encode_reply(reply):
        request.append_token(SampledToken(token, 0.0, ()), chat)
        if request.stop_reason:
            break
        partial_texts.append(request.build_completion(chat, None).text)
    assert (partial_texts, request.build_completion(chat, "stop").text) == (expected_partial_texts, expected_text)
