"""The mbarriers by which producer warps hand slots of shared memory to consumer warps, in Gluon."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# These start a TMA copy into and out of shared memory. Triton 3.9 has only the first names, and 3.6 only the second.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Pipeline(NamedTuple):
    """A full and an empty barrier for each slot of a buffer. A producer starts at phase 1, which is already over."""

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def new_pipeline(SLOTS: gl.constexpr, READERS: gl.constexpr) -> Pipeline:
    """Allocates and initializes the barriers for this many slots and consumers."""
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=READERS)
    return Pipeline(full, empty)
