"""The warp-specialized Hopper GEMM in Gluon, whose epilogue is hidden behind the next tile's products.

A program has three warpgroups. Each of the two MMA warpgroups takes 64 rows of the tile through the tensor cores, and
leaves the result in shared memory, in 16 bits. The epilogue warpgroup takes it from there, 64 x 64 at a time. The MMA
warpgroups drift apart, so one has the tensor cores while the other hands over.

The second MMA warpgroup also issues the TMA loads, while its own product is in flight. A producer warp would make a
fourth warpgroup, and ptxas would then allow too few registers for a product that is 256 wide.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ottava._kernels.common.epilogue import Epilogue, apply_epilogue, load_inputs
from ottava._kernels.common.output import QuantOutput, load_scale, store_amax, zero_amax
from ottava._kernels.common.pipeline import Pipeline, async_load, new_pipeline
from ottava._kernels.common.tile import TileCoords, patch_layout, tile_at
from ottava._kernels.gemm.persistent import slices_of, tensor_descale, tile_position
from ottava._runtime.launch import Kernel

SLICE = 64
_SLICE = gl.constexpr(SLICE)


class Job(NamedTuple):
    tokens: gl.tensor
    width: gl.tensor
    k_steps: gl.tensor  # Stages that make one tile.
    tile_width: gl.tensor  # Columns of the result in one tile.


class Operands(NamedTuple):
    a: tma.tensor_descriptor
    b: tma.tensor_descriptor
    a_slots: gl.shared_memory_descriptor  # Two slots for each stage, one for each MMA warpgroup.
    b_slots: gl.shared_memory_descriptor
    ring: Pipeline


class Cursor(NamedTuple):
    """The position of the next load."""

    tile: gl.tensor
    row: gl.tensor
    column: gl.tensor
    step: gl.tensor
    stage: gl.tensor
    phase: gl.tensor


@gluon.jit
def next_stage(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Returns the stage of the ring that follows this one, and its phase."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ gl.where(wraps, 1, 0)


@gluon.jit
def _tile_count(job: Job) -> gl.tensor:
    return gl.cdiv(job.tokens, 2 * _SLICE) * gl.cdiv(job.width, job.tile_width)


@gluon.jit
def _corner(job: Job, tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the first row and column of a tile."""
    i, j = tile_position(tile, gl.cdiv(job.tokens, 2 * _SLICE), gl.cdiv(job.width, job.tile_width))
    return i * 2 * _SLICE, j * job.tile_width


@gluon.jit
def _load(job: Job, operands: Operands, cursor: Cursor, B_IS_K_MAJOR: gl.constexpr) -> Cursor:
    """Fills the next stage once both MMA warpgroups are done with it, and returns the cursor advanced."""
    a, b, a_slots, b_slots, ring = operands
    tile, row, column, step, stage, phase = cursor
    full, k, more = ring.full.index(stage), step * a.block_shape[1], tile < _tile_count(job)
    mbarrier.wait(ring.empty.index(stage), phase)
    mbarrier.expect(full, 2 * a.block_type.nbytes + b.block_type.nbytes, more)
    for half in gl.static_range(2):
        async_load(a, [row + half * _SLICE, k], full, a_slots.index(2 * stage + half), more)
    if len(b.block_shape) == 3:
        async_load(b, [0, column, k], full, b_slots.index(stage), more)
    elif B_IS_K_MAJOR:
        async_load(b, [column, k], full, b_slots.index(stage), more)
    else:
        async_load(b, [k, column], full, b_slots.index(stage), more)
    step += 1
    if step == job.k_steps:
        tile, step = tile + gl.num_programs(0), 0
        row, column = _corner(job, gl.minimum(tile, _tile_count(job) - 1))
    stage, phase = next_stage(stage, phase, b_slots.shape[0])
    return Cursor(tile, row, column, step, stage, phase)


@gluon.jit
def _mma_warps(
    job: Job,
    operands: Operands,
    results: gl.shared_memory_descriptor,
    handover: Pipeline,
    descale: gl.tensor,
    row_scales: gl.tensor,
    HALF: gl.constexpr,
    B_IS_K_MAJOR: gl.constexpr,
) -> None:
    """Multiplies one half of the rows of each of this program's tiles, and leaves the products in `results`."""
    a_slots, b_slots, ring = operands.a_slots, operands.b_slots, operands.ring
    SLICES: gl.constexpr = results.shape[0] // 2
    COLUMNS: gl.constexpr = SLICES * _SLICE
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, a_slots.shape[2] // 4])
    if HALF == 1:
        row, column = _corner(job, gl.program_id(0))
        cursor = Cursor(gl.program_id(0), row, column, 0, 0, 1)
        for _ in range(b_slots.shape[0] - 1):
            cursor = _load(job, operands, cursor, B_IS_K_MAJOR)

    total, stage, phase, handover_phase = gl.zeros((_SLICE, COLUMNS), gl.float32, LAYOUT), 0, 0, 1
    for tile in range(gl.program_id(0), _tile_count(job), gl.num_programs(0)):
        if row_scales is None:
            factor = descale
        else:
            rows = _corner(job, tile)[0] + HALF * _SLICE + gl.arange(0, _SLICE, gl.SliceLayout(1, LAYOUT))
            factor = gl.load(row_scales + rows, rows < job.tokens, other=0.0)
        for step in range(job.k_steps):
            left, right = a_slots.index(2 * stage + HALF), b_slots.index(stage)
            if len(right.shape) == 3:
                right = right.reshape((COLUMNS, right.shape[2]))
            if B_IS_K_MAJOR:
                right = right.permute((1, 0))
            mbarrier.wait(ring.full.index(stage), phase)
            pending = hopper.warpgroup_mma(left, right, total, use_acc=step > 0, is_async=True)
            if HALF == 1:
                cursor = _load(job, operands, cursor, B_IS_K_MAJOR)
            total = hopper.warpgroup_mma_wait(0, deps=(pending,))
            mbarrier.arrive(ring.empty.index(stage))
            stage, phase = next_stage(stage, phase, b_slots.shape[0])

        mbarrier.wait(handover.empty.index(HALF), handover_phase)
        slices = slices_of(total * (factor if row_scales is None else (factor * descale)[:, None]), _SLICE)
        for index in gl.static_range(SLICES):
            results.index(HALF * SLICES + index).store(slices[index].to(results.dtype))
        mbarrier.arrive(handover.full.index(HALF))
        handover_phase ^= 1


@gluon.jit
def _slice_coords(job: Job, row: gl.tensor, column: gl.tensor, index: gl.tensor) -> TileCoords:
    """Returns the coordinates of one 64 x 64 slice of a tile."""
    across = job.tile_width // _SLICE
    tokens = gl.where(index < 2 * across, job.tokens, 0)  # Nothing is loaded for the slice after the last.
    row, column = row + index // across * _SLICE, column + index % across * _SLICE
    return tile_at(row, column, tokens, job.width, _SLICE, _SLICE, 4)


@gluon.jit
def _epilogue_warps(
    job: Job, results: gl.shared_memory_descriptor, handover: Pipeline, epilogue: Epilogue, out: QuantOutput
) -> None:
    """Takes each slice of `results` through the epilogue, with the next slice's loads already under way."""
    LAYOUT: gl.constexpr = patch_layout(_SLICE, _SLICE, 4)
    across = job.tile_width // _SLICE
    scale, row_amax, phase = load_scale(out), zero_amax(_slice_coords(job, 0, 0, 0)), 0
    for tile in range(gl.program_id(0), _tile_count(job), gl.num_programs(0)):
        row, column = _corner(job, tile)
        inputs = load_inputs(epilogue, _slice_coords(job, row, column, 0))
        for index in range(2 * across):
            half, within = index // across, index % across
            next_inputs = load_inputs(epilogue, _slice_coords(job, row, column, index + 1))
            mbarrier.wait(handover.full.index(half), phase, pred=within == 0)
            slot = half * (results.shape[0] // 2) + within
            tiles = (results.index(slot).load(LAYOUT).to(gl.float32),)
            if epilogue.kind == "gate":
                tiles = tiles + (results.index(slot + across).load(LAYOUT).to(gl.float32),)
            mbarrier.arrive(handover.empty.index(half), pred=within == across - 1)
            row_amax = apply_epilogue(
                epilogue, out, _slice_coords(job, row, column, index), tiles, inputs, scale, row_amax
            )
            inputs = next_inputs
        phase ^= 1
    store_amax(out, row_amax)


@Kernel
def gemm_sm90_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    a_scales: gl.tensor,
    a_row_scales: gl.tensor,
    b_scales: gl.tensor,
    epilogue: Epilogue,
    out: QuantOutput,
    tokens: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    B_IS_K_MAJOR: gl.constexpr,
    COLUMNS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Computes what `gemm_persistent_kernel` does.

    For a `gate`, `b` is `[2, width, depth]`, and a tile takes half of its columns from each.
    """
    RESULT: gl.constexpr = gl.bfloat16 if epilogue.precision == "bfloat16" else gl.float16
    job = Job(tokens, width, gl.cdiv(depth, a.block_shape[1]), COLUMNS // 2 if epilogue.kind == "gate" else COLUMNS)
    a_slots = gl.allocate_shared_memory(a.dtype, [2 * STAGES] + a.block_shape, a.layout)
    b_slots = gl.allocate_shared_memory(b.dtype, [STAGES] + b.block_shape, b.layout)
    results = gl.allocate_shared_memory(
        RESULT, [2 * COLUMNS // _SLICE, _SLICE, _SLICE], gl.NVMMASharedLayout(128, 16, 2)
    )
    operands, handover = Operands(a, b, a_slots, b_slots, new_pipeline(STAGES, 2)), new_pipeline(2, 1)
    descale = gl.to_tensor(1.0) if b_scales is None else tensor_descale(a_scales, b_scales)
    gl.warp_specialize(
        [
            (_epilogue_warps, (job, results, handover, epilogue, out)),
            (_mma_warps, (job, operands, results, handover, descale, a_row_scales, 0, B_IS_K_MAJOR)),
            (_mma_warps, (job, operands, results, handover, descale, a_row_scales, 1, B_IS_K_MAJOR)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[160, 160],  # That leaves the epilogue warpgroup 184.
    )
