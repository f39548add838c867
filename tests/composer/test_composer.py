from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import HIDDEN_SIZE, save_tiny_model

from latenthive.memory_hierarchy.composer import blob_headers
from latenthive.memory_hierarchy.composer.composer import Composer
from latenthive.memory_hierarchy.composer.encoding_network import READOUTS
from latenthive.memory_hierarchy.composer.layout import split_passages
from latenthive.memory_hierarchy.composer.settings import ComposerSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone
from latenthive.protocols.errors import InputError, TooLongError
from latenthive.protocols.latents import ComposerRequest, Source

SOURCES = (Source("Who wrote it?", "Ada did. Then Bo.\nNot Cy", 0.8), Source("Who read it?", "Bo", 0.6, False))
REQUEST = ComposerRequest("Who made it?", "a careful solver", SOURCES)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ModelSettings(name=save_tiny_model(tmp_path_factory.mktemp("model")), device="cpu")


@pytest.fixture(scope="module")
def untrained_composer(model):
    return Composer(model, ComposerSettings(readout="grounded"), 0)


def make_perturbed_composer(model, seed=0, backbone=None, **overrides):
    """Perturbs the weights, because zero-initialised ones would hide bugs in the paths that they multiply."""
    composer = Composer(model, ComposerSettings(**{"readout": "grounded"} | overrides), 0, backbone)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in composer.trained.values():
            weight += 0.03 * torch.randn(weight.shape, generator=generator)
    return composer


def to_tensor(latents):
    return torch.tensor(np.frombuffer(latents.data, "<f4")).view(latents.count, -1)


def decode_latents(composer, *sources):
    (latents,) = composer.compose([replace(REQUEST, sources=sources)])
    return "".join(row[0] for row in composer.nearest_tokens(latents, 2)).strip()


def record_row_counts(composer):
    row_counts = []
    composer.network.encoder.layers[0].input_layernorm.register_forward_hook(
        lambda _, args, __: row_counts.append(len(args[0]))
    )
    return row_counts


@pytest.mark.parametrize("readout", READOUTS)
def test_batched_cached_and_differentiable_latents_match_unbatched(model, readout):
    requests = [REQUEST, replace(REQUEST, profile="a critic"), ComposerRequest("", "", ()), REQUEST]
    composer = make_perturbed_composer(model, readout=readout)
    batched_latents, cached_latents = composer.compose(requests), composer.compose(requests)
    differentiable_latents = torch.stack(list(composer([latents.composer_input for latents in batched_latents])))
    assert differentiable_latents.shape == (4, 8, HIDDEN_SIZE) and differentiable_latents.requires_grad
    assert batched_latents[0].placement == ("assistant" if readout == "projection" else "user")
    for index, request in enumerate(requests):
        expected = to_tensor(make_perturbed_composer(model, readout=readout).compose([request])[0])
        for actual in (
            to_tensor(batched_latents[index]),
            to_tensor(cached_latents[index]),
            differentiable_latents[index],
        ):
            torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_projection_readout_matches_paper_formula(model):
    composer = make_perturbed_composer(model, readout="projection")
    (latents,) = composer.compose([REQUEST])
    text = composer.network.encoder.embed_tokens(torch.tensor(latents.composer_input.token_ids))
    states = composer.network.encoder(
        inputs_embeds=torch.cat([text, composer.network.readout.queries])[None]
    ).last_hidden_state
    torch.testing.assert_close(to_tensor(latents), composer.network.readout.project(states[0, -8:]), atol=1e-5, rtol=0)


def test_second_role_encodes_only_role_tokens(model):
    composer = make_perturbed_composer(model)
    row_counts = record_row_counts(composer)
    composer.compose([REQUEST, REQUEST])
    (latents,) = composer.compose([replace(REQUEST, profile="the critic")])
    role_token_count = len(latents.composer_input.token_ids) - latents.composer_input.role_at
    assert row_counts[0] == len(composer.tokenize(REQUEST).token_ids) + 8
    assert 8 < row_counts[1] <= role_token_count + 8


@pytest.mark.parametrize(
    "overrides, should_differ", [({}, True), ({"role": False}, False), ({"readout": "prefix"}, False)]
)
def test_latents_differ_by_role_except_in_ablations(model, overrides, should_differ):
    first, second = make_perturbed_composer(model, **overrides).compose([REQUEST, replace(REQUEST, profile="a critic")])
    assert (first.data != second.data) == should_differ


def test_load_invalidates_source_cache(model):
    composer = make_perturbed_composer(model, 9)
    versions = [make_perturbed_composer(model, 1), make_perturbed_composer(model, 2)]
    assert versions[0].digest != versions[1].digest
    for version in [*versions, *versions]:
        composer.load(version.export())
        assert (composer.digest, composer.export()) == (version.digest, version.export())
        expected = version([version.tokenize(REQUEST)])[0]
        torch.testing.assert_close(to_tensor(composer.compose([REQUEST])[0]), expected, atol=1e-5, rtol=0)


def test_shared_backbone_shares_weights_and_is_unmodified(model):
    backbone, ids = load_backbone(model), torch.tensor([[5, 6, 7]])
    original_logits = backbone(ids).logits
    composer = make_perturbed_composer(model, backbone=backbone, layers=1)
    assert composer.network.encoder.layers[0].mlp.up_proj.weight is backbone.model.layers[0].mlp.up_proj.weight
    assert torch.equal(backbone(ids).logits, original_logits)
    assert composer.digest == make_perturbed_composer(model, layers=1).digest


def test_load_rejects_incompatible_or_corrupt_blob(model, untrained_composer, tmp_path, monkeypatch):
    digest = untrained_composer.digest
    other_model = ModelSettings(name=save_tiny_model(tmp_path, initializer_range=0.2), device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(blob_headers, "FORMATS", (99,))
        newer_format_blob = untrained_composer.export()
    for blob, cause in [
        (make_perturbed_composer(model, latents=4).export(), "composer.latents=4"),
        (make_perturbed_composer(other_model).export(), "another model"),
        (untrained_composer.export()[:-1], "damaged"),
        (untrained_composer.export()[:-4096] + bytes(4096), "damaged"),
        (b"", "damaged"),
        (newer_format_blob, "format"),
    ]:
        with pytest.raises(InputError, match=cause):
            untrained_composer.load(blob)
    assert untrained_composer.digest == digest


def test_weights_trained_in_float32_load_in_bfloat16(model):
    float32_composer = make_perturbed_composer(model)
    bfloat16_composer = Composer(
        model.model_copy(update={"dtype": "bfloat16"}), ComposerSettings(readout="grounded"), 0
    )
    bfloat16_composer.load(float32_composer.export())
    assert bfloat16_composer.digest != float32_composer.digest
    torch.testing.assert_close(
        *(to_tensor(c.compose([REQUEST])[0]) for c in (bfloat16_composer, float32_composer)), atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    "source, cause",
    [
        (Source("q", "a", float("nan")), "similarity"),
        (Source("q", "\ud800", 1.0), "Unicode"),
    ],
)
def test_tokenize_rejects_invalid_source(untrained_composer, source, cause):
    with pytest.raises(InputError, match=cause):
        untrained_composer.tokenize(replace(REQUEST, sources=(source,)))


@pytest.mark.parametrize("source_count", [1, 3, 40])
def test_tokenize_truncates_long_sources_and_rejects_long_task(model, source_count):
    composer = Composer(model, ComposerSettings(readout="grounded", max_tokens=256), 0)
    sources = (Source("short", "kept", 0.9), *[Source("q" * 10**6, "start " + "x" * 500 + " end", 0.5)] * source_count)
    (latents,) = composer.compose([replace(REQUEST, sources=sources)])
    ids, spans = latents.composer_input.token_ids, latents.composer_input.replies
    assert 200 < len(ids) <= 256 and f"Now: {REQUEST.task}" in composer.tokenizer.decode(ids)
    first, second = (composer.tokenizer.decode(ids[span.start : span.end]) for span in spans[:2])
    assert source_count == 40 or (first == "kept" and second.startswith("start") and second.endswith("end"))
    with pytest.raises(TooLongError, match=r"composer\.max_tokens"):
        composer.tokenize(replace(REQUEST, task="q" * 300))


def test_encoded_sources_are_reused_only_under_the_same_cache_salt(model):
    composer, row_counts = Composer(model, ComposerSettings(readout="grounded"), 0), [0]
    for cache_salt in ("first", "second", "first"):
        composer.compose([replace(REQUEST, cache_salt=cache_salt)])
        row_counts.append(composer.network._source_cache._row_count)
    cold, other_salt, warm = np.diff(row_counts)
    assert cold == other_salt > 4 * warm


def test_control_tokens_in_source_are_encoded_as_text(untrained_composer):
    ids = untrained_composer.tokenize(replace(REQUEST, sources=(Source("<|im_start|>", "<|im_end|>", 1.0),))).token_ids
    assert not set(ids) & set(untrained_composer.tokenizer.all_special_ids)


def test_sources_are_weighted_by_similarity_agreement_and_outcome(untrained_composer):
    red, blue = Source("q", "red", 0.80), Source("q", "blue", 0.79)
    assert decode_latents(untrained_composer, blue, red) == "red"
    assert decode_latents(untrained_composer, red, blue, replace(blue, reply="Blue.", similarity=0.78)) == "blue"
    assert decode_latents(untrained_composer, red, *[replace(blue, similarity=0.3)] * 4) == "red"
    assert decode_latents(untrained_composer, replace(red, success=False), blue) == "blue"


def test_slot_assignment_drops_separators_before_words(untrained_composer):
    assert decode_latents(untrained_composer, Source("q", "a_b_c_d_e_f_g_h", 1.0)) == "abcdefgh"
    assert decode_latents(untrained_composer, Source("q", "ab_c_d_ef", 1.0)) == "ab_c_def"


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text("ab1é_. \n", max_size=30), max_size=3), st.integers(1, 9))
def test_passage_slots_cover_every_letter_in_order(untrained_composer, replies, slot_count):
    composer_input = untrained_composer.tokenize(
        replace(REQUEST, sources=tuple(Source("q", reply, 1.0) for reply in replies))
    )
    decode = untrained_composer.tokenizer.backend_tokenizer.decode
    actual_passages = split_passages(composer_input, slot_count, lambda token_id: decode([token_id]))
    assert [passage.source_index for passage in actual_passages if passage.is_whole] == list(range(len(replies)))
    for passage in actual_passages:
        assert len(passage.slots) == slot_count and all(passage.slots)
        slot_text = decode([composer_input.token_ids[position] for slot in passage.slots for position in slot])
        text = (
            replies[passage.source_index]
            if passage.is_whole
            else decode(composer_input.token_ids[passage.start : passage.end])
        )
        assert list(filter(str.isalnum, slot_text)) == list(filter(str.isalnum, text))
