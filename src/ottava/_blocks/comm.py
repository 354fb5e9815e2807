"""The collectives inside a block, for tensor parallelism as in Megatron-LM.

Under tensor parallelism a block hands its input to `Comm.cast_input`, and gets back the operands of its first GEMM.
Only high precision crosses between ranks, so no rank needs another's scales. A gather in FP8 would go there: the ranks
would agree on a scale, cast, and gather the bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.operands import Outputs, OutputSpec
from ottava._core.tensors import require_group
from ottava._ops import Ops, reference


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

    def cast_input(self, ops: Ops, x: Tensor, spec: OutputSpec) -> tuple[Outputs, Tensor]:
        """Returns the outputs that `spec` asks for of all ranks' tokens, and those tokens in high precision."""
        x = self.column.gather(ops, x)
        return ops.cast(x, x.dtype, spec), x

    def reduce_input_grad(self, ops: Ops, grad: Tensor) -> Tensor:
        """Returns the gradient of this rank's input, given what this rank's shard of the weight adds to it."""
        return self.column.reduce(ops, grad)

    def reduce_output(self, ops: Ops, y: Tensor) -> Tensor:
        """Returns this rank's result, given what this rank's shard of the weight adds to it."""
        return self.row.reduce(ops, y)

    def gather_output_grad(self, ops: Ops, grad: Tensor) -> Tensor:
        """Returns the gradient of all ranks' tokens of the result."""
        return self.row.gather(ops, grad)


NO_COMM = Comm()


def gather_outside(x: Tensor, parallel: TensorParallel) -> Tensor:
    """Returns all ranks' tokens of `x`, with autograd. This is for a module that returns its gathered input."""
    return _Gather.apply(x, parallel)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parallel: TensorParallel) -> Tensor:
        ctx.parallel = parallel
        return parallel.gather(reference, x.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.parallel.reduce(reference, grad.contiguous()), None
