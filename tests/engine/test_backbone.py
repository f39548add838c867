"""Loading the frozen model."""

import shutil
import socket
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from tiny_models import save_tiny_model

from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone, load_tokenizer
from latenthive.memory_hierarchy.models.embedding import Embedder
from latenthive.protocols.errors import InputError


def test_load_backbone_freezes_weights_and_truncates_layers(llama):
    full_model, truncated_model = (load_backbone(ModelSettings(name=llama), layers) for layers in (None, 1))
    assert (len(full_model.model.layers), len(truncated_model.model.layers), truncated_model.training) == (2, 1, False)
    assert all(
        torch.equal(p, full_model.get_parameter(name)) and not p.requires_grad
        for name, p in truncated_model.named_parameters()
    )


def test_load_backbone_rejects_missing_corrupt_or_pickled_weights(tmp_path):
    with pytest.raises(InputError, match="no model in"):
        load_backbone(ModelSettings(name=str(tmp_path / "absent")))
    settings = ModelSettings(name=save_tiny_model(tmp_path))
    state, weights_path = load_backbone(settings).state_dict(), Path(tmp_path, "model.safetensors")
    torch.save(state, tmp_path / "pytorch_model.bin")
    weights_path.unlink()
    with pytest.raises(InputError, match="safetensors"):
        load_backbone(settings)
    weights_path.write_bytes(b"cut short")
    with pytest.raises(InputError, match="Cannot load"):
        load_backbone(settings)


def test_load_tokenizer_rejects_missing_tokenizer_files(tmp_path):
    name = save_tiny_model(tmp_path, "qwen2")
    for file in [*tmp_path.glob("tokenizer*"), *tmp_path.glob("chat_template*")]:
        file.unlink()
    with pytest.raises(InputError, match="tokenizer files are missing"):
        load_tokenizer(name)


def test_cached_models_load_without_a_connection(tiny_model, tiny_embedder, tmp_path, monkeypatch):
    for name, directory in (("model", tiny_model), ("embedder", tiny_embedder)):
        repository = tmp_path / f"models--tiny--{name}"
        shutil.copytree(directory, repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"It looked up {host}."))
    assert len(load_tokenizer("tiny/model")) <= load_backbone(ModelSettings(name="tiny/model")).config.vocab_size
    assert Embedder("tiny/embedder", "cpu").dimensions
