"""Transformer Engine's submodules, and the names that each has here."""

from ottava._nn import fusible, optimizers
from ottava._nn.moe import router

# The submodules whose names are their own, and not those of `ottava`.
SOURCES = {"ops": fusible, "optimizers": optimizers, "router": router}

_CHECKS = "check_fp8_support check_fp8_block_scaling_support check_mxfp8_support check_nvfp4_support"
_RECIPES = (
    "Recipe Format DelayedScaling Float8CurrentScaling Float8BlockScaling MXFP8BlockScaling NVFP4BlockScaling "
    "CustomRecipe"
)
_FP8 = f"{_CHECKS} {_RECIPES} FP8GlobalStateManager get_default_fp8_recipe fp8_autocast fp8_model_init"
_AVAILABLE = "is_fp8_available is_fp8_block_scaling_available is_mxfp8_available is_nvfp4_available"
_USERBUFFERS = "initialize_ub destroy_ub UserBufferQuantizationMode"
_QUANTIZED = "QuantizedTensor QuantizedTensorStorage Quantizer"
_FLOAT8 = "Float8Tensor Float8Quantizer Float8CurrentScalingQuantizer"

_PYTORCH = {
    "attention": "DotProductAttention MultiheadAttention InferenceParams RotaryPositionEmbedding",
    "attention.dot_product_attention": "DotProductAttention",
    "attention.inference": "InferenceParams",
    "attention.multi_head_attention": "MultiheadAttention",
    "attention.rope": "RotaryPositionEmbedding apply_rotary_pos_emb apply_fused_qkv_rotary_pos_emb",
    "cpu_offload": "get_cpu_offload_context mark_not_offload ManualOffloadSynchronizer",
    "cross_entropy": "parallel_cross_entropy",
    "distributed": "checkpoint CudaRNGStatesTracker activation_recompute_forward prepare_te_modules_for_fsdp",
    "float8_tensor": "Float8Tensor",
    "fp8": f"{_FP8} quantized_model_init",
    "graph": "make_graphed_callables",
    "module": "Linear LayerNorm RMSNorm LayerNormLinear LayerNormMLP GroupedLinear Fp8Padding Fp8Unpadding "
    + _USERBUFFERS,
    "module.base": f"TransformerEngineBaseModule {_USERBUFFERS}",
    "module.fp8_padding": "Fp8Padding",
    "module.fp8_unpadding": "Fp8Unpadding",
    "module.grouped_linear": "GroupedLinear",
    "module.layernorm": "LayerNorm",
    "module.layernorm_linear": "LayerNormLinear",
    "module.layernorm_mlp": "LayerNormMLP",
    "module.linear": "Linear",
    "module.rmsnorm": "RMSNorm",
    "ops": " ".join(fusible.__all__),
    "optimizers": " ".join(optimizers.__all__),
    "permutation": "moe_permute moe_permute_with_probs moe_permute_and_pad_with_probs moe_unpermute "
    "moe_sort_chunks_by_index moe_sort_chunks_by_index_with_probs",
    "quantization": f"{_FP8} {_AVAILABLE} autocast quantized_model_init get_default_recipe",
    "quantized_tensor": _QUANTIZED,
    "router": " ".join(router.__all__),
    "tensor": f"{_QUANTIZED} {_FLOAT8} Float8BlockwiseQTensor MXFP8Tensor NVFP4Tensor",
    "tensor.float8_blockwise_tensor": "Float8BlockwiseQTensor Float8BlockQuantizer",
    "tensor.float8_tensor": _FLOAT8,
    "tensor.mxfp8_tensor": "MXFP8Tensor MXFP8Quantizer",
    "tensor.nvfp4_tensor": "NVFP4Tensor NVFP4Quantizer",
    "tensor.utils": "replace_raw_data",
    "transformer": "TransformerLayer",
    "utils": "get_device_compute_capability get_cudnn_version is_bf16_available is_bf16_compatible "
    "init_method_normal scaled_init_method_normal",
}
_COMMON = {"common": "", "common.recipe": f"{_RECIPES} MMParams QParams _FormatHelper"}

# `ottava` takes the place of `transformer_engine.pytorch`, and has `common` as well.
SUBMODULES = {
    f"{package}.{path}": tuple(names.split())
    for package, table in [
        ("ottava", _PYTORCH | _COMMON),
        ("transformer_engine", _COMMON | {"pytorch": ""}),
        ("transformer_engine.pytorch", _PYTORCH),
    ]
    for path, names in table.items()
}
