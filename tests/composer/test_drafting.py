import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from latenthive.actors.lmpo.settings import LmpoSettings, WarmStartSettings
from latenthive.actors.lmpo.trainer import Trainer
from latenthive.actors.tasks.builtin_wordings import ADJECTIVES, NOUNS
from latenthive.cluster.training.drafter_phase import choose_step_count
from latenthive.memory_hierarchy.composer.composer import Composer
from latenthive.memory_hierarchy.composer.drafting.selection import is_related, select_sources
from latenthive.memory_hierarchy.composer.drafting.words import MAX_WORDS, join_words, split_text
from latenthive.memory_hierarchy.composer.settings import ComposerSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.protocols.errors import InputError
from latenthive.protocols.generation import Message
from latenthive.protocols.latents import ComposerRequest, Source
from latenthive.protocols.rollouts import Example

REQUEST = ComposerRequest(
    "Who made it?", "a solver", (Source("Who wrote it?", "Ada did.", 0.9), Source("Who read it?", "Bo", 0.6))
)
FRAME_LENGTH = 8


@pytest.fixture(scope="module")
def model(tiny_model):
    return ModelSettings(name=str(tiny_model), device="cpu")


@pytest.fixture(scope="module")
def composer(model):
    return Composer(model, ComposerSettings(), 0)


def compose_drafts(composer, requests):
    return [latents.composer_input.draft for latents in composer.compose(requests)]


def make_request(reply, similarity=0.9):
    return replace(REQUEST, sources=(Source("Who wrote it?", reply, similarity),))


def make_call_example(rng, names):
    """The reply takes its function from the nearest source, and its argument from the task."""
    function, other_function, *values = rng.sample(names, 5)
    sources = (
        Source(f"send {values[0]} now", f'{function}(to="{values[0]}")', 0.9),
        Source(f"send {values[1]} now", f'{other_function}(to="{values[1]}")', 0.6),
    )
    request = ComposerRequest(f"send {values[2]} now", "a solver", sources)
    return Example((Message("user", request.task),), request, f'{function}(to="{values[2]}")')


@given(st.text(max_size=MAX_WORDS))
def test_words_join_to_original_text(text):
    assert join_words(split_text(text)) == text.strip()


def test_unspaced_scripts_split_into_characters():
    assert split_text("门码a_1 ไป").words == ("门", "码", "a_1", "ไ", "ป")


def test_selection_prefers_distinct_templates_and_counts_the_others_as_support():
    sources = (
        Source("wake me at six", "alarm(six)", 0.9),
        Source("wake me at half past two", "alarm(half past two)", 0.9),
        Source("is it six", "clock()", 0.5),
    )
    selected, indices = select_sources(replace(REQUEST, sources=sources, max_sources=2))
    assert indices == (0, 2) and [source.support for source in selected.sources] == [2, 1]
    assert select_sources(replace(REQUEST, sources=sources, max_sources=3))[1] == (0, 1, 2)


def test_latent_count_follows_draft_length_and_is_zero_without_related_memory(composer):
    requests = [make_request("ab"), make_request("ab cd ef"), make_request("ab", 0.29), replace(REQUEST, sources=())]
    all_latents = composer.compose(requests)
    assert [latents.count for latents in all_latents] == [2 + FRAME_LENGTH, 8 + FRAME_LENGTH, 0, 0]
    assert "".join(row[0] for row in composer.nearest_tokens(all_latents[1], 1)[4:-4]) == "ab cd ef"
    assert composer.nearest_tokens(all_latents[2], 1) == []


@pytest.mark.parametrize(
    "task, similarity, source_count, expected",
    [
        ("Name the author.", 0.4, 32, True),
        ("Who sang that old song today?", 0.4, 3, True),
        ("Who sang that old song today?", 0.4, 32, False),
        ("Who sang that old song today?", 0.7, 32, True),
        ("Who wrote it, where is it?", 0.4, 32, True),
        ("Who wrote it all? " * 9, 0.4, 32, False),
    ],
)
def test_large_bank_needs_higher_similarity_or_shared_words(task, similarity, source_count, expected):
    sources = (Source("who wrote it", "Ada", similarity), *[Source("where is it", "Bo", 0.3)] * (source_count - 1))
    assert is_related(ComposerRequest(task, "", sources), 0.3) == expected


@pytest.mark.parametrize("budget, expected_count, is_hint", [(1, 1, True), (8, 8, True), (12, 11, False)])
def test_draft_past_the_latent_budget_is_truncated_to_a_hint(model, budget, expected_count, is_hint):
    (latents,) = Composer(model, ComposerSettings(latents=budget), 0).compose([make_request("abcde")])
    assert (latents.count, latents.composer_input.draft.is_hint) == (expected_count, is_hint)


def test_batched_and_differentiable_latents_match_unbatched(composer):
    requests = [
        REQUEST,
        make_request("a much longer reply, with\n  two lines"),
        ComposerRequest("", "", REQUEST.sources),
    ]
    batched_latents = composer.compose(requests)
    recomputed_latents = composer([latents.composer_input for latents in batched_latents])
    for request, latents, vectors in zip(requests, batched_latents, recomputed_latents, strict=True):
        (expected,) = composer.compose([request])
        assert latents.data == expected.data == vectors.detach().numpy().tobytes() and vectors.requires_grad
        assert latents.composer_input.draft.logprobs == pytest.approx(expected.composer_input.draft.logprobs, abs=1e-4)


def test_sampled_drafts_follow_their_recorded_logprobs(composer):
    request = replace(REQUEST, sources=(Source("a", "red fox", 0.9), Source("b", "blue", 0.86)))
    drafts = compose_drafts(composer, [replace(request, seed=seed) for seed in range(600)])
    assert compose_drafts(composer, [replace(request, seed=7)])[0].text == drafts[7].text
    drafts_by_text = {draft.text: draft for draft in drafts}
    for text, count in Counter(draft.text for draft in drafts).most_common(2):
        draft = drafts_by_text[text]
        assert 0.1 < count / len(drafts) == pytest.approx(math.exp(sum(draft.logprobs)), abs=0.06)
        [(_, logprobs, present_logprobs)] = composer.network.score_replies([request], [text])
        assert (logprobs - present_logprobs)[0].tolist() == pytest.approx(draft.logprobs, abs=1e-4)


@pytest.mark.parametrize("role", [True, False])
def test_draft_depends_on_profile_unless_role_is_off(model, role):
    first, second = (
        compose_drafts(Composer(model, ComposerSettings(role=role), 0), [replace(REQUEST, profile=profile)])[0]
        for profile in ("a solver", "the harsh critic")
    )
    assert (first.logprobs != second.logprobs) == role


def test_huge_sources_are_bounded_and_never_repeated_as_answers(composer):
    sources = tuple(Source("q " * 10**5, f"{index} word " * 10**5, 0.9) for index in range(8))
    (latents,) = composer.compose([replace(REQUEST, sources=sources)])
    assert latents.count <= 256 and latents.composer_input.draft.is_hint


def test_load_names_the_readout_of_an_incompatible_composer(model, composer):
    with pytest.raises(InputError, match=r"composer\.readout=grounded"):
        composer.load(Composer(model, ComposerSettings(readout="grounded"), 0).export())


@pytest.mark.parametrize(
    "task_count, reply_length, warm_start_steps, expected",
    [(400, 3, 40, 240), (400, 48, 40, 630), (40_000, 3, 40, 1200), (400, 3, 2, 60), (400, 249, 40, 150)],
)
def test_drafter_step_count_follows_tasks_and_reply_length(task_count, reply_length, warm_start_steps, expected):
    examples = [Example((), replace(REQUEST, task=""), "word " * reply_length)] * task_count
    assert choose_step_count(examples, warm_start_steps) == expected


def test_drafter_learns_to_combine_unseen_words_of_source_and_task(model):
    trainer, rng = Trainer(model, ComposerSettings(), WarmStartSettings(), LmpoSettings(), 0), random.Random(0)
    test_examples = [make_call_example(rng, NOUNS) for _ in range(20)]

    def count_correct_drafts():
        drafts = compose_drafts(trainer.composer, [example.request for example in test_examples])
        return sum(draft.text == example.reply for draft, example in zip(drafts, test_examples, strict=True))

    assert count_correct_drafts() == 0
    for step in range(40):
        trainer.run_drafter_step([make_call_example(rng, ADJECTIVES) for _ in range(8)], step, 40)
    assert count_correct_drafts() >= 18


def test_warm_start_through_model_trains_frames_and_resumes_exactly(model):
    first, second = (Trainer(model, ComposerSettings(), WarmStartSettings(), LmpoSettings(), 0) for _ in range(2))
    examples = [make_call_example(random.Random(seed), NOUNS) for seed in range(4)]
    first.run_drafter_step(examples, 0, 2)
    second.restore_checkpoint(first.checkpoint())
    for trainer in (first, second):
        trainer.run_drafter_step(examples, 1, 2)
    weights = dict(zip(first.composer.trained, first.composer.copy_weights(), strict=True))
    losses = [trainer.run_warm_start_step(examples, 0).loss for trainer in (first, second)]
    assert np.isfinite(losses).all() and first.checkpoint() == second.checkpoint()
    changed_names = {name for name, weight in first.composer.trained.items() if not torch.equal(weight, weights[name])}
    assert changed_names == {"frames.frame_offsets", "frames.token_offsets"}
