"""The parts of Transformer Engine that Ottava lacks, and what to use in place of each."""

import functools
from typing import Any, NoReturn

_DISPATCH = "collectives for experts", "Call torch.distributed.all_to_all_single around Experts or GroupedLinear"
_CUSTOM = "custom recipes or quantizers", "Use DelayedScaling, Float8CurrentScaling or Float8BlockScaling"
_TENSORS = "public quantized tensors", "Modules take and return plain tensors; quantized_model_init gives FP8 weights"
_OVERLAP = "userbuffers", "Leave the call out: the ub_* arguments need no set-up"
_OFFLOAD = "older form of CPU offloading", "Use get_cpu_offload_context"
_MASTERS = "way to train FP8 weights in a trainer's own buffers", "In Megatron, turn fp8_param off"
_ONNX = "ONNX export", "Load export_state_dict(model) into a PyTorch model, and export that"
_ATTENTION = "linear attention or fused MLA", "Use DotProductAttention, or another library for these layers"
_OPTIMIZERS = "Newton-Schulz iteration", "Use torch.optim.Muon"
_INTERLEAVED = "gated weights in interleaved blocks", "Keep the two halves one after the other"
_BALANCING = "other order of tokens in context parallelism", "Give rank r the chunk r and the r-th from the end"
_NATIVE = "C++ extension", "Use the modules, such as Linear"
_JAX = "JAX API", "Use its PyTorch API, or NVIDIA's Transformer Engine"
_DEBUG = "debug API", "Use report and monitor"


def _each(lack: tuple[str, str], names: str) -> dict[str, tuple[str, str]]:
    return dict.fromkeys(names.split(), lack)


RECIPES = _each(_CUSTOM, "CustomRecipe QParams")
TOP_LEVEL = (
    _each(_TENSORS, "MXFP8Tensor MXFP8TensorStorage NVFP4Tensor NVFP4TensorStorage")
    | _each(_CUSTOM, "MXFP8Quantizer NVFP4Quantizer")
    | _each(_CUSTOM, "Quantizer Float8Quantizer Float8CurrentScalingQuantizer Float8BlockQuantizer")
    | _each(_TENSORS, "DType QuantizedTensorStorage Float8Tensor Float8TensorStorage")
    | _each(_TENSORS, "Float8BlockwiseQTensor Float8BlockwiseQTensorStorage")
    | _each(_TENSORS, "HybridQuantizedTensor HybridQuantizedTensorStorage IdentityTensor IdentityTensorStorage")
    | _each(_TENSORS, "prepare_for_saving restore_from_saved restore_from_func_ctx")
    | _each(_CUSTOM, "HybridQuantizer IdentityQuantizer QuantizerRole QuantizerRequest DelayedScalingRequest")
    | _each(_INTERLEAVED, "interleave_glu_tensor deinterleave_glu_tensor")
    | _each(_BALANCING, "CPLoadBalancingStrategy")
    | _each(_OVERLAP, "initialize_ub destroy_ub UserBufferQuantizationMode")
    | _each(_ONNX, "onnx_export")
    | _each(_ATTENTION, "GatedDeltaNetAttention GatedDeltaNet2Attention GatedDeltaProductAttention")
    | _each(_ATTENTION, "FusedMLAQUpProjFunction FusedMLAQUpProjRopeQuant")
    | _each(_OPTIMIZERS, "newton_schulz newton_schulz_tp CusolverMpCtx")
)
NAMES = RECIPES | TOP_LEVEL | _each(_MASTERS, "replace_raw_data")
MODULES = (
    _each(_DISPATCH, "ep")
    | _each(_OFFLOAD, "cpu_offload_v1")
    | _each(_ONNX, "export")
    | _each(_CUSTOM, "custom_recipes")
    | _each(_NATIVE, "cpp_extensions constants")
    | _each(_JAX, "jax")
    | _each(_DEBUG, "debug")
)


def explain(name: str) -> str:
    feature, advice = (NAMES | MODULES)[name]
    return f"Ottava does not support {name}: it has no {feature}. {advice}"


class _Absent(type):
    """Scripts import such a name, subclass it or pass it to `isinstance` on paths that never use it."""

    _message: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(cls._message)

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(cls._message)


@functools.cache
def placeholder(name: str) -> type:
    """What stands for an absent class or function. Calling it raises."""
    message = explain(name)
    return _Absent(name, (), {"_message": message, "__doc__": message, "__module__": __name__})


def __getattr__(name: str) -> type:
    """Pickle looks for a placeholder here."""
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return placeholder(name)
