"""The `Ops` in plain PyTorch. They define what the kernels compute, and run wherever the kernels cannot."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from ottava._ops.reference.gemm import (
    activate,
    activate_backward,
    gemm,
    gemm_activate,
    gemm_activate_backward,
    gemm_into,
)
from ottava._ops.reference.heads import merge_heads, split_heads
from ottava._ops.reference.loss import cross_entropy
from ottava._ops.reference.norm import normalize, normalize_backward, renormalize, renormalize_and_sum
from ottava._ops.reference.qk import prepare_qk, prepare_qk_backward
from ottava._ops.reference.quantize import cast, sum_partials
from ottava._ops.reference.scales import update_scales
from ottava._ops.reference.weights import cast_stacked, join_stored, transpose, widen
from ottava._runtime.replay import PassResult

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


def replay(
    run: Callable[[], PassResult],
    key: Hashable,
    inputs: Sequence[Tensor],
    fixed: Sequence[Tensor | None],
    bundle: bool,
    small: bool = True,
) -> PassResult:
    """Returns `run()`. Plain PyTorch is never recorded."""
    return run()


def one_step(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)
