"""Loads the frozen language model and its tokenizer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast

from ...protocols.errors import InputError
from ..model_settings import ModelSettings
from .hub import make_model_options


def choose_device(settings: ModelSettings) -> torch.device:
    if settings.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(settings.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"model.device is {settings.device}, but torch finds no such GPU. Set model.device=auto.")
    return device


def choose_dtype(settings: ModelSettings) -> torch.dtype:
    if settings.dtype == "auto":
        return torch.bfloat16 if choose_device(settings).type == "cuda" else torch.float32
    return getattr(torch, settings.dtype)


def load_config(name: str) -> Any:
    return _load_pretrained(AutoConfig.from_pretrained, name)


def load_backbone(settings: ModelSettings, layers: int | None = None) -> PreTrainedModel:
    """Loads the causal language model, frozen and in eval mode, truncated to its first `layers` layers if given."""
    device = choose_device(settings)
    config = load_config(settings.name)
    if layers is not None and layers < config.num_hidden_layers:
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    loader = partial(
        AutoModelForCausalLM.from_pretrained,
        config=config,
        dtype=choose_dtype(settings),
        output_loading_info=True,
        **make_model_options(),
    )
    load_result: Any = _load_pretrained(loader, settings.name)
    model, loading_info = load_result
    if getattr(model, "peft_config", None):
        raise _make_adapter_error(settings.name)
    if missing_keys := sorted(loading_info["missing_keys"]):  # transformers would initialize them randomly.
        raise InputError(
            f"The model {settings.name} lacks the weight {missing_keys[0]}. Set model.name to a complete checkpoint."
        )
    return model.to(device).eval().requires_grad_(False)


def load_tokenizer(name: str) -> PreTrainedTokenizerFast:
    return _load_pretrained(_read_tokenizer, name)


def _read_tokenizer(name: str, **options: bool) -> PreTrainedTokenizerFast:
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    if len(tokenizer) < 256:  # With only a Qwen config in the hub cache, transformers returns an empty tokenizer.
        raise OSError("its tokenizer files are missing.")
    return tokenizer


def _make_adapter_error(name: str) -> InputError:
    return InputError(
        f"{name} contains a PEFT adapter (adapter_config.json), which the engine cannot apply. Merge it into its base "
        "model with peft's merge_and_unload(), save the result to a new directory, and set model.name to that."
    )


def _load_pretrained[T](loader: Callable[..., T], name: str) -> T:
    """Calls `loader` on local files first, and contacts the hub only if they are missing."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    is_path = Path(name).exists() or name.startswith(("/", ".", "~"))
    if is_path and Path(name, "adapter_config.json").exists():
        raise _make_adapter_error(name)
    if is_path and not Path(name, "config.json").is_file():
        raise InputError(f"There is no model in {name}. Set model.name to a directory that contains config.json.")
    try:
        try:
            return loader(name, trust_remote_code=False, local_files_only=True)
        except OSError, ValueError:
            if is_path:
                raise
            return loader(name, trust_remote_code=False)
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"Cannot load the model {name}: {cause} "
            "Set model.name to a hub name or a directory with safetensors weights."
        ) from error
