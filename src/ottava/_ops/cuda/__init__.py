"""The `Ops` on an NVIDIA GPU. Each function allocates its outputs, picks a kernel and its tiles, and launches it."""

from ottava._ops.cuda.elementwise import activate, activate_backward, cast, sum_partials
from ottava._ops.cuda.gemm import gemm, gemm_activate, gemm_activate_backward, gemm_into
from ottava._ops.cuda.heads import merge_heads, split_heads
from ottava._ops.cuda.loss import cross_entropy
from ottava._ops.cuda.norm import normalize, normalize_backward, renormalize, renormalize_and_sum
from ottava._ops.cuda.qk import prepare_qk, prepare_qk_backward
from ottava._ops.cuda.scales import update_scales
from ottava._ops.cuda.weights import cast_stacked, join_stored, transpose, widen
from ottava._runtime.replay.recording import one_step, replay

__all__ = [
    "activate",
    "activate_backward",
    "cast",
    "cast_stacked",
    "cross_entropy",
    "gemm",
    "gemm_activate",
    "gemm_activate_backward",
    "gemm_into",
    "join_stored",
    "merge_heads",
    "normalize",
    "normalize_backward",
    "one_step",
    "prepare_qk",
    "prepare_qk_backward",
    "renormalize",
    "renormalize_and_sum",
    "replay",
    "split_heads",
    "sum_partials",
    "transpose",
    "update_scales",
    "widen",
]
