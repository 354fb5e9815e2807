"""Every operation in plain PyTorch. These define what the kernels compute, and run wherever the kernels cannot."""

from ottava._ops.twins.gemm import activate, gemm, gemm_activate, gemm_activate_backward
from ottava._ops.twins.heads import merge_heads, split_heads
from ottava._ops.twins.norm import normalize, normalize_backward, renormalize, renormalize_and_sum
from ottava._ops.twins.quantize import cast, sum_partials
from ottava._ops.twins.scales import update_scales
from ottava._ops.twins.weights import cast_stacked, transpose, widen

__all__ = [
    "activate",
    "cast",
    "cast_stacked",
    "gemm",
    "gemm_activate",
    "gemm_activate_backward",
    "merge_heads",
    "normalize",
    "normalize_backward",
    "renormalize",
    "renormalize_and_sum",
    "split_heads",
    "sum_partials",
    "transpose",
    "update_scales",
    "widen",
]
