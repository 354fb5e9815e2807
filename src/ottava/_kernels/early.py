"""Start a kernel while those before it run. In decoding, kernels are so short that memory would idle between them.

Until a kernel has called `await_previous`, it may prefetch, but not read or write. `streamed_gemm.py` has the one
exception. A kernel's argument `EARLY` is one of:

    None      It starts when the kernel before it has ended.
    "brief"   It reads next to nothing. So it lets the next kernel start at once, to prefetch while it runs.
    "long"    It streams from memory. It lets the next kernel start once its own turn has come, and the launcher gives
              each processor an even share of its programs.
"""

import triton
import triton.language as tl

_WAIT, _ADMIT = tl.constexpr("griddepcontrol.wait;"), tl.constexpr("griddepcontrol.launch_dependents;")
# Triton gives a short vector to every warp, so only the first threads act on theirs.
_PREFETCH = tl.constexpr(
    "{ .reg .pred own; .reg .u32 thread; mov.u32 thread, %tid.x; setp.lt.u32 own, thread, $3; "
    "@own cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def _signal(INSTRUCTIONS: tl.constexpr) -> None:
    """Triton's own `gdc_wait` does not run in its interpreter."""
    tl.inline_asm_elementwise(INSTRUCTIONS, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def await_previous(EARLY: tl.constexpr) -> None:
    if EARLY == "brief":
        _signal(_ADMIT)
        _signal(_WAIT)
    elif EARLY == "long":
        _signal(_WAIT)
        _signal(_ADMIT)


@triton.jit
def prefetch_rows(starts: tl.tensor, length: tl.tensor, wanted: tl.tensor) -> None:
    """Fetch `length` elements of up to 32 rows into L2, where a late write by the kernel before still reaches them."""
    address = starts.to(tl.int64)
    size = (address % 16).to(tl.int32) + length * (starts.dtype.element_ty.primitive_bitwidth // 8)
    operands = [address // 16 * 16, tl.cdiv(size, 16) * 16, tl.where(wanted & (length > 0), starts.shape[0], 0)]
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_once(vector: tl.tensor, length: tl.tensor) -> None:
    """For what every program reads. Prefetches of one line queue up, so that one from each would cost microseconds."""
    prefetch_rows(vector + tl.arange(0, 1), length, tl.program_id(0) == 0)
