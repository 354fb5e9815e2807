"""The weights of a grouped GEMM, one for each group, behind the interface of `Weight`.

They are either separate matrices or one parameter `[groups, out, in]`. A *transposed* one is `[groups, in, out]`.
Their operands are grouped matrices, and their gradient is the groups' one below another, in the weights' layout.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _ops
from ottava._core.formats import Cast
from ottava._core.operands import Operand, Outputs, OutputSpec
from ottava._core.tensors import joined
from ottava._weights.fp8_weight import require_stackable, widen_stack
from ottava._weights.weight import GradientLayout, StoredWeight, is_stored, weight_of


class WeightStack(NamedTuple):
    """The weights in high precision as `parts`, or else in FP8 as `stored`. Each of those is a matrix."""

    parts: tuple[Tensor, ...]
    stored: tuple[Operand, ...]
    proxy: Tensor | None
    num_groups: int
    shape: tuple[int, int]  # The output and the input features of one group.
    transposed: bool
    dtype: torch.dtype
    recast: bool  # As for a `StoredWeight`.

    @property
    def is_quantized(self) -> bool:
        return bool(self.stored) and not self.recast

    def outputs(self, ops: Any, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
        if not self.transposed:
            return self._as_held(ops, dtype, spec)
        columnwise, rowwise, _ = self._as_held(ops, dtype, OutputSpec(spec.cast, spec.columnwise, spec.rowwise))
        return Outputs(rowwise, columnwise if spec.columnwise else None)

    def keeps_columnwise(self, cast: Cast | None, tokens: int, lean: bool) -> bool:
        return False  # Experts hold most of a model's weights.

    def gradient_layout(self) -> GradientLayout | None:
        if self.proxy is not None:
            return GradientLayout(self.proxy.dtype, transposed=self.transposed)
        return GradientLayout.of(self.parts, self.transposed)

    def values(self) -> Tensor:
        return widen_stack(self._joined(), self.dtype) if self.stored else joined(self.parts)

    def _as_held(self, ops: _ops.GroupedOps, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
        """Returns the outputs of the weights in the orientation in which they are held."""
        if self.is_quantized and spec.cast is not None:
            whole = self._joined()
            dense = _ops.select(whole.data, use_reference=ops is _ops.reference_grouped)
            return Outputs(whole, dense.transpose(whole)._replace(is_stored=True) if spec.columnwise else None)
        parts = [self.values()] if self.stored else [part.contiguous() for part in self.parts]
        if spec.cast is None and len(parts) == 1:
            return Outputs.unquantized(parts[0].detach().to(dtype), spec)
        return ops.cast_groups(parts, self.num_groups, dtype, spec)

    def _joined(self) -> Operand:
        first = self.stored[0]
        codes = joined([part.data.view(torch.uint8) for part in self.stored]).view(first.data.dtype)
        scales = joined([torch.atleast_2d(part.scales) for part in self.stored])
        return first._replace(data=codes, scales=scales)


def stack_of(
    parameters: Sequence[Any],
    cast: Cast | None,
    transposed: bool = False,
    overwrite_main_grad: bool | None = None,
) -> WeightStack:
    """Returns the stack of these matrices, or of this one 3-D parameter. The other arguments are as for `weight_of`."""
    first = parameters[0]
    num_groups, (height, width) = len(first) if first.ndim == 3 else len(parameters), first.shape[-2:]
    if is_stored(first):
        require_stackable(first.format, height)
    weight: Any = weight_of(parameters, cast, overwrite_main_grad=overwrite_main_grad)
    stored = weight.operands if isinstance(weight, StoredWeight) else ()
    parts = () if stored else tuple([part.flatten(0, -2) for part in weight.parts])
    proxy = None if weight.proxy is None else weight.proxy.flatten(0, -2)
    shape = (width, height) if transposed else (height, width)
    return WeightStack(parts, stored, proxy, num_groups, shape, transposed, first.dtype, bool(stored) and weight.recast)
