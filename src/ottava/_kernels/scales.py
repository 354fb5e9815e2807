"""Updates the delayed scales of any number of modules in one launch."""

import triton.language as tl

from ottava._core.specs import ScaleUpdate
from ottava._kernels.common.amax import scale_for
from ottava._runtime.launch import Kernel


@Kernel
def update_scales_kernel(table: tl.tensor, before: tl.tensor, update: ScaleUpdate, CHUNK: tl.constexpr) -> None:
    """Rolls each slot's amax history and computes its next scale.

    A program takes one row of `table`: the addresses of a slot's scale and history, and the history's stride and
    length.
    """
    entry = table + 4 * tl.program_id(0)
    scale = tl.load(entry).to(tl.pointer_type(tl.float32))
    history = tl.load(entry + 1).to(tl.pointer_type(tl.float32))
    stride, length = tl.load(entry + 2), tl.load(entry + 3).to(tl.int32)
    tl.store(before + tl.program_id(0), tl.load(scale))
    newest = tl.load(history)
    if newest > 0:
        amax = newest
        for start in range(1, length, CHUNK):
            rows = start + tl.arange(0, CHUNK)
            if not update.most_recent:
                past = tl.load(history + rows * stride, rows < length, other=0.0)
                amax = tl.maximum(amax, tl.max(tl.where(past < float("inf"), past, 0.0)))
            following = tl.load(history + (rows + 1) * stride, rows + 1 < length, other=newest)
            tl.debug_barrier()  # Every thread has read before any overwrites.
            tl.store(history + rows * stride, following, rows < length)
        tl.debug_barrier()
        tl.store(history, 0.0)
        if amax < float("inf"):
            tl.store(scale, scale_for(amax, update.limit, False))
