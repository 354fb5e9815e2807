"""The weights that FSDP2 gathers in FP8, through its `fsdp_pre_all_gather` and `fsdp_post_all_gather`.

There are two kinds. A weight that trains is held in high precision, and each rank rounds its own rows before a gather.
A frozen FP8 weight is held as its codes, and each rank has all of its scales. Gathered, both are an `Fp8Weight`.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ottava._core import torch_internals
from ottava._core.formats import BLOCK, Cast
from ottava._core.sizes import ceil_div
from ottava._ops.reference.amax import scale_for

_aten = torch.ops.aten
# The operators by which FSDP makes, moves and pads a shard. Their results must stay of the same class.
_MOVES = _aten.new_zeros, _aten.new_empty, _aten.empty_like, _aten._to_copy, _aten._pin_memory, _aten.clone
_VIEWS = _aten.detach, _aten.alias, _aten.slice, _aten.split, _aten.view
_UNREADABLE = (
    "This is one rank's part of a frozen weight that is stored in FP8, and only FSDP's gather can use it. Read or "
    "change the weight before fully_shard, or go through the model's state dict, in FP8."
)


class Gathering(NamedTuple):
    """How a weight is gathered."""

    cast: Cast
    whole: Callable[[Tensor, Tensor, Cast, torch.dtype], Any]  # The class `Fp8Weight`, whose module imports this one.
    inverse_scales: Tensor | None = None  # Those of the whole weight, if it is held in FP8.


class ToGatherInFp8(Tensor):
    """A weight, or one rank's shard of it, that FSDP2 has yet to all-gather in FP8.

    Its memory is `held`: values in high precision, or the FP8 elements of a frozen weight.
    """

    held: Tensor
    gathering: Gathering
    __torch_function__ = torch_internals.no_torch_function

    def __new__(cls, held: Tensor, gathering: Gathering, dtype: torch.dtype | None = None) -> "ToGatherInFp8":
        self = torch_internals.wrapper_like(cls, held, dtype or held.dtype)
        self.held, self.gathering = held, gathering
        return self

    @property
    def is_frozen(self) -> bool:
        return self.gathering.inverse_scales is not None

    def element_size(self) -> int:
        return self.held.element_size()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, first = operator.overloadpacket, kwargs or {}, args[0]
        if isinstance(first, cls) and name in (*_MOVES, *_VIEWS):
            return first.like(operator, *args[1:], **kwargs)
        copies_codes = name is _aten.copy_ and all(isinstance(x, cls) and x.is_frozen for x in args[:2])

        def held(x: Tensor) -> Tensor:
            if isinstance(x, cls) and x.is_frozen and not (copies_codes or name is _aten.is_pinned):
                raise RuntimeError(_UNREADABLE)
            return x.held if isinstance(x, cls) else x

        args, kwargs = torch_internals.map_tensors(held, (args, kwargs))
        return operator(*args, **kwargs)

    def like(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the result of an operator that moves or views what is held."""
        scales, dtype = self.gathering.inverse_scales, None
        if scales is not None:
            dtype = kwargs.pop("dtype", None) or self.dtype

        def wrapped(held: Tensor) -> Tensor:
            if scales is None or scales.device == held.device:
                return ToGatherInFp8(held, self.gathering, dtype)
            moved = torch.ones_like(scales, device=held.device) if scales.is_meta else scales.to(held.device)
            return ToGatherInFp8(held, self.gathering._replace(inverse_scales=moved), dtype)

        return torch_internals.map_tensors(wrapped, operator(self.held, *args, **kwargs))

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, stride: Any, module: nn.Module, policy: Any
    ) -> tuple[tuple[Tensor], tuple[Tensor, torch.Size]]:
        """Returns this rank's codes, padded as the others' are, and the scales and the shape of the whole weight."""
        if self.shape[1:] != shape[1:]:
            raise NotImplementedError("A weight can be gathered in FP8 only if FSDP shards its dimension 0")
        codes, (cast, _, scales), height = self.held, self.gathering, ceil_div(shape[0], mesh.size())
        if scales is None:
            codes, scales = _rounded(codes, mesh.get_local_rank() * height, shape, cast, mesh.get_group())
        codes = codes.contiguous().view(torch.uint8)
        if len(codes) < height:
            codes = F.pad(codes, (0, 0) * (len(shape) - 1) + (0, height - len(codes)))
        return (codes,), (scales, shape)

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], described: tuple[Tensor, torch.Size], dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[()]] | None:
        """Returns the whole weight at the first gather. Later ones refill the memory of that one, which is `out`."""
        (scales, shape), (cast, whole, _) = described, self.gathering
        if scales.is_cuda:
            scales.record_stream(torch.cuda.current_stream(scales.device))  # FSDP's own stream made them.
        if out is None:
            return whole(outputs[0][: shape[0]].view(cast.format.dtype), scales.clone(), cast, dtype), ()
        # Backward has saved these scales. They are the same again, so autograd must not count the write.
        getattr(out, "_local_tensor", out).inverse_scales.data.copy_(scales)
        return None

    def tolist(self) -> Any:
        return torch.add(self.detach(), 0).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return torch.add(self, 0).numpy(force=force)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, ToGatherInFp8):
            if self.is_frozen:
                raise RuntimeError(_UNREADABLE)
            value = ToGatherInFp8(value.detach(), self.gathering)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.held, self.gathering = value.held, value.gathering

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:  # type: ignore[override]
        rebuild, arguments = self.__reduce_ex__(0)
        return rebuild(*copy.deepcopy(arguments, memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (self.held, self.gathering, self.dtype, isinstance(self, nn.Parameter), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ToGatherInFp8({self.held!r})"


def _rebuild(held: Tensor, gathering: Gathering, dtype: torch.dtype, parameter: bool, learned: bool) -> Tensor:
    weight = ToGatherInFp8(held, gathering, dtype)
    return nn.Parameter(weight, learned) if parameter else weight


def _rounded(part: Tensor, start: int, shape: torch.Size, cast: Cast, group: Any) -> tuple[Tensor, Tensor]:
    """Returns the codes of the part of a weight that begins at `start`, and the inverse scales of the whole weight.

    The ranks agree on the amaxes first, so a block may span shards. Each expert of a 3-D weight has scales of its own.
    """
    (*experts, height, width), rows = shape, part.flatten(0, -2)
    block_height, block_width = cast.format.block or (height, width)
    across, down = ceil_div(width, block_width), ceil_div(shape[:-1].numel(), block_height)
    blocks = (F.pad(rows, (0, -width % BLOCK)) if width % block_width else rows).unflatten(1, (across, block_width))
    owners = (torch.arange(len(rows), device=part.device) + start * shape[1:-1].numel()) // block_height
    # What is not finite gives a scale of zero, and so NaN in every product. A maximum over ranks might drop a NaN.
    by_row = torch.linalg.vector_norm(blocks, torch.inf, 2).float().nan_to_num(torch.inf, torch.inf)
    amaxes = by_row.new_zeros(down, across).scatter_reduce_(0, owners[:, None].expand_as(by_row), by_row, "amax")
    dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
    scales = scale_for(amaxes, cast)
    codes = (blocks * scales[owners, :, None]).to(cast.format.dtype).flatten(1)[:, :width].reshape(part.shape)
    return codes, scales.reciprocal().view(*experts, *((-1, across) if cast.format.block else (1,)))


def without_gathering(parameter: Tensor) -> Tensor:
    """Returns the values inside a `ToGatherInFp8`, which pass their gradient on to it, or else the parameter."""
    return _Unwrap.apply(parameter) if isinstance(parameter, ToGatherInFp8) else parameter


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: ToGatherInFp8) -> Tensor:
        return weight.held.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
