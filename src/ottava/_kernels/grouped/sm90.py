"""The warp-specialized grouped FP8 GEMM for Hopper, in Gluon. One persistent grid serves all groups.

One warp issues the TMA loads, and runs on from one tile into the next, which matters most for the short sums of small
experts. Each of two MMA warpgroups multiplies 64 rows of the tile, and stores them by TMA during its next tile.

To promote a sum, a warpgroup multiplies a *panel* of 128 columns at a time, and adds that product to its FP32 total
while the other warpgroup has the tensor cores. The totals take the registers which `gemm/sm90.py` gives to an
epilogue warpgroup, so the only epilogue here is a bias. Without promotion, a panel is the whole tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ottava._kernels.common.pipeline import async_load, async_store, new_pipeline
from ottava._kernels.gemm.persistent import slices_of, tile_position
from ottava._kernels.gemm.sm90 import SLICE, Operands, next_stage
from ottava._kernels.grouped.gemm import Corner, Layout, inverse_scales
from ottava._runtime.launch import Kernel

_SLICE, _ROWS, _DEPTH = gl.constexpr(SLICE), gl.constexpr(2 * SLICE), gl.constexpr(128)


class Job(NamedTuple):
    """The tiles of all groups."""

    starts: gl.tensor
    owners: gl.tensor  # The group of each row of tiles, or for wgrad the groups in the order in which they are taken.
    tiles: gl.tensor
    down: gl.tensor  # The rows of tiles: of all groups, or for wgrad of each.
    across: gl.tensor
    width: gl.tensor
    depth: gl.tensor
    tile_width: gl.tensor
    b_step: Corner | None  # How far apart the groups' parts of `b` are. It is None for wgrad.


class Tile(NamedTuple):
    """What one tile multiplies."""

    group: gl.tensor
    column: gl.tensor
    a: Corner  # Its row is also that of the result.
    b: Corner
    steps: gl.tensor  # The stages that make its sum. The wgrad of an empty group has none.


class Result(NamedTuple):
    matrices: tma.tensor_descriptor  # `[groups, height, width]` for wgrad, and otherwise `[1, height, width]`.
    slots: gl.shared_memory_descriptor  # One for each 64 x 64 slice of a tile.


@gluon.jit
def _tile(job: Job, index: gl.tensor) -> Tile:
    if job.b_step is None:
        group = gl.load(job.owners + index // (job.down * job.across)).to(gl.int32)
        i, j = tile_position(index % (job.down * job.across), job.down, job.across)
        start = gl.load(job.starts + group)
        b, steps = Corner(j * job.tile_width, start), (gl.load(job.starts + group + 1) - start) // _DEPTH
    else:
        i, j = tile_position(index, job.down, job.across)
        group, start = gl.load(job.owners + i), 0
        b, steps = Corner(group * job.b_step.row + j * job.tile_width, group * job.b_step.k), gl.cdiv(job.depth, _DEPTH)
    return Tile(group, j * job.tile_width, Corner(i * _ROWS, start), b, steps)


@gluon.jit
def _load_warp(job: Job, operands: Operands) -> None:
    """Fills each stage as soon as both MMA warpgroups are done with it."""
    a, b, a_slots, b_slots, ring = operands
    PANELS: gl.constexpr = b_slots.shape[0] // ring.full.shape[0]
    stage, phase = 0, 1
    for index in range(gl.program_id(0), job.tiles, gl.num_programs(0)):
        tile = _tile(job, index)
        for step in range(tile.steps):
            full, k = ring.full.index(stage), step * _DEPTH
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(full, 2 * a.block_type.nbytes + PANELS * b.block_type.nbytes)
            for half in gl.static_range(2):
                async_load(a, [tile.a.row + half * _SLICE, tile.a.k + k], full, a_slots.index(2 * stage + half))
            for panel in gl.static_range(PANELS):
                corner = [tile.b.row + panel * b.block_shape[0], tile.b.k + k]
                async_load(b, corner, full, b_slots.index(PANELS * stage + panel))
            stage, phase = next_stage(stage, phase, ring.full.shape[0])


@gluon.jit
def _descale(
    a_layout: Layout,
    b_layout: Layout,
    tile: Tile,
    k: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    SHIFT: gl.constexpr,
) -> gl.tensor:
    """Returns the factor for these rows and columns of the panel that starts `SHIFT` columns into a tile."""
    a_scales = inverse_scales(a_layout, tile.group, tile.a, k, rows, 1)
    return a_scales * inverse_scales(b_layout, tile.group, Corner(tile.b.row + SHIFT, tile.b.k), k, columns, 0)


@gluon.jit
def _store(job: Job, result: Result, tile: Tile, slices: gl.tuple, HALF: gl.constexpr) -> None:
    """Starts the stores of one warpgroup's slices of a tile, once those of its last tile have left shared memory."""
    tma.store_wait(0)
    for index in gl.static_range(len(slices)):
        slot = result.slots.index(HALF * len(slices) + index)
        slot.reshape((_SLICE, _SLICE)).store(slices[index].to(slot.dtype))
    fence_async_shared()
    matrix = tile.group if job.b_step is None else 0
    for index in gl.static_range(len(slices)):
        corner = [matrix, tile.a.row + HALF * _SLICE, tile.column + index * _SLICE]
        async_store(result.matrices, corner, result.slots.index(HALF * len(slices) + index))


@gluon.jit
def _mma_warps(
    job: Job,
    operands: Operands,
    a_layout: Layout,
    b_layout: Layout,
    result: Result,
    bias: gl.tensor,
    HALF: gl.constexpr,
    PROMOTES: gl.constexpr,
) -> None:
    """Multiplies and stores one half of the rows of each of this program's tiles."""
    a_slots, b_slots, ring = operands.a_slots, operands.b_slots, operands.ring
    STAGES: gl.constexpr = ring.full.shape[0]
    PANELS: gl.constexpr = b_slots.shape[0] // STAGES
    WIDTH: gl.constexpr = b_slots.shape[1]
    BY_BLOCK: gl.constexpr = a_layout.scaling == "1x128"
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    rows = HALF * _SLICE + gl.arange(0, _SLICE, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    zeros = gl.zeros((_SLICE, WIDTH), gl.float32, LAYOUT)
    product, stage, phase = zeros, 0, 0
    for index in range(gl.program_id(0), job.tiles, gl.num_programs(0)):
        tile, totals = _tile(job, index), (zeros,) * PANELS
        if not BY_BLOCK:  # An empty group has no scales.
            factor = gl.where(tile.steps > 0, _descale(a_layout, b_layout, tile, 0, rows, columns, 0), 0.0)
        for step in range(tile.steps):
            mbarrier.wait(ring.full.index(stage), phase)
            for panel in gl.static_range(PANELS):
                left, right = a_slots.index(2 * stage + HALF), b_slots.index(PANELS * stage + panel).permute((1, 0))
                pending = hopper.warpgroup_mma(left, right, product, use_acc=not PROMOTES and step > 0, is_async=True)
                if BY_BLOCK:
                    descale = _descale(a_layout, b_layout, tile, step * _DEPTH, rows, columns, panel * WIDTH)
                product = hopper.warpgroup_mma_wait(0, deps=(pending,))
                if panel == PANELS - 1:
                    mbarrier.arrive(ring.empty.index(stage))
                if PROMOTES:  # The totals rotate, so this panel's is the first.
                    total = totals[0] + (product * descale if BY_BLOCK else product)
                    # Nothing is pending. This keeps LLVM from putting the sum off, which would spill the product.
                    totals = totals[1:] + (hopper.warpgroup_mma_wait(0, deps=(total,)),)
            stage, phase = next_stage(stage, phase, STAGES)

        slices = ()
        for panel in gl.static_range(PANELS):
            whole = totals[panel] if PROMOTES else product
            if not BY_BLOCK:
                whole *= factor
            if bias is not None:
                own = tile.column + panel * WIDTH + columns
                vector = gl.load(bias + tile.group * job.width + own, own < job.width, other=0.0)
                whole += vector.to(gl.float32)[None, :]
            slices = slices + slices_of(whole, _SLICE)
        _store(job, result, tile, slices, HALF)
    tma.store_wait(0)


@Kernel
def grouped_sm90_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    matrices: tma.tensor_descriptor,
    a_layout: Layout,
    b_layout: Layout,
    starts: gl.tensor,
    owners: gl.tensor,
    count: gl.tensor,
    b_step: Corner,
    bias: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    PROMOTES: gl.constexpr,
    COLUMNS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Computes what `grouped_gemm_kernel` does, or without `b_step` `grouped_wgrad_kernel`, from FP8 to 16 bits.

    For wgrad, `owners` lists the groups from the largest to the smallest. Programs take tiles in turn, so that order
    gives each an equal share of the long sums.
    """
    across = gl.cdiv(width, COLUMNS)
    down = gl.cdiv(a_layout.height, _ROWS) if b_step is None else gl.load(starts + count) // _ROWS
    tiles = count * down * across if b_step is None else down * across
    job = Job(starts, owners, tiles, down, across, width, depth, COLUMNS, b_step)
    a_slots = gl.allocate_shared_memory(a.dtype, [2 * STAGES] + a.block_shape, a.layout)
    b_slots = gl.allocate_shared_memory(b.dtype, [COLUMNS // b.block_shape[0] * STAGES] + b.block_shape, b.layout)
    slots = gl.allocate_shared_memory(matrices.dtype, [2 * COLUMNS // _SLICE] + matrices.block_shape, matrices.layout)
    operands, result = Operands(a, b, a_slots, b_slots, new_pipeline(STAGES, 2)), Result(matrices, slots)
    gl.warp_specialize(
        [
            (_mma_warps, (job, operands, a_layout, b_layout, result, bias, 0, PROMOTES)),
            (_mma_warps, (job, operands, a_layout, b_layout, result, bias, 1, PROMOTES)),
            (_load_warp, (job, operands)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],  # That leaves the first MMA warpgroup 232 too.
    )
