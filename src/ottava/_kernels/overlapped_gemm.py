"""The Hopper GEMM in Gluon, with its epilogue hidden behind the next tile's products.

A program has three groups of four warps. Two are multipliers: each takes 64 rows of the tile through the tensor
cores, and leaves the result in shared memory, in 16 bits. The third is the finisher, which takes it from there,
64 x 64 at a time, through the epilogue. The multipliers drift apart, so one has the tensor cores while the other
hands over.

The second multiplier also starts the TMA loads, while its own product is in flight. A warp for that alone would make a
fourth group, and ptxas would then allow too few registers for a product 256 wide.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ottava._kernels.channel import Channel, async_load, open_channel
from ottava._kernels.epilogue import Epilogue, fetch, finish
from ottava._kernels.gemm import place, slices_of
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import Sink, close_sink, no_peaks, open_sink
from ottava._kernels.window import Window, patch_layout, window_at

SLICE = 64
_SLICE = gl.constexpr(SLICE)


class Job(NamedTuple):
    tokens: gl.tensor
    width: gl.tensor
    steps_deep: gl.tensor  # Stages that make one tile.
    tile_width: gl.tensor  # Columns of the result in one tile.


class Operands(NamedTuple):
    a: tma.tensor_descriptor
    b: tma.tensor_descriptor
    lefts: gl.shared_memory_descriptor  # Two slots for each stage, one for each multiplier.
    rights: gl.shared_memory_descriptor
    ring: Channel


class Cursor(NamedTuple):
    """The next load."""

    tile: gl.tensor
    row: gl.tensor
    column: gl.tensor
    step: gl.tensor
    stage: gl.tensor
    phase: gl.tensor


@gluon.jit
def _next_stage(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ gl.where(wraps, 1, 0)


@gluon.jit
def _tile_count(job: Job) -> gl.tensor:
    return gl.cdiv(job.tokens, 2 * _SLICE) * gl.cdiv(job.width, job.tile_width)


@gluon.jit
def _corner(job: Job, tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    i, j = place(tile, gl.cdiv(job.tokens, 2 * _SLICE), gl.cdiv(job.width, job.tile_width))
    return i * 2 * _SLICE, j * job.tile_width


@gluon.jit
def _load(job: Job, operands: Operands, cursor: Cursor, B_IS_DEPTH_MAJOR: gl.constexpr) -> Cursor:
    """Fill the next stage, once both multipliers are done with it."""
    a, b, lefts, rights, ring = operands
    tile, row, column, step, stage, phase = cursor
    filled, k, more = ring.filled.index(stage), step * a.block_shape[1], tile < _tile_count(job)
    mbarrier.wait(ring.emptied.index(stage), phase)
    mbarrier.expect(filled, 2 * a.block_type.nbytes + b.block_type.nbytes, more)
    for half in gl.static_range(2):
        async_load(a, [row + half * _SLICE, k], filled, lefts.index(2 * stage + half), more)
    if len(b.block_shape) == 3:
        async_load(b, [0, column, k], filled, rights.index(stage), more)
    elif B_IS_DEPTH_MAJOR:
        async_load(b, [column, k], filled, rights.index(stage), more)
    else:
        async_load(b, [k, column], filled, rights.index(stage), more)
    step += 1
    if step == job.steps_deep:
        tile, step = tile + gl.num_programs(0), 0
        row, column = _corner(job, gl.minimum(tile, _tile_count(job) - 1))
    stage, phase = _next_stage(stage, phase, rights.shape[0])
    return Cursor(tile, row, column, step, stage, phase)


@gluon.jit
def _multiply(
    job: Job,
    operands: Operands,
    results: gl.shared_memory_descriptor,
    handover: Channel,
    descale: gl.tensor,
    HALF: gl.constexpr,
    B_IS_DEPTH_MAJOR: gl.constexpr,
) -> None:
    lefts, rights, ring = operands.lefts, operands.rights, operands.ring
    SLICES: gl.constexpr = results.shape[0] // 2
    COLUMNS: gl.constexpr = SLICES * _SLICE
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, lefts.shape[2] // 4])
    if HALF == 1:
        row, column = _corner(job, gl.program_id(0))
        cursor = Cursor(gl.program_id(0), row, column, 0, 0, 1)
        for _ in range(rights.shape[0] - 1):
            cursor = _load(job, operands, cursor, B_IS_DEPTH_MAJOR)

    total, stage, phase, handover_phase = gl.zeros((_SLICE, COLUMNS), gl.float32, LAYOUT), 0, 0, 1
    for _tile in range(gl.program_id(0), _tile_count(job), gl.num_programs(0)):
        for step in range(job.steps_deep):
            left, right = lefts.index(2 * stage + HALF), rights.index(stage)
            if len(right.shape) == 3:
                right = right.reshape((COLUMNS, right.shape[2]))
            if B_IS_DEPTH_MAJOR:
                right = right.permute((1, 0))
            mbarrier.wait(ring.filled.index(stage), phase)
            pending = hopper.warpgroup_mma(left, right, total, use_acc=step > 0, is_async=True)
            if HALF == 1:
                cursor = _load(job, operands, cursor, B_IS_DEPTH_MAJOR)
            total = hopper.warpgroup_mma_wait(0, deps=(pending,))
            mbarrier.arrive(ring.emptied.index(stage))
            stage, phase = _next_stage(stage, phase, rights.shape[0])

        mbarrier.wait(handover.emptied.index(HALF), handover_phase)
        slices = slices_of(total, _SLICE)
        for index in gl.static_range(SLICES):
            results.index(HALF * SLICES + index).store((slices[index] * descale).to(results.dtype))
        mbarrier.arrive(handover.filled.index(HALF))
        handover_phase ^= 1


@gluon.jit
def _slice_window(job: Job, row: gl.tensor, column: gl.tensor, index: gl.tensor) -> Window:
    across = job.tile_width // _SLICE
    tokens = gl.where(index < 2 * across, job.tokens, 0)  # Nothing is loaded for the slice after the last.
    row, column = row + index // across * _SLICE, column + index % across * _SLICE
    return window_at(row, column, tokens, job.width, _SLICE, _SLICE, 4)


@gluon.jit
def _finish(job: Job, results: gl.shared_memory_descriptor, handover: Channel, steps: Epilogue, sink: Sink) -> None:
    LAYOUT: gl.constexpr = patch_layout(_SLICE, _SLICE, 4)
    across = job.tile_width // _SLICE
    scale, peaks, phase = open_sink(sink), no_peaks(_slice_window(job, 0, 0, 0)), 0
    for tile in range(gl.program_id(0), _tile_count(job), gl.num_programs(0)):
        row, column = _corner(job, tile)
        fetched = fetch(steps, _slice_window(job, row, column, 0))
        for index in range(2 * across):
            half, within = index // across, index % across
            following = fetch(steps, _slice_window(job, row, column, index + 1))
            mbarrier.wait(handover.filled.index(half), phase, pred=within == 0)
            slot = half * (results.shape[0] // 2) + within
            tiles = (results.index(slot).load(LAYOUT).to(gl.float32),)
            if steps.kind == "gate":
                tiles = tiles + (results.index(slot + across).load(LAYOUT).to(gl.float32),)
            mbarrier.arrive(handover.emptied.index(half), pred=within == across - 1)
            peaks = finish(steps, sink, _slice_window(job, row, column, index), tiles, fetched, scale, peaks)
            fetched = following
        phase ^= 1
    close_sink(sink, peaks)


@Kernel
def overlapped_gemm_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    a_scales: gl.tensor,
    b_scales: gl.tensor,
    steps: Epilogue,
    sink: Sink,
    tokens: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    B_IS_DEPTH_MAJOR: gl.constexpr,
    COLUMNS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """As `gemm_kernel`. For a `gate`, `b` is `[2, width, depth]`, and a tile takes half of its columns from each."""
    RESULT: gl.constexpr = gl.bfloat16 if steps.precision == "bfloat16" else gl.float16
    job = Job(tokens, width, gl.cdiv(depth, a.block_shape[1]), COLUMNS // 2 if steps.kind == "gate" else COLUMNS)
    lefts = gl.allocate_shared_memory(a.dtype, [2 * STAGES] + a.block_shape, a.layout)
    rights = gl.allocate_shared_memory(b.dtype, [STAGES] + b.block_shape, b.layout)
    results = gl.allocate_shared_memory(
        RESULT, [2 * COLUMNS // _SLICE, _SLICE, _SLICE], gl.NVMMASharedLayout(128, 16, 2)
    )
    operands, handover = Operands(a, b, lefts, rights, open_channel(STAGES, 2)), open_channel(2, 1)
    descale = gl.to_tensor(1.0) if a_scales is None else gl.load(a_scales) * gl.load(b_scales)
    gl.warp_specialize(
        [
            (_finish, (job, results, handover, steps, sink)),
            (_multiply, (job, operands, results, handover, descale, 0, B_IS_DEPTH_MAJOR)),
            (_multiply, (job, operands, results, handover, descale, 1, B_IS_DEPTH_MAJOR)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[160, 160],  # That leaves the finisher 184.
    )
