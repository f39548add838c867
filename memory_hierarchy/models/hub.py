"""Options for loading models by their hub names."""

from typing import Any

from huggingface_hub import constants

_MAX_TIMEOUT_SECONDS = 86_400

# The hub's client raises OverflowError on a new connection if HF_HUB_ETAG_TIMEOUT exceeds poll's limit of 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
# Otherwise it contacts the hub to build its user agent, even for a model that is cached.
constants.HF_HUB_DISABLE_TELEMETRY = True


def make_model_options() -> dict[str, Any]:
    """Arguments of `AutoModel.from_pretrained`, which asks the hub for an adapter even with `local_files_only`."""
    return {"use_safetensors": True, "adapter_kwargs": {"local_files_only": True}}
