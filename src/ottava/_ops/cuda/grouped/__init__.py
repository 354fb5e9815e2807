"""The `GroupedOps` on an NVIDIA GPU."""

from ottava._ops.cuda.grouped.gemms import gemm, wgrad, wgrad_into
from ottava._ops.cuda.grouped.rows import activate, activate_backward, cast_groups, combine, gather, row_dots

__all__ = [
    "activate",
    "activate_backward",
    "cast_groups",
    "combine",
    "gather",
    "gemm",
    "row_dots",
    "wgrad",
    "wgrad_into",
]
