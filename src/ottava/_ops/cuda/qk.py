"""QK norm and the rotary embedding from tables, between a packed projection and attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.operands import Outputs, OutputSpec
from ottava._core.sizes import ceil_div, next_power_of_2
from ottava._core.specs import Heads, QKSteps
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.qk import HeadSizes, prepare_qk_backward_kernel, prepare_qk_kernel
from ottava._ops.cuda.elementwise import cast
from ottava._ops.cuda.heads import strided
from ottava._ops.cuda.outputs import amax_pass, needs_amax_first
from ottava._runtime import hardware
from ottava._runtime.launch import Const, Count, Options

_TILE_ELEMENTS = 1024
_PROGRAMS_PER_SM = 4  # In a backward pass with a norm, each of which leaves a row of partial sums.


def prepare_qk(packed: Tensor, heads: Heads, steps: QKSteps) -> tuple[Tensor, Tensor, Tensor]:
    batch, sequence, _ = packed.shape
    queries, groups, dim = heads.heads, heads.groups, heads.dim
    result = packed.new_empty((batch, sequence, (queries + (1 if steps.norm else 2) * groups) * dim))
    programs, sizes = _grid(batch, sequence, heads, steps)
    prepare_qk_kernel(packed.get_device(), programs, Options(), packed, result, *steps, *sizes)

    def view(x: Tensor, first: int, count: int) -> Tensor:
        return x.as_strided(
            (batch, count, sequence, dim), (x.stride(0), dim, x.stride(1), 1), x.storage_offset() + first * dim
        )

    values = packed if steps.norm else result
    return view(result, 0, queries), view(result, queries, groups), view(values, queries + groups, groups)


def prepare_qk_backward(
    grads: Sequence[Tensor], packed: Tensor | None, heads: Heads, steps: QKSteps, spec: OutputSpec
) -> tuple[Outputs, Tensor | None, Tensor | None]:
    query, key, value = grads
    batch, _, sequence, dim = query.shape
    grad, out = query.new_empty((batch * sequence, heads.width)), QuantOutput()
    if needs_amax_first(spec.cast):
        out, amax = amax_pass(spec.cast, len(grad), grad.device)
        spec = spec.knowing(amax)
    programs, sizes = _grid(batch, sequence, heads, steps)
    if steps.norm:
        programs = min(programs, _PROGRAMS_PER_SM * hardware.chip(grad.get_device()).num_sms)
    query_sums, key_sums = (steps.norm and grad.new_empty((programs, dim), dtype=torch.float32) for _ in range(2))
    sources = strided(query, heads, heads.heads // heads.groups), strided(key, heads, 0), strided(value, heads, 0)
    arguments = *sources, packed, *steps, out._replace(rowwise=grad), query_sums, key_sums, *sizes
    prepare_qk_backward_kernel(grad.get_device(), programs, Options(), *arguments)
    return cast(grad, grad.dtype, spec), query_sums, key_sums


def _grid(batch: int, sequence: int, heads: Heads, steps: QKSteps) -> tuple[int, tuple[HeadSizes, Const, Const]]:
    """Returns the number of jobs, and the kernels' last arguments."""
    columns = next_power_of_2(heads.dim)
    rows = max(1, _TILE_ELEMENTS // columns)
    table_batch, _, rotated = (1, 1, 0) if steps.rotary is None else steps.rotary.cos.shape
    counts = batch * sequence, sequence, table_batch * sequence, heads.groups, heads.heads // heads.groups
    sizes = HeadSizes(*map(Count, counts), Const(heads.dim), Const(rotated))  # type: ignore[call-arg]
    return ceil_div(batch * sequence, rows) * heads.groups, (sizes, Const(rows), Const(columns))
