"""Tensor parallelism as in Megatron-LM: the collectives on either side of a block whose weights are sharded.

Only high precision crosses between ranks, so no rank needs another's scales.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ottava._device import check_group
from ottava._torch_internals import operators_are_watched


class TensorParallel(NamedTuple):
    """Under `sequence` parallelism, each rank holds its share of dimension 0 outside the blocks."""

    group: Any = None
    size: int = 1
    sequence: bool = False

    @staticmethod
    def of(group: Any, size: int, sequence: bool | None) -> "TensorParallel":
        check_group("tp_group", group)
        size = size if group is None else dist.get_world_size(group)
        if size < 1:
            raise ValueError(f"tp_size must be at least 1, and this rank must be in tp_group, but the size is {size}")
        return TensorParallel(group, size, bool(sequence) and size > 1)

    def bound_to(self, group: Any) -> "TensorParallel":
        check_group("tp_group", group)
        if group is not None and (size := dist.get_world_size(group)) != self.size:
            raise ValueError(f"The module was built with tp_size={self.size}, but tp_group has {size} ranks")
        return self._replace(group=group)

    def share(self, name: str, total: int) -> int:
        if total % self.size:
            raise ValueError(f"{name} ({total}) must be a multiple of tp_size ({self.size})")
        return total // self.size

    def check(self, x: Tensor, scattered: bool) -> None:
        """`scattered` says that a result with the rows of `x` is to be shared out."""
        if self.group is None:
            raise RuntimeError("A module with tp_size above 1 needs tp_group. Call set_tensor_parallel_group first")
        if self.sequence and x.ndim < 2:
            raise ValueError(
                f"With sequence_parallel, the input must have a sequence dimension, not be {list(x.shape)}"
            )
        if self.sequence and scattered:
            self.share("With sequence_parallel, the input's first dimension", len(x))

    def gathered(self, shape: Sequence[int]) -> Sequence[int]:
        return (shape[0] * self.size, *shape[1:]) if self.sequence else shape

    def scattered(self, shape: Sequence[int]) -> Sequence[int]:
        return (shape[0] // self.size, *shape[1:]) if self.sequence else shape

    def enter(self, x: Tensor) -> Tensor:
        """The whole input, on every rank. Its gradient is summed over them."""
        return _Exchange.apply(x, self, _whole, _summed)

    def leave(self, partial: Tensor, bias: Tensor | None) -> Tensor:
        """The sum of every rank's result, and of one bias."""
        total = _Exchange.apply(partial, self, _summed, _whole)
        return total if bias is None else total + bias.to(total.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorParallel":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorParallel, (None, self.size, self.sequence)  # A group does not outlive its processes.


ALONE = TensorParallel()


def _whole(x: Tensor, parallel: TensorParallel) -> Tensor:
    if not parallel.sequence:
        return x.detach()
    result = x.new_empty(len(x) * parallel.size, *x.shape[1:])
    dist.all_gather_into_tensor(result, x.contiguous(), parallel.group)
    return result


def _summed(x: Tensor, parallel: TensorParallel) -> Tensor:
    if parallel.sequence:
        result = x.new_empty(len(x) // parallel.size, *x.shape[1:])
        dist.reduce_scatter_tensor(result, x.contiguous(), group=parallel.group)
        return result
    # A block has just made it, so nothing else reads it, unless selective checkpointing has kept it.
    result = x.clone(memory_format=torch.contiguous_format) if operators_are_watched() else x.contiguous().detach()
    dist.all_reduce(result, group=parallel.group)
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parallel: TensorParallel, forward: Any, adjoint: Any) -> Tensor:
        ctx.parallel, ctx.adjoint = parallel, adjoint
        return forward(x, parallel)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(grad, ctx.parallel), None, None, None
