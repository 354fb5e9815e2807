"""Quantized number formats, and the casts that round a tensor to one."""

from typing import NamedTuple

import torch
from torch import Tensor

from ottava._core.sizes import aligned, ceil_div
from ottava._core.tensors import new_seed

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
BLOCK = 128
BLOCK_1D, BLOCK_2D = (1, BLOCK), (BLOCK, BLOCK)


class QuantFormat(NamedTuple):
    """How a quantized matrix is represented: its elements, and the scales that go with them.

    A value is its element times an inverse scale. A format is hashable, and serves as its own cache key. One whose
    scales take a byte each is *microscaled*, and `microscaling.py` describes its layout.
    """

    dtype: torch.dtype  # The type of the elements.
    block: tuple[int, int] | None = None  # The rows and columns that share a scale. None means the whole tensor.
    power_of_two: bool = False  # Whether FP32 scales are rounded down to powers of two.
    scale_dtype: torch.dtype = torch.float32
    per_row: bool = False  # Whether each row has a scale. The columnwise copy then has one for the whole tensor.
    hadamard: bool = False  # Whether the columnwise copy is transformed before it is rounded.

    @property
    def is_microscaled(self) -> bool:
        return self.scale_dtype != torch.float32

    @property
    def per_tensor(self) -> bool:
        """Whether the whole matrix has one scale."""
        return self.block is None and not self.per_row

    @property
    def rowwise(self) -> "QuantFormat":
        """The format of a matrix itself, as opposed to that of its columnwise copy."""
        return self._replace(hadamard=False) if self.hadamard else self

    @property
    def columnwise(self) -> "QuantFormat":
        """The format of a matrix's columnwise copy. A GEMM cannot take scales along the dimension that it sums over."""
        return self._replace(per_row=False) if self.per_row else self

    @property
    def max(self) -> float:
        """The largest finite element."""
        return 6.0 if self.dtype == E2M1 else torch.finfo(self.dtype).max

    @property
    def granularity(self) -> str:
        """The name by which the kernels know what shares a scale: "tensor", "row", or a block such as "1x128"."""
        if self.block is None:
            return "row" if self.per_row else "tensor"
        return "{}x{}".format(*self.block)

    @property
    def elements_per_byte(self) -> int:
        return 2 if self.dtype == E2M1 else 1

    @property
    def scale_span(self) -> int:
        """The elements of a row that one stored scale serves, in a microscaled format. A wider block repeats it."""
        return 16 if self.dtype == E2M1 else 32

    def scale_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        """Returns the shape of a matrix's FP32 scales, in the layout that cuBLAS reads.

        tensor    `[inverse scale, scale]`
        row       inverse scales `[rows]`
        1x128     inverse scales `[columns / 128, aligned(rows)]`
        128x128   inverse scales `[rows / 128, columns / 128]`
        """
        assert not self.is_microscaled
        if self.block is None:
            return (rows,) if self.per_row else (2,)
        height, width = self.block
        if height == 1:
            return ceil_div(columns, width), aligned(rows)
        return ceil_div(rows, height), ceil_div(columns, width)


class Cast(NamedTuple):
    """How a tensor is rounded to a format.

    The scale is `limit / max(amax, epsilon)`, from the current amax of the tensor or of each block, unless a delayed
    `scale` is given. The tensor's largest finite magnitude is folded into the scalar `amax`, if there is one.
    """

    format: QuantFormat
    limit: float
    epsilon: float = 0.0
    scale: Tensor | None = None
    amax: Tensor | None = None
    known_amax: Tensor | None = None  # From an earlier kernel: the amax, or with `per_row`, `[amax, *row amaxes]`.
    stochastic: bool = False  # Whether it rounds up or down at random, which is right on average.
    seed: Tensor | None = None  # For that, an int64 scalar on the device. Without one, each cast draws its own.

    @staticmethod
    def to(format: QuantFormat) -> "Cast":
        """Returns the cast that uses the whole range of `format`."""
        return Cast(format, format.max)

    def with_state(self, scale: Tensor | None = None, amax: Tensor | None = None) -> "Cast":
        """Returns this cast with these tensors and no others. With neither, the result is a cache key."""
        return Cast(self.format, self.limit, self.epsilon, scale, amax, None, self.stochastic)

    def drawn_seed(self, device: torch.device) -> Tensor | None:
        """Returns the seed of one stochastic cast, or None if it rounds to nearest."""
        if not self.stochastic:
            return None
        return new_seed(device) if self.seed is None else self.seed
