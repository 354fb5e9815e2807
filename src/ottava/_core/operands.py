"""GEMM operands, and the requests and results by which operations produce them."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.formats import E4M3, E5M2, Cast, QuantFormat

PREACT_GROUP = 64  # The elements that share a scale in a compressed `SavedPreact`.

# How a GEMM accumulates FP8 products. "fast" is in the tensor cores' own precision. "promoted" adds partial sums in
# FP32, as TE's split accumulator does. "bounded" is fast unless K is long, and then it is promoted.
Accumulate = Literal["fast", "bounded", "promoted"]


class Operand(NamedTuple):
    """A matrix `[rows, K]` that a GEMM can read, where K is summed over. In high precision it has no `format`."""

    data: Tensor
    scales: Tensor | None = None  # Shaped by `format.scale_shape`, except in microscaled, grouped or stored operands.
    format: QuantFormat | None = None
    is_stored: bool = False  # A weight that is stored in FP8. If scaled per tensor, `scales` is the inverse alone.
    amax: Tensor | None = None  # The amax of the unquantized values, which a later cast takes as its `known_amax`.
    tensor_scales: Tensor | None = None  # NVFP4's `[inverse scale, scale]`, or that pair for each group.

    @property
    def is_fp8(self) -> bool:
        return self.data.dtype in (E4M3, E5M2)

    @property
    def is_microscaled(self) -> bool:
        return self.format is not None and self.format.is_microscaled

    @property
    def per_row(self) -> bool:
        """Whether each row has a scale of its own."""
        return self.format is not None and self.format.per_row

    @property
    def block(self) -> tuple[int, int] | None:
        """The block that shares a scale, or None unless the operand is block-scaled."""
        return None if self.format is None else self.format.block


class OutputSpec(NamedTuple):
    """The outputs that an operation should make of its result. Without a `cast` they are in high precision."""

    cast: Cast | None = None
    rowwise: bool = True
    columnwise: bool = False
    sums: bool = False
    next_cast: Cast | None = None  # A cast that will follow. The operation may find its amax, as `Operand.amax`.

    @property
    def block(self) -> tuple[int, int] | None:
        """The block that shares a scale, or None unless the outputs are block-scaled."""
        return None if self.cast is None else self.cast.format.block

    def knowing(self, amax: Tensor | None) -> "OutputSpec":
        """Returns this spec for a result whose amax may have been found already."""
        return self._replace(cast=self.cast and self.cast._replace(known_amax=amax))


class Outputs(NamedTuple):
    """The outputs that an `OutputSpec` asked for, of a result `[tokens, width]`.

    `columnwise` is the transpose. In FP8 it is a copy, padded with zeros to `aligned(tokens)`. `sums` holds FP32
    partial sums `[parts, width]` of the unquantized rows, which `sum_partials` turns into a bias's gradient.
    """

    rowwise: Operand | None = None
    columnwise: Operand | None = None
    sums: Tensor | None = None

    @staticmethod
    def unquantized(
        data: Tensor, spec: OutputSpec, sums: Tensor | None = None, amax: Tensor | None = None
    ) -> "Outputs":
        """Returns the outputs of a result in high precision, whose transpose is a view."""
        return Outputs(Operand(data, amax=amax), Operand(data.t()) if spec.columnwise else None, sums)


class SavedPreact(NamedTuple):
    """The input of an activation function, saved for backward in high precision or compressed.

    Compressed, it is E4M3 with inverse scales `[groups, aligned(tokens)]`, where a group is 64 neighbours in a row.
    Each half of a gated input starts a new group.
    """

    data: Tensor
    scales: Tensor | None = None


class MainGrad(NamedTuple):
    """The `main_grad` of a weight's parameters, to which a GEMM adds its product in place.

    The parts are contiguous and of one dtype, and each takes its parameter's rows.
    """

    parts: tuple[Tensor, ...]
    overwrite: bool  # Whether the product replaces what they hold.

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def add(self, product: Tensor) -> None:
        """Adds a product that is in memory already, in a pass of its own."""
        torch_internals.update_in_place(self.parts, product.split(list(map(len, self.parts))), self.overwrite)


# The GEMM for a weight's gradient. It adds to a `MainGrad` if it is given one, and otherwise returns the gradient.
Wgrad = Callable[[MainGrad | None], Tensor | None]


def required(operand: Operand | None) -> Operand:
    """Returns an output that its `OutputSpec` asked for, and that therefore exists."""
    assert operand is not None
    return operand
