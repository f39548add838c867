"""The name, device and dtype of the frozen model."""

from typing import Literal

from pydantic import Field

from ..protocols.settings import Settings


class ModelSettings(Settings):
    name: str = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1, max_length=4096)
    """A Llama, Qwen2 or Qwen3 chat model with safetensors weights: a name on the model hub, or a directory."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d{1,2})?)$")
    """`cpu`, `cuda` or `cuda:N`; `auto` selects CUDA when it is available."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is float32 on a CPU and bfloat16 on CUDA."""
