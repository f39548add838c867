"""The CUDA forward pass: on a GPU if there is one, and otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from engine_reference import (
    VARIANTS,
    attach_draft,
    compute_logprob_gap,
    make_fixed_length_sampling,
    make_random_ids,
    make_random_latents,
    run_requests,
    start_engine,
)
from tiny_models import save_tiny_model

from latenthive.actors.engine import forward_selection
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone
from latenthive.protocols.generation import Prompt

pytest.importorskip("triton")
from latenthive.actors.engine import fused_forward, triton_kernels

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="torch finds no GPU")
MODELS = {
    "qwen3-yarn": VARIANTS["qwen3-yarn"],
    "llama-biases": VARIANTS["llama-biases"],
    "three-query-heads-per-kv-head": ("llama", {"hidden_size": 96, "num_attention_heads": 6}),
}


@pytest.mark.parametrize("variant", MODELS)
def test_fused_forward_matches_transformers(tmp_path, variant, monkeypatch):
    family, overrides = MODELS[variant]
    name = save_tiny_model(tmp_path, family, **overrides)
    model = load_backbone(ModelSettings(name=name, device="cpu"))
    engine = start_engine(name, device=DEVICE, kv_memory_mb=1, fused_kernels=False)
    engine._network.kv_cache.fill_(torch.nan)  # No kernel may read a slot that was never written.
    engine._forward = fused_forward.FusedForward(engine._network)
    monkeypatch.setattr(triton_kernels, "MAX_KEY_SPLITS", 4)
    system, latents = make_random_ids(70, 0), make_random_latents(0, width=model.config.hidden_size)
    prompts = [Prompt(system, latents, 60), Prompt(system + make_random_ids(9, 1)), Prompt((7,))]
    plain_engine = start_engine(name, device=DEVICE, kv_memory_mb=1, fused_kernels=False)
    (completion,) = run_requests(plain_engine, [(prompts[0], make_fixed_length_sampling(3, temperature=1.0))])
    prompts[0] = attach_draft(prompts[0], completion.reply_ids)
    requests = [
        (prompt, make_fixed_length_sampling(3, temperature=1.0, seed=seed)) for seed, prompt in enumerate(prompts)
    ]
    assert (
        max(
            compute_logprob_gap(model, completion) for completion in run_requests(engine, requests, arrivals_per_step=2)
        )
        < 1e-4
    )


@pytest.mark.parametrize("fault", [None, "wrong result", "exception"])
def test_startup_check_falls_back_to_the_plain_path_with_a_warning(llama, fault, monkeypatch):
    def raise_compiler_error(*_):
        raise RuntimeError("Failed to find C compiler")

    if DEVICE == "cpu":
        monkeypatch.setattr(fused_forward.FusedForward, "capture_graphs", lambda *_: None)
        monkeypatch.setattr(triton_kernels, "MAX_KEY_SPLITS", 2)
    if fault:
        replacement = raise_compiler_error if fault == "exception" else lambda gate_up: gate_up.chunk(2, 1)[0].clone()
        monkeypatch.setattr(triton_kernels, "multiply_gated", replacement)
    network = start_engine(llama, device=DEVICE, kv_memory_mb=1, fused_kernels=False)._network
    forward, warning = forward_selection.select_forward(network, make_random_ids(12, 0), max_batch=4)
    assert (forward == network.forward) == bool(fault) == bool(warning)
    assert {None: "", "wrong result": "relative error", "exception": "C compiler)"}[fault] in warning


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_within_the_shared_memory_of_small_cards(capability):
    script = Path(__file__).parents[1] / "compile_kernels.py"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    shared_bytes = json.loads(subprocess.check_output([sys.executable, script, str(capability)], env=environment))
    assert len(shared_bytes) == 6
    assert max(byte_count for _, byte_count in shared_bytes) <= (99 if capability == 80 else 227) << 10
