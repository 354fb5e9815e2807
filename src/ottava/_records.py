"""Plain data that the layers of the library pass to each other."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
BLOCK = 128  # Elements along each side of a scaling block.
STRIP, PART = 16, 128  # A warp of the streamed GEMM takes so many rows of a weight at a time, and so much of each.
STASH_GROUP = 64  # Elements that share a scale in a compressed `Stash`.
FEW_ROWS = 64  # Up to here a GEMM takes as long as reading its weight does.
ALIGNMENT = 16  # FP8 GEMMs need their reduction and output widths to be multiples of this.

# How a GEMM sums FP8 products: on the tensor cores alone, the same unless the sum is long, or promoted to FP32.
Accumulate = Literal["fast", "bounded", "promoted"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(count: int) -> int:
    return ceil_div(count, ALIGNMENT) * ALIGNMENT


def span(x: Tensor) -> int:
    """The elements from its first to its last."""
    return 1 + sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])


class Cast(NamedTuple):
    """How one tensor becomes FP8.

    Without a `scale`, it is `limit / max(amax, epsilon)` of the tensor in hand, or of each block of it.
    """

    dtype: torch.dtype
    limit: float
    epsilon: float = 0.0
    power_of_two: bool = False
    block: int = 0  # 0: one scale for the tensor. 1: one for each 1x128 strip. 2: one for each 128x128 square.
    scale: Tensor | None = None
    amax: Tensor | None = None  # The largest finite magnitude is folded into this scalar.

    @property
    def rule(self) -> tuple[object, ...]:
        """All but its tensors."""
        return self[:5]

    def again(self, scales: Tensor) -> "Cast":
        """The cast that repeats the one that gave a `Matrix` these `scales`, and records nothing."""
        return self if self.block else Cast(self.dtype, self.limit, scale=scales[1])


class Matrix(NamedTuple):
    """A GEMM operand `[n, k]`, where k is summed over. It owns the scales that it was made with.

    `scales` is None for high precision. Otherwise it is, by `block`: 0, `[1 / scale, scale]`; 1, inverse scales
    `[k / 128, aligned(n)]`; 2, inverse scales `[n / 128, k / 128]`.
    """

    data: Tensor
    scales: Tensor | None = None
    block: int = 0

    @staticmethod
    def stored(data: Tensor, scales: Tensor) -> "Matrix":
        """A weight that is stored in FP8. It has one scale, or one for each square."""
        return Matrix(data, scales, 2 if scales.ndim == 2 else 0)

    @property
    def is_stored(self) -> bool:
        """With one scale. What has just been cast has that scale's inverse too."""
        return self.scales is not None and self.scales.shape == (1,)


class Want(NamedTuple):
    """The forms in which an operation should deliver its result. No `cast` means high precision."""

    cast: Cast | None = None
    rows: bool = True
    columns: bool = False
    sums: bool = False


class Forms(NamedTuple):
    """A result `[tokens, width]` in the forms that were wanted.

    `columns` is the transpose; in FP8 it is a copy, padded with zeros to `aligned(tokens)`. `sums` holds FP32
    partial sums `[parts, width]` of the unquantized rows, for `sum_partials` to finish.
    """

    rows: Matrix | None = None
    columns: Matrix | None = None
    sums: Tensor | None = None

    @staticmethod
    def plain(data: Tensor, want: Want, sums: Tensor | None = None) -> "Forms":
        return Forms(Matrix(data), Matrix(data.t()) if want.columns else None, sums)


class Stash(NamedTuple):
    """An activation's input, kept for backward: as it is, or in E4M3 with inverse scales `[groups, aligned(tokens)]`.

    A group is 64 neighbours in a row. Each half of a gated input starts a new group.
    """

    data: Tensor
    scales: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm subtracts the mean; RMSNorm does not.
    zero_centered_gamma: bool


class Dropout(NamedTuple):
    """The mask is a function of `seed`, an int64 scalar on the device, and of each element's row and column."""

    seed: Tensor
    rate: float


class Activation(NamedTuple):
    """`function(x)`, or if gated, `function(a) * b` over the halves `[a | b]` of a row."""

    function: str  # gelu, swish, relu, srelu or sigmoid
    gated: bool = False
    alpha: float = 1.0  # swish is x * sigmoid(alpha * x)
    limit: float | None = None  # Clamps a from above and b on both sides, then adds `offset` to b.
    offset: float = 0.0


class Rotary(NamedTuple):
    """FP32 angles `[positions, rotated channels]` for queries and keys."""

    query: Tensor
    key: Tensor
    interleaved: bool


class Heads(NamedTuple):
    """How a packed projection `[batch, sequence, width]`, or sequence first, holds its queries, keys and values."""

    heads: int
    groups: int
    dim: int
    interleaved: bool  # Each group's queries, key and value together, or all queries, all keys, all values.
    batch_first: bool

    @property
    def width(self) -> int:
        return (self.heads + 2 * self.groups) * self.dim


class Chip(NamedTuple):
    """What the choice of kernels and tiles depends on."""

    capability: int  # 90 for compute capability 9.0
    processors: int


class Update(NamedTuple):
    """How an amax history becomes a scale: `limit` over the largest or the most recent amax."""

    limit: float
    most_recent: bool
