"""Start a kernel while the one before it ends. In decoding, kernels are so short that the gaps between them count.

The launcher lets a kernel start early if its argument `EARLY` is true. Until such a kernel has called `await_previous`,
it may prefetch, but not read or write.
"""

import triton
import triton.language as tl

_LINE_BYTES, _LINES_AHEAD = tl.constexpr(128), tl.constexpr(4)  # More lines gain nothing, and 16 cost time.


@triton.jit
def _signal(INSTRUCTION: tl.constexpr) -> None:
    tl.inline_asm_elementwise(INSTRUCTION, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def await_previous(EARLY: tl.constexpr) -> None:
    if EARLY:
        _signal("griddepcontrol.wait;")


@triton.jit
def admit_next(EARLY: tl.constexpr) -> None:
    """Without this, the next kernel starts as the last programs end. Only the shortest kernels gain by it."""
    if EARLY:
        _signal("griddepcontrol.launch_dependents;")


@triton.jit
def prefetch_rows(starts: tl.tensor, length: tl.tensor) -> None:
    """Fetch the first bytes of each row into L2, where a late write by the kernel before still reaches them."""
    LINE: tl.constexpr = _LINE_BYTES * 8 // starts.dtype.element_ty.primitive_bitwidth
    lines = starts[:, None] + tl.minimum(tl.arange(0, _LINES_AHEAD) * LINE, length - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
