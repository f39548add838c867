"""The engine's section of the config."""

from pydantic import Field

from ...protocols.settings import Settings


class EngineSettings(Settings):
    int8: bool = False
    """Multiply in 8-bit integers, on an x86 CPU. Faster, but no longer the exact model."""
    kv_memory_mb: float | None = Field(default=None, gt=0, le=1 << 20)
    """The KV cache size limit; requests past it wait. Unset: 1,536 on a CPU, 40% of a GPU's free memory."""
    max_batch: int = Field(default=256, ge=1, le=4096)
    """The maximum number of requests that are decoded at once."""
    max_prompt_tokens: int = Field(default=32768, ge=1, le=1 << 20)
    """Longer prompts are rejected, as are those that exceed the model's context length."""
    fused_kernels: bool = True
    """On a GPU, whether to use the Triton kernels and CUDA graphs. False uses torch's own operators."""
