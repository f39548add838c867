import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import FAMILIES, HIDDEN_SIZE, save_tiny_model

from latenthive.memory_hierarchy.composer.tree import TILE_ROWS, PrefixKVCache, TokenTree, run_tree
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone

VECTORS = torch.randn(2, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0))
TEXTS = st.lists(st.lists(st.integers(3, 5), max_size=12).map(tuple), min_size=1, max_size=6)


@pytest.fixture(scope="module", params=FAMILIES)
def decoder(request, tmp_path_factory):
    name = save_tiny_model(tmp_path_factory.mktemp("model"), request.param)
    return load_backbone(ModelSettings(name=name, device="cpu")).base_model


def run_reference(decoder, symbols):
    rows = [decoder.embed_tokens.weight[symbol] if symbol >= 0 else VECTORS[~symbol] for symbol in symbols]
    return decoder(inputs_embeds=torch.stack(rows)[None]).last_hidden_state[0]


def assert_matches_transformers(decoder, sequences):
    tree = TokenTree(sequences)
    states, _ = run_tree(decoder, tree, np.arange(len(tree)), VECTORS)
    assert len(tree) == len({sequence[:n] for sequence in sequences for n in range(1, len(sequence) + 1)})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        torch.testing.assert_close(states[path], run_reference(decoder, sequence), atol=1e-4, rtol=0)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(-2, 2), min_size=1, max_size=40).map(tuple), min_size=1, max_size=10))
def test_tree_computes_each_prefix_once_and_matches_transformers(decoder, sequences):
    assert_matches_transformers(decoder, sequences)


def test_branches_longer_than_tile_match_transformers(decoder):
    prefix = tuple(3 + i % 50 for i in range(5 * TILE_ROWS["cpu"][0]))
    assert_matches_transformers(decoder, [(*prefix, ~0, 7), prefix[:100] + prefix, prefix])


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(TEXTS, min_size=2, max_size=4))
def test_kv_cache_matches_transformers_after_overflow(decoder, calls):
    cache = PrefixKVCache(decoder, max_bytes=16_000)
    for texts in calls:
        sequences = [(*text, ~0, ~1) for text in texts]
        _, states = cache.encode_sequences(sequences, vectors=VECTORS)
        expected = torch.cat([run_reference(decoder, sequence)[-2:] for sequence in sequences])
        torch.testing.assert_close(states, expected, atol=1e-4, rtol=0)


def test_kv_cache_is_bounded_and_isolated_by_root(decoder):
    cache = PrefixKVCache(decoder, max_bytes=64_000)
    for token in range(3, 40):
        cache.encode_sequences([(token,) * 10], root="a")
    assert cache.keys_values.nbytes <= 64_000
    assert len(cache.build_tree([(39,) * 12], root="a")) == 2
    assert len(cache.build_tree([(39,) * 12], root="b")) == 12
