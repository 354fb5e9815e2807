"""Trains transformers in FP8, with the API of NVIDIA Transformer Engine: `import ottava as te`."""

import sys as _sys
import typing as _typing

from ottava import compat, recipe
from ottava._convert import convert, gather_in_fp8
from ottava._core import legacy as _legacy
from ottava._core.fallback import FallbackWarning
from ottava._core.version import __version__
from ottava._graphs import make_graphed_callables
from ottava._io.checkpoints import declare_recipe, export_state_dict, load_checkpoint
from ottava._nn.attention import DotProductAttention
from ottava._nn.checkpoint import checkpoint
from ottava._nn.inference import InferenceParams
from ottava._nn.linear import LayerNormLinear, Linear
from ottava._nn.loss import linear_cross_entropy, parallel_cross_entropy
from ottava._nn.mlp import LayerNormMLP
from ottava._nn.moe.experts import Experts
from ottava._nn.moe.grouped_linear import Fp8Padding, Fp8Unpadding, GroupedLinear
from ottava._nn.moe.permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from ottava._nn.multihead import MultiheadAttention
from ottava._nn.norm import LayerNorm, RMSNorm
from ottava._nn.offload import ManualOffloadSynchronizer, get_cpu_offload_context, mark_not_offload
from ottava._nn.rng import CudaRNGStatesTracker
from ottava._nn.rotary import RotaryPositionEmbedding, apply_fused_qkv_rotary_pos_emb, apply_rotary_pos_emb
from ottava._nn.transformer import TransformerLayer
from ottava._report import monitor, report
from ottava._runtime.availability import (
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from ottava._scaling.model_init import fp8_model_init, quantized_model_init
from ottava._scaling.region import autocast, fp8_autocast, get_default_recipe
from ottava.compat import _importer

__all__ = [
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "Experts",
    "FallbackWarning",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "ManualOffloadSynchronizer",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "__version__",
    "apply_fused_qkv_rotary_pos_emb",
    "apply_rotary_pos_emb",
    "autocast",
    "checkpoint",
    "compat",
    "convert",
    "declare_recipe",
    "export_state_dict",
    "fp8_autocast",
    "fp8_model_init",
    "gather_in_fp8",
    "get_cpu_offload_context",
    "get_default_recipe",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "linear_cross_entropy",
    "load_checkpoint",
    "make_graphed_callables",
    "mark_not_offload",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "monitor",
    "parallel_cross_entropy",
    "quantized_model_init",
    "recipe",
    "report",
]

_legacy.install()
_importer.serve_as_ottava(_sys.modules[__name__])

if not _typing.TYPE_CHECKING:  # A type checker would take every misspelt name for one of these.

    def __getattr__(name: str) -> object:
        """Transformer Engine's submodules, such as `fp8`, and placeholders for what Ottava lacks."""
        return _importer.attribute(_sys.modules[__name__], __name__, name)
