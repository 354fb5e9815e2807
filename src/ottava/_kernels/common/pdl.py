"""Programmatic dependent launch (PDL): a kernel starts while those before it still run.

In decoding, kernels are so short that memory would idle between them. Until a kernel has called `pdl_wait`, it may
prefetch, but not read or write. `gemm/streamed.py` has the one exception. A kernel's argument `PDL` is one of:

    None                    It starts when the kernel before it has ended.
    "trigger_before_wait"   It reads next to nothing, so it lets the next kernel start at once, and prefetch meanwhile.
    "trigger_after_wait"    It streams from memory, so it lets the next kernel start only once its own turn has come.
                            The launcher gives each SM an even share of its programs.
"""

import triton
import triton.language as tl

_WAIT, _TRIGGER = tl.constexpr("griddepcontrol.wait;"), tl.constexpr("griddepcontrol.launch_dependents;")
# Triton gives a short vector to every warp, so only the first threads act on theirs.
_PREFETCH = tl.constexpr(
    "{ .reg .pred own; .reg .u32 thread; mov.u32 thread, %tid.x; setp.lt.u32 own, thread, $3; "
    "@own cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def _signal(INSTRUCTIONS: tl.constexpr) -> None:
    """Runs PTX that has no operands. Triton's own `gdc_wait` does not run in its interpreter."""
    tl.inline_asm_elementwise(INSTRUCTIONS, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Waits until the kernels before this one have ended, and lets the next one start."""
    if PDL == "trigger_before_wait":
        _signal(_TRIGGER)
        _signal(_WAIT)
    elif PDL == "trigger_after_wait":
        _signal(_WAIT)
        _signal(_TRIGGER)


@triton.jit
def prefetch_rows(starts: tl.tensor, length: tl.tensor, wanted: tl.tensor) -> None:
    """Fetches `length` elements of up to 32 rows into L2, where late writes by the kernel before still reach them."""
    address = starts.to(tl.int64)
    size = (address % 16).to(tl.int32) + length * (starts.dtype.element_ty.primitive_bitwidth // 8)
    operands = [address // 16 * 16, tl.cdiv(size, 16) * 16, tl.where(wanted & (length > 0), starts.shape[0], 0)]
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_once(vector: tl.tensor, length: tl.tensor) -> None:
    """Prefetches a vector that every program reads, from the first program alone.

    Prefetches of one line queue up, so one from each program would cost microseconds.
    """
    prefetch_rows(vector + tl.arange(0, 1), length, tl.program_id(0) == 0)
