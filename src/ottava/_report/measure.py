"""Measures one tensor on its own device, without waiting for the result."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ottava._core.microscaling import SWIZZLE_ROWS
from ottava._core.operands import Operand, Outputs
from ottava._core.sizes import ceil_div
from ottava._ops.reference.microscaling import unpack
from ottava._weights.fp8_weight import Fp8Weight

# Elements at a time. Counting widens each to eight bytes, and the model may have little memory to spare.
_PIECE = 2**24
_MAGNITUDE_BITS = 0x7F


class Measured(NamedTuple):
    """Scalars on the device. `counts` is None in high precision, and `scale` also if there are several."""

    amax: Tensor
    finite: Tensor
    counts: Tensor | None = None  # Of values that saturated, that were flushed, and that were not zero.
    scale: Tensor | None = None
    dtype: torch.dtype | None = None


def measure(exact: Tensor, outputs: Outputs | None = None) -> Measured:
    """Returns how a matrix `exact`, which is not empty, fared when it was rounded to `outputs`."""
    rows = max(1, _PIECE // exact.shape[1])
    if outputs is None:
        amaxes, finites = zip(*(_extent(_magnitudes(piece)) for piece in exact.split(rows)), strict=True)
        return Measured(torch.stack(amaxes).amax(), torch.stack(finites).all())

    matrix = outputs.rowwise or outputs.columnwise
    assert matrix is not None and matrix.scales is not None
    assert matrix.format is not None
    if matrix.format.hadamard:  # Its elements are not those of `exact`.
        return measure(exact)
    codes = (_is_nonzero(matrix) if matrix.is_microscaled else matrix.data).view(torch.uint8)
    codes = (codes if outputs.rowwise else codes.t())[: len(exact), : exact.shape[1]]
    scale = None if matrix.block or matrix.per_row else matrix.scales[1]
    # `exact` may have been rounded once more than what the scale was taken from, and the scale is rounded too.
    limit = matrix.format.max * (1 + max(torch.finfo(exact.dtype).eps, 2**-20))
    parts = []
    for piece, rounded in zip(exact.split(rows), codes.split(rows), strict=True):
        magnitudes = _magnitudes(piece)
        amax, finite = _extent(magnitudes)
        present = magnitudes > 0
        flushed = (present & (rounded & _MAGNITUDE_BITS == 0)).sum()
        # A block or a row takes its scale from its own amax, so it cannot saturate.
        saturated = torch.zeros_like(flushed) if scale is None else (magnitudes.mul_(scale) > limit).sum()
        parts.append((amax, finite, torch.stack((saturated, flushed, present.sum()))))
    largest, all_finite, counts = map(torch.stack, zip(*parts, strict=True))
    return Measured(largest.amax(), all_finite.all(), counts.sum(0), scale, matrix.format.dtype)


def is_readable(tensor: Tensor) -> bool:
    """Returns whether this rank can read a tensor alone.

    For one that is sharded, every rank would have to take part.
    """
    plain = type(tensor) in (Tensor, nn.Parameter, Fp8Weight) and tensor.layout == torch.strided
    return plain and tensor.is_floating_point() and not tensor.is_meta and tensor.numel() > 0


def measure_parameter(parameter: Tensor) -> Measured:
    values = parameter.dequantize() if isinstance(parameter, Fp8Weight) else parameter.detach()
    return measure(values if values.ndim == 2 else values.reshape(-1, 1))


def amax_of(parts: Iterable[Tensor]) -> tuple[float, ...]:
    """Returns a weight's amax as a history of one entry, or of none if it cannot be read. This waits for the GPU."""
    amaxes = [float(measure_parameter(part).amax) for part in parts if is_readable(part)]
    return (max(amaxes),) if amaxes else ()


def not_finite(parameters: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Returns the names of the tensors that hold infinity or NaN. This waits for the GPU."""
    return [name for name, tensor in parameters if is_readable(tensor) and not measure_parameter(tensor).finite]


def _is_nonzero(matrix: Operand) -> Tensor:
    """Returns which values of a microscaled operand are not zero. It is unpacked in whole tiles of its scales."""
    assert matrix.scales is not None
    tiles = max(1, _PIECE // (SWIZZLE_ROWS * matrix.data.shape[1]))
    by_tile = matrix.scales.view(ceil_div(len(matrix.data), SWIZZLE_ROWS), -1)
    pieces = zip(matrix.data.split(tiles * SWIZZLE_ROWS), by_tile.split(tiles), strict=True)
    return torch.cat([unpack(matrix._replace(data=data, scales=scales)).data != 0 for data, scales in pieces])


def _magnitudes(piece: Tensor) -> Tensor:
    return piece.to(torch.float32, copy=True).abs_()


def _extent(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the largest finite magnitude, and whether all were finite. Those that were not become zero."""
    finite = magnitudes.amax().isfinite()
    return magnitudes.nan_to_num_(0.0, 0.0).amax(), finite
