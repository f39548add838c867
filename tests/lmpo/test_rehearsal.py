import random

from latenthive.actors.lmpo.rehearsal import MAX_REPLIES, Rehearsal
from latenthive.protocols.generation import Message
from latenthive.protocols.latents import ComposerRequest, Source
from latenthive.protocols.rollouts import Example


def make_examples(count):
    requests = [ComposerRequest("task", "role", (Source("past", f"reply {n}", 0.9),)) for n in range(count)]
    return [Example((Message("user", "task"),), request, request.sources[0].reply) for request in requests]


def test_low_hit_rate_leaves_examples_unchanged():
    examples = make_examples(20)
    assert Rehearsal().select_examples(examples, [True, False] * 10, 2, random.Random(0)) == [
        (example, True) for example in examples
    ]


def test_high_hit_rate_skips_misses_and_rehearses_highest_loss_reply():
    rehearsal, examples = Rehearsal(), make_examples(50)
    assert rehearsal.select_examples(examples, [False] + [True] * 49, 1, random.Random(0))[0] == (examples[0], False)
    for example in examples:
        rehearsal.record_loss(example.reply, 0.0)
    rehearsal.record_loss("reply 7", 100.0)
    _, (rehearsed_example, is_scored) = rehearsal.select_examples(examples[:1], [True], 1, random.Random(0))
    assert is_scored and rehearsed_example.messages == examples[0].messages
    assert [source.reply for source in rehearsed_example.request.sources] == [rehearsed_example.reply] == ["reply 7"]


def test_reply_loss_table_is_bounded():
    rehearsal, examples = Rehearsal(), make_examples(MAX_REPLIES + 10)
    rehearsal.select_examples(examples, [False] * len(examples), 2, random.Random(0))
    assert len(rehearsal.losses) == MAX_REPLIES
