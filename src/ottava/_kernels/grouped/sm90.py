"""The warp-specialized grouped FP8 GEMM for Hopper, in Gluon. One persistent grid serves all groups.

One warp issues the TMA loads, and runs on from one tile into the next, which matters most for the short sums of small
experts. Each of two MMA warpgroups multiplies 64 rows of the tile, and stores them by TMA during its next tile.

To promote a sum, a warpgroup multiplies a *panel* of 128 columns at a time, and adds that product to its FP32 total
while the other warpgroup has the tensor cores. The totals take the registers which `gemm/sm90.py` gives to an
epilogue warpgroup, so the only epilogue here is a bias. Without promotion, a panel is the whole tile.

A dense weight's gradient is the case of one group, which is how it is added to `main_grad`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ottava._kernels.common.pipeline import async_load, async_store, new_pipeline
from ottava._kernels.common.tile import TileCoords, add_tile, matrix_offset, store_tile
from ottava._kernels.gemm.persistent import slices_of, tile_position
from ottava._kernels.gemm.sm90 import SLICE, Operands, next_stage
from ottava._kernels.grouped.gemm import Corner, Layout, Target, inverse_scales
from ottava._runtime.launch import Kernel

_SLICE, _ROWS, _DEPTH = gl.constexpr(SLICE), gl.constexpr(2 * SLICE), gl.constexpr(128)


class Job(NamedTuple):
    """The tiles of all groups."""

    starts: gl.tensor  # This and `owners` are None if all is one group.
    owners: gl.tensor  # The group of each row of tiles, or for wgrad the groups in the order in which they are taken.
    groups: gl.tensor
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


class BlockScales(NamedTuple):
    """The 1x128 scales of an operand. They come with its stages, because global memory is slower than a product."""

    source: tma.tensor_descriptor  # Flattened from `[depth / 128, stride]`.
    stride: gl.tensor
    slots: gl.shared_memory_descriptor  # One for each slot of the operand.


class Result(NamedTuple):
    matrices: tma.tensor_descriptor  # `[groups, height, width]` for wgrad, and otherwise `[1, height, width]`.
    slots: gl.shared_memory_descriptor  # One for each 64 x 64 slice of a tile.


@gluon.constexpr_function
def _product_layout(width: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.jit
def _tile(job: Job, index: gl.tensor) -> Tile:
    if job.starts is None:
        i, j = tile_position(index, job.down, job.across)
        group, start, b, steps = 0, 0, Corner(j * job.tile_width, 0), gl.cdiv(job.depth, _DEPTH)
    elif job.b_step is None:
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
def _load_slot(
    source: tma.tensor_descriptor,
    slots: gl.shared_memory_descriptor,
    scales: BlockScales,
    slot: gl.tensor,
    row: gl.tensor,
    k: gl.tensor,
    full: gl.shared_memory_descriptor,
) -> None:
    """Starts the loads of one slot of an operand, and of its 1x128 scales if it has them."""
    async_load(source, [row, k], full, slots.index(slot))
    if scales is not None:
        async_load(scales.source, [k // _DEPTH * scales.stride + row], full, scales.slots.index(slot))


@gluon.jit
def _load_warp(job: Job, operands: Operands, scales: gl.tuple) -> None:
    """Fills each stage as soon as both MMA warpgroups are done with it."""
    a, b, a_slots, b_slots, ring = operands
    a_scales, b_scales = scales
    PANELS: gl.constexpr = b_slots.shape[0] // ring.full.shape[0]
    A_BYTES: gl.constexpr = a.block_type.nbytes + (0 if a_scales is None else a_scales.source.block_type.nbytes)
    B_BYTES: gl.constexpr = b.block_type.nbytes + (0 if b_scales is None else b_scales.source.block_type.nbytes)
    stage, phase = 0, 1
    for index in range(gl.program_id(0), job.tiles, gl.num_programs(0)):
        tile = _tile(job, index)
        for step in range(tile.steps):
            full, k = ring.full.index(stage), step * _DEPTH
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(full, 2 * A_BYTES + PANELS * B_BYTES)
            for half in gl.static_range(2):
                _load_slot(a, a_slots, a_scales, 2 * stage + half, tile.a.row + half * _SLICE, tile.a.k + k, full)
            for panel in gl.static_range(PANELS):
                row = tile.b.row + panel * b.block_shape[0]
                _load_slot(b, b_slots, b_scales, PANELS * stage + panel, row, tile.b.k + k, full)
            stage, phase = next_stage(stage, phase, ring.full.shape[0])


@gluon.jit
def _store_by_tma(
    result: Result, matrix: gl.tensor, row: gl.tensor, column: gl.tensor, panels: gl.tuple, HALF: gl.constexpr
) -> None:
    """Starts the stores of one warpgroup's rows of a tile, once those of its last tile have left shared memory."""
    slices = ()
    for panel in gl.static_range(len(panels)):
        slices = slices + slices_of(panels[panel], _SLICE)
    tma.store_wait(0)
    for index in gl.static_range(len(slices)):
        slot = result.slots.index(HALF * len(slices) + index)
        slot.reshape((_SLICE, _SLICE)).store(slices[index].to(slot.dtype))
    fence_async_shared()
    for index in gl.static_range(len(slices)):
        corner = [matrix, row, column + index * _SLICE]
        async_store(result.matrices, corner, result.slots.index(HALF * len(slices) + index))


@gluon.jit
def _store_by_threads(
    job: Job,
    data: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    row_end: gl.tensor,
    panels: gl.tuple,
    ADDS: gl.constexpr,
) -> None:
    """Stores one warpgroup's rows of a tile, up to `row_end`, or adds them to what is there."""
    WIDTH: gl.constexpr = panels[0].shape[1]
    rows = gl.arange(0, _SLICE, gl.SliceLayout(1, _product_layout(WIDTH)))
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, _product_layout(WIDTH)))
    for panel in gl.static_range(len(panels)):
        start = column + panel * WIDTH
        coords = TileCoords(row, start, row_end, job.width, job.width, row_end, row + rows, start + columns)
        if ADDS:
            add_tile(data, coords, panels[panel])
        else:
            store_tile(data, coords, panels[panel])


@gluon.jit
def _store(job: Job, result: Result, target: Target, tile: Tile, panels: gl.tuple, HALF: gl.constexpr) -> None:
    """Stores one warpgroup's rows of a tile."""
    row = tile.a.row + HALF * _SLICE
    if target.data is None:
        _store_by_tma(result, tile.group if job.b_step is None else 0, row, tile.column, panels, HALF)
    elif job.b_step is None:
        offset = matrix_offset(target.offsets, tile.group, target.height, job.width)
        _store_by_threads(job, target.data + offset, row, tile.column, target.height, panels, target.adds)
    else:
        row += gl.load(target.firsts + tile.group) - gl.load(job.starts + tile.group)
        end = gl.load(target.firsts + tile.group + 1)
        if row + _SLICE <= end:
            _store_by_tma(result, 0, row, tile.column, panels, HALF)
        else:
            _store_by_threads(job, target.data, row, tile.column, end, panels, False)


@gluon.jit
def _clear_idle_tokens(job: Job, target: Target, zeros: gl.tensor, HALF: gl.constexpr) -> None:
    """Stores zeros for the tokens after the last group."""
    first, across = gl.load(target.firsts + job.groups), gl.cdiv(job.width, zeros.shape[1])
    for index in range(gl.program_id(0), gl.cdiv(target.height - first, _ROWS) * across, gl.num_programs(0)):
        row, column = first + index // across * _ROWS + HALF * _SLICE, index % across * zeros.shape[1]
        _store_by_threads(job, target.data, row, column, target.height, (zeros,), False)


@gluon.jit
def _mma_warps(
    job: Job,
    operands: Operands,
    a_layout: Layout,
    b_layout: Layout,
    scales: gl.tuple,
    result: Result,
    target: Target,
    bias: gl.tensor,
    HALF: gl.constexpr,
    PROMOTES: gl.constexpr,
) -> None:
    """Multiplies and stores one half of the rows of each of this program's tiles."""
    a_slots, b_slots, ring = operands.a_slots, operands.b_slots, operands.ring
    a_scales, b_scales = scales
    STAGES: gl.constexpr = ring.full.shape[0]
    PANELS: gl.constexpr = b_slots.shape[0] // STAGES
    WIDTH: gl.constexpr = b_slots.shape[1]
    LAYOUT: gl.constexpr = _product_layout(WIDTH)
    rows = HALF * _SLICE + gl.arange(0, _SLICE, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    zeros = gl.zeros((_SLICE, WIDTH), gl.float32, LAYOUT)
    product, stage, phase = zeros, 0, 0
    for index in range(gl.program_id(0), job.tiles, gl.num_programs(0)):
        tile, totals = _tile(job, index), (zeros,) * PANELS
        if a_scales is None:
            factor = inverse_scales(a_layout, tile.group, tile.a, 0, rows, 1)
            factor *= inverse_scales(b_layout, tile.group, tile.b, 0, columns, 0)
            factor = gl.where(tile.steps > 0, factor, 0.0)  # An empty group has no scales.
        for step in range(tile.steps):
            mbarrier.wait(ring.full.index(stage), phase)
            for panel in gl.static_range(PANELS):
                a_slot, b_slot = 2 * stage + HALF, PANELS * stage + panel
                left, right = a_slots.index(a_slot), b_slots.index(b_slot).permute((1, 0))
                pending = hopper.warpgroup_mma(left, right, product, use_acc=not PROMOTES and step > 0, is_async=True)
                if a_scales is not None:
                    by_row = a_scales.slots.index(a_slot).load(gl.SliceLayout(1, LAYOUT))[:, None]
                    if b_scales is None:
                        corner = Corner(tile.b.row + panel * WIDTH, tile.b.k)
                        by_row *= inverse_scales(b_layout, tile.group, corner, step * _DEPTH, columns, 0)
                product = hopper.warpgroup_mma_wait(0, deps=(pending,))
                if panel == PANELS - 1 and b_scales is None:
                    mbarrier.arrive(ring.empty.index(stage))
                if PROMOTES:  # The totals rotate, so this panel's is the first.
                    term = product if a_scales is None else product * by_row
                    if b_scales is not None:  # Read any earlier, these would not fit in the registers.
                        term = term * b_scales.slots.index(b_slot).load(gl.SliceLayout(0, LAYOUT))[None, :]
                    # Nothing is pending. This keeps LLVM from putting the sum off, which would spill the product.
                    totals = totals[1:] + (hopper.warpgroup_mma_wait(0, deps=(totals[0] + term,)),)
            if b_scales is not None:
                mbarrier.arrive(ring.empty.index(stage))
            stage, phase = next_stage(stage, phase, STAGES)

        panels = ()
        for panel in gl.static_range(PANELS):
            whole = totals[panel] if PROMOTES else product
            if a_scales is None:
                whole *= factor
            if bias is not None:
                own = tile.column + panel * WIDTH + columns
                vector = gl.load(bias + tile.group * job.width + own, own < job.width, other=0.0)
                whole += vector.to(gl.float32)[None, :]
            panels = panels + (whole,)  # type: ignore[assignment]
        _store(job, result, target, tile, panels, HALF)
    if target.firsts is not None:
        _clear_idle_tokens(job, target, zeros, HALF)
    tma.store_wait(0)


@gluon.jit
def _slots_for(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)


@Kernel
def grouped_sm90_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    a_blocks: tma.tensor_descriptor,
    b_blocks: tma.tensor_descriptor,
    matrices: tma.tensor_descriptor,
    a_layout: Layout,
    b_layout: Layout,
    target: Target,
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
    """Does the work of `grouped_gemm_kernel` on FP8 operands, or that of `grouped_wgrad_kernel` if `b_step` is None.

    `a_blocks` and `b_blocks` are the operands' 1x128 scales, if they have such. For wgrad, `owners` lists the groups
    from the largest to the smallest. Programs take tiles in turn, so that order gives each an equal share of the long
    sums.
    """
    across = gl.cdiv(width, COLUMNS)
    down = gl.cdiv(a_layout.height, _ROWS) if b_step is None else gl.load(starts + count) // _ROWS
    tiles = count * down * across if b_step is None else down * across
    job = Job(starts, owners, count, tiles, down, across, width, depth, COLUMNS, b_step)
    A_SLOTS: gl.constexpr = 2 * STAGES
    B_SLOTS: gl.constexpr = COLUMNS // b.block_shape[0] * STAGES
    operands = Operands(a, b, _slots_for(a, A_SLOTS), _slots_for(b, B_SLOTS), new_pipeline(STAGES, 2))
    # What is absent stays the argument itself, because Triton cannot put a plain None into a tuple.
    scales = (
        a_blocks if a_blocks is None else BlockScales(a_blocks, a_layout.scale_stride, _slots_for(a_blocks, A_SLOTS)),
        b_blocks if b_blocks is None else BlockScales(b_blocks, b_layout.scale_stride, _slots_for(b_blocks, B_SLOTS)),
    )
    result = Result(matrices, matrices if matrices is None else _slots_for(matrices, 2 * COLUMNS // _SLICE))
    gl.warp_specialize(
        [
            (_mma_warps, (job, operands, a_layout, b_layout, scales, result, target, bias, 0, PROMOTES)),
            (_mma_warps, (job, operands, a_layout, b_layout, scales, result, target, bias, 1, PROMOTES)),
            (_load_warp, (job, operands, scales)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],  # That leaves the first MMA warpgroup 232 too.
    )
