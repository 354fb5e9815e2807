"""The collectives inside a block, for tensor parallelism as in Megatron-LM.

Sums cross between ranks in high precision. Under sequence parallelism, tokens are gathered in FP8 if the recipe has one
scale for a tensor: the ranks agree on the scale, each casts its own tokens, and they gather the bytes. With finer
scales the columnwise copy would need a gather of its own, which would save nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.formats import Cast
from ottava._core.operands import Outputs, OutputSpec, required
from ottava._core.sizes import ALIGNMENT
from ottava._core.tensors import require_group
from ottava._ops import Ops, reference
from ottava._ops.reference.amax import scale_for


class TensorParallel(NamedTuple):
    """The ranks that share a weight. Under `sequence` parallelism, each holds a share of dimension 0 between blocks."""

    group: Any = None
    size: int = 1
    sequence: bool = False

    @staticmethod
    def of(group: Any, size: int, sequence: bool | None) -> "TensorParallel":
        """Returns the ranks that a module's arguments describe. The `group`, if it is given, decides the size."""
        require_group("tp_group", group)
        size = size if group is None else dist.get_world_size(group)
        if size < 1:
            raise ValueError(f"tp_size must be at least 1, and this rank must be in tp_group, but the size is {size}")
        return TensorParallel(group, size, bool(sequence) and size > 1)

    def share(self, name: str, total: int) -> int:
        """Returns one rank's share of `total`, which must divide evenly."""
        if total % self.size:
            raise ValueError(f"{name} ({total}) must be a multiple of tp_size ({self.size})")
        return total // self.size

    def check(self, x: Tensor, scattered: bool) -> None:
        """Raises unless a block can run on `x`. `scattered` says that a result with its rows is to be shared out."""
        if self.group is None:
            raise RuntimeError("A module with tp_size above 1 needs tp_group. Call set_tensor_parallel_group first")
        if self.sequence and x.ndim < 2:
            raise ValueError(
                f"With sequence_parallel, the input must have a sequence dimension, not be {list(x.shape)}"
            )
        if self.sequence and scattered:
            self.share("With sequence_parallel, the input's first dimension", len(x))

    def gathered(self, shape: Sequence[int]) -> Sequence[int]:
        """Returns the shape of what `gather` makes of a tensor with this shape."""
        return (shape[0] * self.size, *shape[1:]) if self.sequence else shape

    def scattered(self, shape: Sequence[int]) -> Sequence[int]:
        """Returns the shape of what `reduce` makes of a tensor with this shape."""
        return (shape[0] // self.size, *shape[1:]) if self.sequence else shape

    def gather(self, ops: Ops, x: Tensor) -> Tensor:
        """Returns all ranks' tokens of the contiguous `x`. Without sequence parallelism, each rank has them already."""
        return ops.one_step(self._all_gather, x) if self.sequence else x

    def gathers_in_fp8(self, x: Tensor, spec: OutputSpec) -> bool:
        """Returns whether `cast_and_gather` can make the outputs that `spec` asks for. All ranks agree on that."""
        has_one_scale = spec.cast is not None and spec.cast.format.per_tensor
        return self.sequence and has_one_scale and x.numel() > 0 and x.shape[:-1].numel() * self.size % ALIGNMENT == 0

    def cast_and_gather(self, ops: Ops, x: Tensor, spec: OutputSpec) -> tuple[Outputs, Outputs]:
        """Casts this rank's tokens and all-gathers the bytes. Returns the gathered outputs, and this rank's own."""
        cast: Any = spec.cast
        if cast.scale is None:
            scale = ops.one_step(partial(self._agreed_scale, cast.with_state()), x)
        else:
            scale = ops.one_step(self._smallest, cast.scale)
        own = ops.cast(x, x.dtype, OutputSpec(cast.with_state(scale, cast.amax)))
        rowwise = required(own.rowwise)._replace(data=ops.one_step(self._all_gather_bytes, required(own.rowwise).data))
        return Outputs(rowwise, ops.transpose(rowwise) if spec.columnwise else None), own

    def reduce(self, ops: Ops, x: Tensor) -> Tensor:
        """Returns this rank's tokens of the sum over all ranks of the contiguous `x`, which it may overwrite."""
        if self.size == 1:
            return x
        if self.sequence:
            return ops.one_step(self._reduce_scatter, x)
        # Selective checkpointing may have kept the product.
        return ops.one_step(self._all_reduce, x.clone() if torch_internals.selective_checkpoint_is_active() else x)

    def _all_gather(self, x: Tensor) -> Tensor:
        dist.all_gather_into_tensor(result := x.new_empty(self.gathered(x.shape)), x, self.group)
        return result

    def _all_gather_bytes(self, x: Tensor) -> Tensor:
        result = x.new_empty(self.gathered(x.shape))
        dist.all_gather_into_tensor(result.view(torch.uint8), x.view(torch.uint8), self.group)
        return result

    def _agreed_scale(self, cast: Cast, x: Tensor) -> Tensor:
        amax = torch.linalg.vector_norm(x.nan_to_num(0.0, 0.0, 0.0), torch.inf).float()
        return self._smallest(scale_for(amax.clamp(min=torch.finfo(torch.float32).tiny), cast))  # Zeros suit any scale.

    def _smallest(self, scale: Tensor) -> Tensor:
        dist.all_reduce(result := scale.clone(), dist.ReduceOp.MIN, self.group)
        return result

    def _reduce_scatter(self, x: Tensor) -> Tensor:
        dist.reduce_scatter_tensor(result := x.new_empty(self.scattered(x.shape)), x, group=self.group)
        return result

    def _all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self.group)
        return x

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorParallel":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorParallel, (None, self.size, self.sequence)  # A group does not outlive its processes.


ALONE = TensorParallel()


@dataclass(frozen=True)
class Comm:
    """The ranks that share a block's first weight by its output features, and its last weight by its input features."""

    column: TensorParallel = ALONE
    row: TensorParallel = ALONE

    @property
    def is_column_parallel(self) -> bool:
        return self.column.size > 1

    def output_shape(self, input_shape: Sequence[int], width: int) -> Sequence[int]:
        """Returns the shape of the block's result on this rank."""
        return self.row.scattered(self.column.gathered((*input_shape[:-1], width)))

    def reduce_input_grad(self, ops: Ops, grad: Tensor) -> Tensor:
        """Returns the gradient of this rank's input, given what this rank's shard of the weight adds to it."""
        return self.column.reduce(ops, grad)

    def reduce_output(self, ops: Ops, y: Tensor) -> Tensor:
        """Returns this rank's result, given what this rank's shard of the weight adds to it."""
        return self.row.reduce(ops, y)


NO_COMM = Comm()


def gather_outside(x: Tensor, parallel: TensorParallel) -> Tensor:
    """Returns what `parallel.gather` does, with autograd, for use outside a block."""
    return _Collective.apply(x, parallel.gather, parallel.reduce)


def reduce_outside(x: Tensor, parallel: TensorParallel) -> Tensor:
    """Returns what `parallel.reduce` does, with autograd, for use outside a block."""
    return _Collective.apply(x if parallel.sequence else x.clone(), parallel.reduce, parallel.gather)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: Any, adjoint: Any) -> Tensor:
        ctx.adjoint = adjoint
        return collective(reference, x.contiguous()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(reference, grad.contiguous()), None, None
