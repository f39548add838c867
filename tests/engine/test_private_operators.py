"""A private torch operator that is missing or wrong is replaced by public operators."""

from types import SimpleNamespace

import pytest
import torch
from engine_reference import (
    compute_logprob_gap,
    make_fixed_length_sampling,
    make_mixed_prompts,
    run_requests,
    start_engine,
)
from tiny_models import save_tiny_model

from latenthive.actors.engine import attention_operator, int8
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models import linear
from latenthive.memory_hierarchy.models.backbone import load_backbone

pytestmark = pytest.mark.skipif(not linear.HAS_ONEDNN, reason="needs an x86 CPU")

CACHED_PROBES = (
    linear._probe_onednn_linear,
    linear._probe_onednn_packing,
    linear._probe_float16_packing,
    int8._probe_onednn,
    attention_operator.select_attention_operator,
)
ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(autouse=True)
def fresh_probes(monkeypatch):
    monkeypatch.setattr(linear, "_HAS_AVX512", True)
    clear_probe_caches()
    yield
    clear_probe_caches()


@pytest.fixture(scope="module")
def model_names(llama, tmp_path_factory):
    """By the checkpoint's dtype, which selects the packing."""
    return {"float32": llama, "bfloat16": save_tiny_model(tmp_path_factory.mktemp("model"), "qwen2", dtype="bfloat16")}


def clear_probe_caches():
    for probe in CACHED_PROBES:
        probe.cache_clear()


def break_operator(monkeypatch, qualified_name, fault):
    namespace_name, name = qualified_name.split(".")
    namespace = getattr(torch.ops, namespace_name)
    operator = getattr(namespace, name)

    def run_with_wrong_result(*args, **kwargs):
        result = operator(*args, **kwargs)
        return (result[0], result[1] * 1.1) if isinstance(result, tuple) else result * 1.1

    replacement = None if fault == "missing" else SimpleNamespace(default=run_with_wrong_result)
    monkeypatch.setattr(namespace, name, replacement)


def measure_logprob_gap(model_name, **settings):
    requests = [(prompt, make_fixed_length_sampling(3)) for prompt in make_mixed_prompts()]
    completions = run_requests(start_engine(model_name, kv_memory_mb=4, **settings), requests)
    model = load_backbone(ModelSettings(name=model_name, device="cpu"))
    return max(compute_logprob_gap(model, completion) for completion in completions)


def test_installed_operators_pass_their_probes_and_keep_the_random_state(caplog):
    random_state = torch.get_rng_state()
    assert all(probe() for probe in CACHED_PROBES[:-1])
    for dtype in (torch.float32, torch.bfloat16):
        operator = attention_operator.select_attention_operator(torch.device("cpu"), dtype, 64)
        assert operator is attention_operator._apply_cpu_attention
    assert not caplog.records and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("operator_name", "fault", "checkpoint_dtype"),
    [
        ("mkldnn._linear_pointwise", "missing", "float32"),
        ("mkldnn._linear_pointwise", "wrong", "float32"),
        ("mkldnn._reorder_linear_weight", "missing", "float32"),
        ("quantized.linear_dynamic_fp16", "missing", "bfloat16"),
        ("quantized.linear_dynamic_fp16", "wrong", "bfloat16"),
        (ATTENTION, "missing", "float32"),
        (ATTENTION, "wrong", "float32"),
    ],
)
def test_engine_with_broken_operator_matches_reference_and_warns_once(
    model_names, monkeypatch, caplog, operator_name, fault, checkpoint_dtype
):
    monkeypatch.setattr(attention_operator, "MAX_SCORES", 4096)
    break_operator(monkeypatch, operator_name, fault)
    assert measure_logprob_gap(model_names[checkpoint_dtype]) < 1e-4
    assert sum(f"operator {operator_name} failed" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_int8_fallback_is_accurate_and_independent_of_batch(monkeypatch, caplog, fault):
    break_operator(monkeypatch, "onednn.qlinear_pointwise", fault)
    weight, x = linear.make_probe_tensor(128, 1536, seed=3), linear.make_probe_tensor(9, 1536, seed=4)
    layer, expected = int8.Int8Linear(weight), x @ weight.T
    assert (layer(x) - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(layer(x), torch.cat([layer(row[None]) for row in x]))
    assert len(caplog.records) == 1
