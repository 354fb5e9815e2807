"""Let a short kernel start while the one before it ends: Hopper's programmatic dependent launch.

A kernel that is launched with `Options(early=True)` must call `take_turn` before it reads or writes anything.
"""

import triton
import triton.language as tl


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    """Let the next kernel start, and wait until all earlier ones have ended."""
    if EARLY:
        text: tl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(text, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def read_ahead(pointers: tl.tensor, size: tl.tensor) -> None:
    """Bring `size` bytes at each pointer into the L2 cache. That is coherent, so it may come before `take_turn`."""
    text: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(text, "=r,l,r", [pointers.to(tl.int64), size], tl.int32, is_pure=False, pack=1)
