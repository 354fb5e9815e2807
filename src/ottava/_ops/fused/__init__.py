"""Every operation on the GPU. Each has the signature and the meaning of its twin."""

from ottava._ops.fused.gemm import gemm, gemm_activate, gemm_activate_backward
from ottava._ops.fused.heads import merge_heads, split_heads
from ottava._ops.fused.norm import normalize, normalize_backward, renormalize, renormalize_and_sum
from ottava._ops.fused.scales import update_scales
from ottava._ops.fused.tape import repeat
from ottava._ops.fused.tiles import activate, cast, sum_partials
from ottava._ops.fused.weights import cast_stacked, transpose, widen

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
    "repeat",
    "split_heads",
    "sum_partials",
    "transpose",
    "update_scales",
    "widen",
]
