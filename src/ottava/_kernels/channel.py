"""How one group of warps hands slots of shared memory to another, in Gluon."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Starts a TMA load into shared memory. Triton 3.9 has only the first name, and 3.6 only the second.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


class Channel(NamedTuple):
    """A barrier for each slot of a buffer, in each direction. A writer starts at phase 1, which is already over."""

    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def open_channel(SLOTS: gl.constexpr, READERS: gl.constexpr) -> Channel:
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(emptied.index(slot), count=READERS)
    return Channel(filled, emptied)
