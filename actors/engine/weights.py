"""Reads a Llama, Qwen2 or Qwen3 model into the one layout that the engine runs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...memory_hierarchy.models.linear import Linear, PackedLinear
from ...protocols.errors import InputError
from .int8 import Int8Linear, rotate_channels
from .kernels import HeadLayout

FAMILIES = ("llama", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""The RoPE types whose frequencies do not depend on the sequence length."""


def check_model_supported(name: str, config: Any) -> None:
    """Raises InputError if `config` uses a feature that the engine does not implement."""
    rope = getattr(config, "rope_parameters", None) or {}
    if config.model_type not in FAMILIES:
        feature = f"the {config.model_type} architecture"
    elif set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        feature = "sliding-window attention"
    elif rope.get("rope_type") not in ROPE_TYPES:
        feature = f"{rope.get('rope_type')} rope scaling"
    elif rope.get("partial_rotary_factor", 1) != 1:
        feature = "partial rotary embeddings"
    elif config.hidden_act != "silu":
        feature = f"the {config.hidden_act} activation"
    elif getattr(config, "quantization_config", None):
        feature = "quantized weights"
    else:
        return
    raise InputError(
        f"The engine cannot serve {name}, which uses {feature}. Set model.name to a plain Llama, Qwen2 or Qwen3 model."
    )


@dataclass(frozen=True, slots=True)
class ScaledLinear:
    """A projection with the scale of the preceding norm. Folded in, the weight would no longer fit 16 bits."""

    input_scale: Tensor
    linear: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x * self.input_scale)


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: Linear
    qk_scale: Tensor | None
    """Qwen3 normalises each query and key head, then scales it by this."""
    output: Linear
    gate_up: Linear
    down: Linear


class Weights:
    """Projections are fused, and each norm's weight is applied by the projection that follows it.

    In int8 the residual stream is also rotated. That changes no result, as a norm without a weight commutes with a
    rotation, but it spreads the few outlier channels that would otherwise dominate the quantization range.
    """

    def __init__(self, model: Any, int8: bool) -> None:
        config, decoder = model.config, model.model
        self._int8 = int8
        self.embeddings: Tensor = decoder.embed_tokens.weight.data
        self.heads = HeadLayout(
            config.num_attention_heads, config.num_key_value_heads, decoder.layers[0].self_attn.head_dim
        )
        self.norm_epsilon: float = config.rms_norm_eps
        self.frequencies: Tensor = decoder.rotary_emb.inv_freq.float()
        self.rope_scale: float = decoder.rotary_emb.attention_scaling
        self.layer_parameter_count = sum(p.numel() for p in decoder.layers[0].parameters() if p.ndim == 2)
        self.layers: list[Layer] = []
        while decoder.layers:  # One at a time, so that the model is never in memory twice.
            self.layers.append(self._convert_layer(decoder.layers.pop(0)))
        self.head = self._build_input_projection(*_get_weight_and_bias(model.lm_head), decoder.norm)

    def to_residual_stream(self, embeddings: Tensor) -> Tensor:
        return rotate_channels(embeddings) if self._int8 else embeddings

    def _convert_layer(self, layer: Any) -> Layer:
        attention, mlp, size = layer.self_attn, layer.mlp, self.heads.size
        # RoPE rotates channel i with channel i + size / 2. Made adjacent, they form one complex number.
        channel_order = torch.arange(size, device=self.embeddings.device).view(2, -1).t().flatten()

        def interleave_channels(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (-1, size))[:, channel_order].flatten(0, 1)

        qkv = [
            torch.cat((interleave_channels(q), interleave_channels(k), v))
            for q, k, v in zip(
                *map(_get_weight_and_bias, (attention.q_proj, attention.k_proj, attention.v_proj)), strict=True
            )
        ]
        gate_up = [
            torch.cat(tensor_pair)
            for tensor_pair in zip(_get_weight_and_bias(mlp.gate_proj), _get_weight_and_bias(mlp.up_proj), strict=True)
        ]
        qk_scale = None
        if hasattr(attention, "q_norm"):
            scales = [attention.q_norm.weight] * self.heads.query_count + [
                attention.k_norm.weight
            ] * self.heads.kv_count
            qk_scale = torch.stack(scales)[:, channel_order].float()
        return Layer(
            qkv=self._build_input_projection(qkv[0], qkv[1], layer.input_layernorm),
            qk_scale=qk_scale,
            output=self._build_output_projection(*_get_weight_and_bias(attention.o_proj)),
            gate_up=self._build_input_projection(gate_up[0], gate_up[1], layer.post_attention_layernorm),
            down=self._build_output_projection(*_get_weight_and_bias(mlp.down_proj), has_outliers=True),
        )

    def _build_input_projection(self, weight: Tensor, bias: Tensor, norm: Any) -> Linear:
        """A projection from the normalised residual stream."""
        scale = norm.weight.data
        if self._int8:
            return Int8Linear(rotate_channels(weight * scale), _drop_zero_bias(bias))
        return ScaledLinear(scale, self._build_float_linear(weight, bias))

    def _build_output_projection(self, weight: Tensor, bias: Tensor, has_outliers: bool = False) -> Linear:
        """A projection into the residual stream."""
        if self._int8:
            return Int8Linear(
                rotate_channels(weight.t()).t(), _drop_zero_bias(rotate_channels(bias)), spread_input=has_outliers
            )
        return self._build_float_linear(weight, bias)

    def _build_float_linear(self, weight: Tensor, bias: Tensor) -> Linear:
        return PackedLinear(weight.to(self.embeddings.dtype), _drop_zero_bias(bias.to(self.embeddings.dtype)))


def _get_weight_and_bias(linear: Any) -> tuple[Tensor, Tensor]:
    weight = linear.weight.float()
    return weight, weight.new_zeros(len(weight)) if linear.bias is None else linear.bias.float()


def _drop_zero_bias(bias: Tensor) -> Tensor | None:
    return bias if bias.any() else None
