"""The optimized linear layers match torch's."""

import copy

import pytest
import torch
from tiny_models import save_tiny_model
from torch.nn.functional import linear

from latenthive.actors.engine.int8 import Int8Linear
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone
from latenthive.memory_hierarchy.models.linear import HAS_ONEDNN, FrozenLinear, PackedLinear, optimize_linear_layers

x86_only = pytest.mark.skipif(not HAS_ONEDNN, reason="needs an x86 CPU")


def make_random_tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@x86_only
def test_speed_up_keeps_outputs_and_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr("latenthive.memory_hierarchy.models.linear._HAS_AVX512", True)
    reference_model = load_backbone(ModelSettings(name=save_tiny_model(tmp_path, "qwen2"), device="cpu"))
    optimized_model, results = optimize_linear_layers(copy.deepcopy(reference_model)), []
    assert isinstance(optimized_model.lm_head, FrozenLinear)
    for model in (reference_model, optimized_model):
        trainable_weight = model.model.layers[0].mlp.up_proj.weight.requires_grad_()
        inputs = make_random_tensor(2, 5, 64).requires_grad_()
        logits = model(inputs_embeds=inputs).logits
        results.append((logits, *torch.autograd.grad(logits.square().mean(), (inputs, trainable_weight))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("checkpoint_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-6, 0.05, 1e6])
def test_packed_linear_matches_torch_linear(checkpoint_dtype, scale):
    weight = make_random_tensor(70, 96).to(checkpoint_dtype).float() * 2.0 ** torch.tensor(scale).log2().round()
    x = make_random_tensor(9, 96, seed=1)
    bias = scale * make_random_tensor(70, seed=2)
    torch.testing.assert_close(PackedLinear(weight, bias)(x), linear(x, weight, bias), atol=3e-5 * scale, rtol=0)


@x86_only
@pytest.mark.parametrize("spread_input", [False, True])
def test_int8_linear_row_is_independent_of_batch(spread_input):
    weight, x = make_random_tensor(128, 192), make_random_tensor(40, 192, seed=1)
    x[1] *= 1e4
    x[2] = 0
    layer = Int8Linear(weight, spread_input=spread_input)
    batched_output, expected = layer(x), linear(x, weight)
    assert torch.equal(batched_output, torch.cat([layer(row[None]) for row in x]))
    assert ((batched_output - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1) + 1e-20).all()
