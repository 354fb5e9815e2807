"""Train transformers in FP8, with the API of NVIDIA Transformer Engine: `import ottava as te`."""

from ottava import recipe
from ottava._availability import (
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from ottava._device import FallbackWarning
from ottava._graphs import make_graphed_callables
from ottava._nn.attention import DotProductAttention
from ottava._nn.linear import LayerNormLinear, Linear
from ottava._nn.mlp import LayerNormMLP
from ottava._nn.multihead import MultiheadAttention
from ottava._nn.norm import LayerNorm, RMSNorm
from ottava._nn.rotary import RotaryPositionEmbedding
from ottava._nn.transformer import TransformerLayer
from ottava._scaling.region import autocast, fp8_autocast, get_default_recipe
from ottava._version import __version__

__all__ = [
    "DotProductAttention",
    "FallbackWarning",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "__version__",
    "autocast",
    "fp8_autocast",
    "get_default_recipe",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "make_graphed_callables",
    "recipe",
]
