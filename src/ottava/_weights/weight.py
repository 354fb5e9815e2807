"""The one interface through which a block uses a weight `[out, in]`, however that is held.

A module resolves its parameters to a `Weight` once for each call, with `weight_of`. A `Weight` is a named tuple of
plain tensors and plain data, so that it can be a block's input. To add a way of holding weights, write one more class
with these methods, and return it from `weight_of`. Its gradient reaches only the fields that `WeightGrads` names.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.formats import BLOCK, Cast, QuantFormat
from ottava._core.operands import Operand, Outputs, OutputSpec
from ottava._core.tensors import joined
from ottava._ops import Ops, reference
from ottava._weights.fp8_weight import Fp8Weight
from ottava._weights.main_grad import main_grad_proxy
from ottava._weights.sharded import ToGatherInFp8, without_gathering

# How long a weight's memory lasts: for good, until the module's call ends (as under FSDP), or for this call alone.
Lifetime = Literal["parameter", "gathered", "temporary"]


class GradientLayout(NamedTuple):
    """How the gradient of a weight or a bias is to be delivered."""

    dtype: torch.dtype
    heights: tuple[int, ...] = ()  # The rows of each parameter that gets a part of it.
    transposed: bool = False  # Whether it lies in memory as `[in, out]`, as its weight does.

    @staticmethod
    def of(parts: Sequence[Tensor], transposed: bool = False) -> "GradientLayout | None":
        """Returns the layout for these parameters, one below another, or None if none of them is learned."""
        dtype = next((part.dtype for part in parts if part.requires_grad), None)
        return None if dtype is None else GradientLayout(dtype, tuple(map(len, parts)), transposed)

    def split(self, grad: Tensor) -> tuple[Tensor, ...]:
        """Returns each parameter's part of the gradient."""
        return grad.split_with_sizes(self.heights) if len(self.heights) > 1 else (grad,) * len(self.heights)


class Weight(Protocol):
    @property
    def shape(self) -> tuple[int, int]:
        """The output and the input features."""

    @property
    def proxy(self) -> Tensor | None:
        """A tensor without memory that receives the gradient in place of the parameters, and passes it on."""

    @property
    def is_quantized(self) -> bool:
        """Whether it is held in the FP8 that the GEMM reads, so that the forward pass has nothing to cast."""

    def outputs(self, ops: Ops, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
        """Returns the GEMM operands that `spec` asks for: rowwise for the forward pass, and columnwise for dgrad."""

    def keeps_columnwise(self, cast: Cast | None, tokens: int, lean: bool) -> bool:
        """Returns whether the forward pass should make the columnwise operand and save it, in place of the weight."""

    def gradient_layout(self) -> GradientLayout | None:
        """Returns how its gradient is to be delivered, or None if it needs none."""

    def values(self) -> Tensor:
        """Returns the matrix in high precision. It is differentiable unless there is a `proxy`."""

    def _replace(self, *, proxy: Tensor | None) -> "Weight": ...


class WeightGrads(NamedTuple):
    """The gradients of the tensors in a `Weight`, by the names of its fields."""

    parts: tuple[Tensor, ...]
    proxy: Tensor


class PlainWeight(NamedTuple):
    """A weight in high precision, whose rows may be split among several parameters."""

    parts: tuple[Tensor, ...]
    proxy: Tensor | None = None
    lifetime: Lifetime = "parameter"

    @property
    def shape(self) -> tuple[int, int]:
        return sum([part.shape[0] for part in self.parts]), self.parts[0].shape[1]

    @property
    def is_quantized(self) -> bool:
        return False

    def outputs(self, ops: Ops, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
        if len(self.parts) > 1:
            return ops.cast_stacked([part.detach().contiguous() for part in self.parts], dtype, spec)
        data = self.parts[0].detach()
        if not self._is_transposed:
            return ops.cast(data.contiguous(), dtype, spec)
        columnwise, rowwise, _ = ops.cast(data.t(), dtype, OutputSpec(spec.cast, spec.columnwise, spec.rowwise))
        return Outputs(rowwise, columnwise if spec.columnwise else None)

    def keeps_columnwise(self, cast: Cast | None, tokens: int, lean: bool) -> bool:
        if self.lifetime != "parameter":
            return self.lifetime == "temporary"
        # Keeping the transpose saves reading the weight again. That is worth it while it is smaller than the input.
        return not lean and (len(self.parts) == 1 if cast is None else self.shape[0] < tokens)

    def gradient_layout(self) -> GradientLayout | None:
        if self.proxy is not None:
            return GradientLayout(self.proxy.dtype, transposed=self._is_transposed)
        return GradientLayout.of(self.parts, self._is_transposed)

    def values(self) -> Tensor:
        return joined(self.parts)

    @property
    def _is_transposed(self) -> bool:
        """Whether this is the transpose of one matrix `[in, out]`, as a `Conv1D` holds."""
        first = self.parts[0]
        return len(self.parts) == 1 and not first.is_contiguous() and first.t().is_contiguous()


class StoredWeight(NamedTuple):
    """A weight that is held in FP8 alone. Its rows may be split among several `Fp8Weight`s that `can_join`."""

    operands: tuple[Operand, ...]
    dtype: torch.dtype
    proxy: Tensor | None = None
    recast: bool = False  # Whether the recipe has another kind of scaling, so that each pass widens and casts it.

    @property
    def shape(self) -> tuple[int, int]:
        return sum([part.data.shape[0] for part in self.operands]), self.operands[0].data.shape[1]

    @property
    def is_quantized(self) -> bool:
        return not self.recast

    def outputs(self, ops: Ops, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
        if self.recast:
            return PlainWeight(tuple([ops.widen(part, self.dtype) for part in self.operands])).outputs(ops, dtype, spec)
        whole = self._joined(ops)
        if not spec.columnwise:
            return Outputs(whole)
        return Outputs(whole, Operand(ops.widen(whole, dtype).t()) if spec.cast is None else ops.transpose(whole))

    def keeps_columnwise(self, cast: Cast | None, tokens: int, lean: bool) -> bool:
        return False

    def gradient_layout(self) -> GradientLayout | None:
        return None if self.proxy is None else GradientLayout(self.proxy.dtype)

    def values(self) -> Tensor:
        return joined([reference.widen(part, self.dtype) for part in self.operands])

    def _joined(self, ops: Ops) -> Operand:
        first, *others = self.operands
        if not others:
            return first
        if first.block is None:
            return ops.join_stored(self.operands)
        scales = joined([part.scales for part in self.operands if part.scales is not None])
        return Operand(joined([part.data for part in self.operands]), scales, first.format)


def is_stored(parameter: Tensor) -> bool:
    """Returns whether a parameter is held in FP8: for good, or since FSDP2 gathered it so."""
    return type(parameter) is Fp8Weight


def can_join(parameters: Sequence[Any]) -> bool:
    """Returns whether these parameters can be the rows of one weight, with no value rounded again."""
    first, *others = parameters
    if not others or not any(map(is_stored, parameters)):
        return len({type(part) is ToGatherInFp8 for part in parameters}) == 1
    if not all(is_stored(part) and part.format.block == first.format.block for part in parameters):
        return False
    if first.format.block is None:
        return all(part.format.power_of_two for part in parameters)
    return not any(len(part) % BLOCK for part in parameters[:-1])


def weight_of(
    parameters: Sequence[Any], cast: Cast | None, under_fsdp: bool = False, overwrite_main_grad: bool | None = None
) -> Weight:
    """Returns the weight that has these parameters as its rows, for a call in which the recipe gives it this `cast`.

    `under_fsdp` says that FSDP frees the parameters after the call. Unless `overwrite_main_grad` is None, the gradient
    goes into each parameter's `main_grad`.
    """
    first, proxy = parameters[0], None
    if overwrite_main_grad is not None and torch.is_grad_enabled() and any(p.requires_grad for p in parameters):
        proxy = main_grad_proxy(parameters, overwrite_main_grad)
    if is_stored(first):
        if proxy is None and torch.is_grad_enabled() and any(part.requires_grad for part in parameters):
            proxy = _GradientProxy.apply(*parameters)
        operands = tuple([part.operand for part in parameters])
        return StoredWeight(operands, first.dtype, proxy, cast is not None and _needs_recast(first.format, cast.format))
    if type(first) is ToGatherInFp8:
        parameters = list(map(without_gathering, parameters))
    return PlainWeight(tuple(parameters), proxy, "gathered" if under_fsdp else "parameter")


def _needs_recast(stored: QuantFormat, wanted: QuantFormat) -> bool:
    """Returns whether a GEMM in the `wanted` format cannot read a `stored` weight as it is, and warns if so."""
    if wanted.is_microscaled:
        warn_once("No weight is stored in MXFP8 or NVFP4, so each pass widens and casts FP8 weights, which is slower.")
    elif bool(wanted.block) != bool(stored.block):
        warn_once(
            "FP8 weights were stored for another kind of scaling than the recipe's, so each call rounds them again, "
            "which is slower and less accurate. Pass the same recipe where they are made."
        )
    else:
        return False
    return True


class _GradientProxy(torch.autograd.Function):
    """Gives a plain tensor of zeros, without memory, whose gradient goes to parameters that no kernel can read."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        first, ctx.heights = parameters[0], [len(part) for part in parameters]
        return torch.zeros((), dtype=first.dtype, device=first.device).expand(sum(ctx.heights), *first.shape[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.split_with_sizes(ctx.heights) if len(ctx.heights) > 1 else (grad,)
