"""The `GroupedOps` on an NVIDIA GPU."""

from ottava._ops.cuda.grouped.gemms import gemm, wgrad, wgrad_into
from ottava._ops.cuda.grouped.routing import combine, invert, lay_out, reorder, row_dots, take
from ottava._ops.cuda.grouped.rows import activate, activate_backward, cast_groups, gather
from ottava._runtime.replay.recording import replay

__all__ = [
    "activate",
    "activate_backward",
    "cast_groups",
    "combine",
    "gather",
    "gemm",
    "invert",
    "lay_out",
    "reorder",
    "replay",
    "row_dots",
    "take",
    "wgrad",
    "wgrad_into",
]
