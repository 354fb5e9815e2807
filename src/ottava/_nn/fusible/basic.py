"""The basic operations, other than the activations."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ottava._blocks.comm import TensorParallel, gather_outside, reduce_outside
from ottava._nn import checks, linear, norm
from ottava._nn.module import Device, Module
from ottava._scaling.delayed import slot_counts
from ottava._scaling.extra_state import SavedScales


class FusibleOperation(Module):
    """The base of the operations. One with extra inputs or outputs passes them through its `Sequential`."""

    num_extra_inputs = num_extra_outputs = 0


class BasicLinear(FusibleOperation, linear.Linear):
    """A linear layer without a bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: Any = None,
    ) -> None:
        super().__init__(
            *(in_features, out_features, sequence_parallel, accumulate_into_main_grad),
            tp_group=_ranks(tensor_parallel_group).group if tensor_parallel_mode else None,
            get_rng_state_tracker=rng_state_tracker_function,
            init_method=_as_in_pytorch,
            bias=False,
            params_dtype=dtype,
            parallel_mode=tensor_parallel_mode,
            device=device,
        )

    def _decoded(self, state: Any) -> SavedScales | None:
        """Returns saved scales in the slots of a module. Transformer Engine's operation lacks the last of each."""
        saved = super()._decoded(state)
        if saved is None or (len(saved.scale_fwd) + 1, len(saved.scale_bwd) + 1) != slot_counts(1):
            return saved
        return SavedScales(*(F.pad(x, (0, 1), value=float(x.ndim == 1)) for x in saved))


def _as_in_pytorch(weight: Tensor) -> None:
    nn.init.kaiming_uniform_(weight, a=5**0.5)


def _ranks(group: Any, sequence: bool = False) -> TensorParallel:
    """Returns the ranks of a group. To an operation, None means all ranks."""
    return TensorParallel.of(dist.group.WORLD if group is None else group, 1, sequence)


class Bias(FusibleOperation):
    """Adds a bias. With `tensor_parallel`, each rank of the group has a share of its `size`."""

    bias: Tensor

    def __init__(
        self,
        size: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: Any = None,
    ) -> None:
        super().__init__()
        size = _ranks(tensor_parallel_group).share("size", size) if tensor_parallel else size
        self._add_parameter("bias", (size,), nn.init.zeros_, dtype, device)
        if tensor_parallel:
            self._mark_sharded(0, "bias")

    def forward(self, input: Tensor) -> Tensor:
        x = checks.block_input(self, input, len(self.bias), self.bias)
        return x + self.bias.to(x.dtype)


class LayerNorm(FusibleOperation, norm.LayerNorm):
    """`ottava.LayerNorm` as an operation."""


class RMSNorm(FusibleOperation, norm.RMSNorm):
    """`ottava.RMSNorm` as an operation."""


class L2Normalization(FusibleOperation, norm.L2Normalization):
    """Divides each row by its length."""

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__(eps)


class Identity(FusibleOperation):
    """Returns its input."""

    def forward(self, input: Tensor) -> Tensor:
        return input


class Reshape(FusibleOperation):
    """Gives its input this shape."""

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, input: Tensor) -> Tensor:
        return input.reshape(self.shape)


class ConstantScale(FusibleOperation):
    """Multiplies by a number."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        return input * self.scale


class Dropout(FusibleOperation):
    """In training, zeroes each element with probability `p`, and scales the others up."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.dropout_probability = checks.rate("p", p)

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.dropout_probability, self.training)


class AddExtraInput(FusibleOperation):
    """Adds an extra input, such as a residual. With `in_place`, the sum goes into that input."""

    num_extra_inputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.in_place = in_place

    def forward(self, input: Tensor, extra: Tensor) -> Tensor:
        return extra.add_(input) if self.in_place else input + extra


class MakeExtraOutput(FusibleOperation):
    """Also returns its input as an extra output, as for a residual."""

    num_extra_outputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        return input, input


class _Collective(FusibleOperation):
    """The base of the operations that communicate."""

    _along_tokens: bool

    def __init__(self, process_group: Any = None) -> None:
        super().__init__()
        group, size, sequence = _ranks(process_group, self._along_tokens)
        self._shard(True, group, size, sequence, None)


class AllGather(_Collective):
    """Joins the inputs of all ranks along dimension 0."""

    _along_tokens = True

    def forward(self, input: Tensor) -> Tensor:
        if self._parallel.size == 1:
            return input
        self._parallel.check(input, scattered=False)
        return gather_outside(input, self._parallel)


class ReduceScatter(_Collective):
    """Sums the inputs of all ranks, and gives each rank its share of dimension 0."""

    _along_tokens = True

    def forward(self, input: Tensor) -> Tensor:
        if self._parallel.size == 1:
            return input
        self._parallel.check(input, scattered=True)
        return reduce_outside(input, self._parallel)


class AllReduce(ReduceScatter):
    """Sums the inputs of all ranks. Each rank is taken to compute the same from that, so the gradient is not summed."""

    _along_tokens = False

    def __init__(self, process_group: Any = None, reduce_in_backward: bool = True) -> None:
        super().__init__(process_group)
