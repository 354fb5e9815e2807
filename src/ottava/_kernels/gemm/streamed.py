"""Hopper's GEMM of up to 16 rows with a weight that is stored in FP8, in Gluon. It keeps memory busy between kernels.

A program starts as those of the GEMM before it end, and at once streams its part of the weight into a ring in shared
memory. That is several microseconds of reading, during which the last programs finish and a norm makes the input.
The loads are paced: whatever else is read waits behind those in flight, and this kernel waits for it in turn.

Only a stored weight may be read so early. `Fp8Weight` writes its scales after its bytes, and that write waits for the
bytes to be complete.

A tile is several strips of 16 columns. One warp loads the weight, a step of one strip at a time, and one the input.
Each of the others sums one part of every step.
"""

from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ottava._core.sizes import PART, STRIP
from ottava._kernels.common.epilogue import Epilogue, apply_epilogue, load_inputs
from ottava._kernels.common.output import QuantOutput, load_scale, zero_amax
from ottava._kernels.common.pdl import pdl_wait, prefetch_rows
from ottava._kernels.common.pipeline import Pipeline, async_load, new_pipeline
from ottava._kernels.common.tile import TileCoords, widened
from ottava._runtime.launch import Kernel

_STRIP, _PART = gl.constexpr(STRIP), gl.constexpr(PART)


class Ring(NamedTuple):
    """The boxes of a matrix, on their way through shared memory. Box `turn` takes the slot `turn % SLOTS`."""

    matrix: tma.tensor_descriptor  # `[parts, rows, PART]`
    slots: gl.shared_memory_descriptor
    pipeline: Pipeline


class Job(NamedTuple):
    tokens: gl.tensor
    width: gl.tensor
    column: gl.tensor  # The tile's first.
    k_steps: gl.tensor


@gluon.jit
def _ring(matrix: tma.tensor_descriptor, SLOTS: gl.constexpr) -> Ring:
    slots = gl.allocate_shared_memory(matrix.dtype, [SLOTS] + matrix.block_shape, matrix.layout)
    return Ring(matrix, slots, new_pipeline(SLOTS, 1))


@gluon.jit
def _await(barriers: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    """Waits until this turn has passed the barrier of its slot."""
    SLOTS: gl.constexpr = barriers.shape[0]
    gl.assume(turn >= 0)
    mbarrier.wait(barriers.index(turn % SLOTS), turn // SLOTS % 2)


@gluon.jit
def _put(ring: Ring, turn: gl.tensor, step: gl.tensor, row: gl.tensor) -> None:
    """Starts the load of a box into its slot, once that is empty."""
    SLOTS: gl.constexpr = ring.slots.shape[0]
    full, corner = ring.pipeline.full.index(turn % SLOTS), [step * ring.matrix.block_shape[0], row, 0]
    if turn >= SLOTS:
        _await(ring.pipeline.empty, turn - SLOTS)
        fence_async_shared()  # A barrier alone does not order the slot's plain reads before TMA's writes.
    mbarrier.expect(full, ring.matrix.block_type.nbytes, True)
    async_load(ring.matrix, corner, full, ring.slots.index(turn % SLOTS), True)


@gluon.jit
def _take(ring: Ring, turn: gl.tensor, MMA: gl.constexpr, OPERAND: gl.constexpr) -> gl.tensor:
    """Returns a box as an MMA operand, and frees its slot.

    A thread takes 4 neighbours of either operand, so that FP8 is read a word at a time.
    """
    SLOTS: gl.constexpr = ring.slots.shape[0]
    box = ring.slots.index(turn % SLOTS)
    if OPERAND == 1:
        box = box.permute((0, 2, 1))
    _await(ring.pipeline.full, turn)
    tile = box.load(gl.DotOperandLayout(OPERAND, MMA, 4))
    mbarrier.arrive(ring.pipeline.empty.index(turn % SLOTS))
    return tile


@gluon.jit
def _load_weight(job: Job, ring: Ring, in_flight: gl.tensor, STRIPS: gl.constexpr, HALVES: gl.constexpr) -> None:
    for turn in range(job.k_steps * HALVES * STRIPS):
        if turn >= in_flight:
            _await(ring.pipeline.full, turn - in_flight)
        half, strip = turn // STRIPS % HALVES, turn % STRIPS
        _put(ring, turn, turn // (HALVES * STRIPS), half * job.width + job.column + strip * _STRIP)


@gluon.jit
def _load_input(job: Job, ring: Ring, PDL: gl.constexpr) -> None:
    pdl_wait(PDL)
    for step in range(job.k_steps):
        _put(ring, step, step, 0)


@triton.constexpr_function
def _summing_layout(parts: int, strips: int) -> Any:
    """Returns a layout for `[parts, rows, columns]` in which a thread holds every part of its sums."""
    columns = triton.next_power_of_2(strips) * STRIP
    lanes = min(32, columns)
    return gl.BlockedLayout([parts, 1, columns // lanes], [1, 32 // lanes, lanes], [1, parts, 1], [2, 1, 0])


@gluon.jit
def _tile_end(job: Job, STRIPS: gl.constexpr) -> gl.tensor:
    return gl.minimum(job.width, job.column + STRIPS * _STRIP)


@gluon.jit
def _tile_coords(job: Job, ROWS: gl.constexpr, STRIPS: gl.constexpr) -> TileCoords:
    """Returns the tile's coordinates. Their size is a power of two, so they may reach past the tile."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, _summing_layout(gl.num_warps(), STRIPS))
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = job.column + gl.arange(0, triton.next_power_of_2(STRIPS) * _STRIP, gl.SliceLayout(0, LAYOUT))
    return TileCoords(0, job.column, job.tokens, _tile_end(job, STRIPS), job.width, _STRIP, rows, columns)


@gluon.jit
def _mma_warps(
    job: Job,
    a_ring: Ring,
    b_ring: Ring,
    b_scales: gl.tensor,
    epilogue: Epilogue,
    STRIPS: gl.constexpr,
    HALVES: gl.constexpr,
    PDL: gl.constexpr,
) -> gl.tuple:
    """Returns the weight's scale, each strip's sums `[parts, columns, rows]`, and then the epilogue's inputs."""
    ROWS: gl.constexpr = a_ring.slots.shape[2]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1, 1], [1, 16, 8])
    pdl_wait(PDL)
    descale, inputs = gl.load(b_scales), load_inputs(epilogue, _tile_coords(job, ROWS, STRIPS))
    totals = (gl.zeros((gl.num_warps(), _STRIP, ROWS), gl.float32, MMA),) * (HALVES * STRIPS)
    for step in range(job.k_steps):
        x, before, totals = _take(a_ring, step, MMA, 1), totals, ()
        for strip in gl.static_range(HALVES * STRIPS):
            weight = _take(b_ring, step * (HALVES * STRIPS) + strip, MMA, 0)
            totals = totals + (mma_v2(widened(weight, x.dtype), x, before[strip]),)
    return (descale,) + totals + inputs


@gluon.jit
def _side_by_side(totals: gl.tuple, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    """Returns `COUNT` strips as one tensor. The last strip stands in for any beyond it."""
    if COUNT == 1:
        return totals[min(FIRST, len(totals) - 1)]
    else:
        left, right = _side_by_side(totals, FIRST, COUNT // 2), _side_by_side(totals, FIRST + COUNT // 2, COUNT // 2)
        return gl.reshape(
            gl.permute(gl.join(left, right), (0, 3, 1, 2)), (left.shape[0], COUNT * _STRIP, left.shape[2])
        )


@Kernel
def gemm_streamed_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    b_data: gl.tensor,
    b_scales: gl.tensor,
    epilogue: Epilogue,
    out: QuantOutput,
    tokens: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    ahead: gl.tensor,
    in_flight: gl.tensor,
    STRIPS: gl.constexpr,
    A_SLOTS: gl.constexpr,
    B_SLOTS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """Computes what `gemm_small_m_kernel` does, into rows in high precision.

    At most `in_flight` boxes of `b` are on their way at a time. The ring takes a microsecond to start, and until then
    the first `ahead` elements of the first rows are prefetched.
    """
    PARTS: gl.constexpr = gl.num_warps()
    HALVES: gl.constexpr = 2 if epilogue.kind == "gate" else 1
    job = Job(tokens, width, gl.program_id(0) * STRIPS * _STRIP, gl.cdiv(depth, PARTS * _PART))
    first = job.column + gl.arange(0, 4 * PARTS, gl.BlockedLayout([1], [32], [PARTS], [0]))
    prefetch_rows(b_data + first.to(gl.int64) * depth, ahead, first < _tile_end(job, STRIPS))
    a_ring, b_ring = _ring(a, A_SLOTS), _ring(b, B_SLOTS)
    made = gl.warp_specialize(
        [
            (_mma_warps, (job, a_ring, b_ring, b_scales, epilogue, STRIPS, HALVES, PDL)),
            (_load_weight, (job, b_ring, in_flight, STRIPS, HALVES)),
            (_load_input, (job, a_ring, PDL)),
        ],
        worker_num_warps=[1, 1],
        worker_num_regs=[40, 40],
    )
    # The rings' memory is free from here on, and the parts are summed by way of it.
    descale, totals, inputs = made[0], made[1 : 1 + HALVES * STRIPS], made[1 + HALVES * STRIPS :]
    coords = _tile_coords(job, a.block_shape[1], STRIPS)
    tiles: gl.tuple = ()
    for half in gl.static_range(HALVES):
        parts = _side_by_side(totals, half * STRIPS, triton.next_power_of_2(STRIPS))
        parts = gl.convert_layout(gl.permute(parts, (0, 2, 1)), _summing_layout(PARTS, STRIPS))
        tiles = tiles + (gl.sum(parts, 0) * descale,)
    apply_epilogue(epilogue, out, coords, tiles, inputs, load_scale(out), zero_amax(coords))
