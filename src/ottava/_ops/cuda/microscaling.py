"""Allocates microscaled operands for the kernel that makes them, and unpacks them to BF16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava._core import microscaling as layout
from ottava._core.formats import E2M1, E4M3, E5M2, Cast, QuantFormat
from ottava._core.operands import Operand, Outputs, OutputSpec
from ottava._core.sizes import ceil_div
from ottava._kernels.common.microscaling import Microscaling, Minifloat
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.unpack import unpack_kernel
from ottava._ops.reference.microscaling import unpacked
from ottava._runtime.launch import Const, Count, Options

_BITS = {E4M3: (4, 3), E5M2: (5, 2), E2M1: (2, 1)}  # Of the exponent, and of the mantissa.
_UNPACK_TILE = Const(32), Const(256)


def produce(
    launch: Callable[[QuantOutput], None],
    shape: tuple[int, int],
    device: torch.device,
    spec: OutputSpec,
    cast: Cast,
    sums: Tensor | None,
    groups: int,
) -> Outputs:
    """Returns the operands that `launch` makes of a matrix of this shape. `groups` is 0 unless it is grouped."""
    format, amaxes, pairs = cast.format, None, None
    assert format.block is not None
    rowwise = _allocated(format, *shape, device) if spec.rowwise else (None, None)
    columnwise = _allocated(format, *shape[::-1], device) if spec.columnwise else (None, None)
    if format.dtype == E2M1:
        amaxes = torch.zeros(groups or 1, 2, dtype=torch.float32, device=device)
        pairs = torch.ones(groups or 1, 2, 2, dtype=torch.float32, device=device)  # No tile writes an empty group's.
    height, width = map(Const, format.block)
    how = Microscaling(
        amaxes, pairs, cast.drawn_seed(device), _minifloat(format), height, width, format.hadamard, False
    )
    out = QuantOutput(rowwise[0], columnwise[0], microscaling=how, scaling="micro")
    if amaxes is not None:
        launch(out._replace(microscaling=how._replace(seed=None, measures=True)))
    launch(out._replace(rowwise_scales=rowwise[1], columnwise_scales=columnwise[1], sums=sums))

    def operand(memory: tuple[Any, Any], own: QuantFormat, index: int) -> Operand | None:
        data, scales = memory
        tensor_scales = None if pairs is None else pairs[:, index] if groups else pairs[0, index]
        return None if data is None else Operand(data, scales, own, tensor_scales=tensor_scales)

    return Outputs(operand(rowwise, format.rowwise, 0), operand(columnwise, format, 1), sums)


def unpack(operand: Operand) -> Operand:
    """Returns a microscaled operand in BF16, which holds it exactly. That of NVFP4 keeps its tensor's scale apart."""
    data, scales, format, *_ = operand
    assert format is not None
    height, depth = len(data), data.shape[1] * format.elements_per_byte
    values, (rows, columns) = torch.empty(height, depth, dtype=torch.bfloat16, device=data.device), _UNPACK_TILE
    arguments = data, scales, _minifloat(format), values, Count(height), depth, rows, columns
    unpack_kernel(data.get_device(), ceil_div(height, rows) * ceil_div(depth, columns), Options(8), *arguments)
    return unpacked(operand, values)


def _minifloat(format: QuantFormat) -> Minifloat:
    return Minifloat._make(map(Const, (*_BITS[format.dtype], format.max, format.scale_span)))


def _allocated(format: QuantFormat, rows: int, depth: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns memory for the data and the scales. A GEMM reads the padding of the scales, so that is zeros."""
    (down, across), depth = layout.scale_tiles(format, rows, depth), layout.padded_depth(depth)
    size = down * across * layout.SWIZZLE_ROWS * layout.SWIZZLE_COLUMNS
    new = torch.empty if size == rows * depth // format.scale_span else torch.zeros
    data = torch.empty(rows, depth // format.elements_per_byte, dtype=torch.uint8, device=device)
    return data, new(size, dtype=torch.uint8, device=device)
