"""The `GroupedOps` in plain PyTorch. The GEMMs read the counts on the host, and run group by group."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core.groups import Groups, padded_height, taken
from ottava._core.operands import Accumulate, MainGrad, Operand, Outputs, OutputSpec, SavedPreact
from ottava._core.specs import WeightedActivation
from ottava._core.tensors import joined
from ottava._ops import reference
from ottava._ops.reference import activations, microscaling
from ottava._ops.reference import replay as replay
from ottava._ops.reference.quantize import compress, dequantize, expand, grouped_outputs_of
from ottava._ops.reference.routing import combine as combine
from ottava._ops.reference.routing import invert as invert
from ottava._ops.reference.routing import lay_out as lay_out
from ottava._ops.reference.routing import reorder as reorder
from ottava._ops.reference.routing import row_dots as row_dots
from ottava._ops.reference.routing import take as take


def gather(x: Tensor, groups: Groups, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    return _outputs(take(x, groups.sources, groups.places.shape[1]).float(), groups, dtype, spec)


def cast_groups(parts: Sequence[Tensor], count: int, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    weights = joined(parts).unflatten(0, (count, -1)).float()
    height = padded_height(weights.shape[1])
    owners = torch.arange(count * height, device=weights.device) // height
    padded = F.pad(weights, (0, 0, 0, height - weights.shape[1]))
    return grouped_outputs_of(padded.flatten(0, 1), owners, count, dtype, spec)


def activate(
    preact: SavedPreact, f: WeightedActivation, groups: Groups, dtype: torch.dtype, spec: OutputSpec, save: bool
) -> tuple[Outputs, SavedPreact | None]:
    x = expand(preact, f.halves)
    return _outputs(weighted_activation(x, f, groups), groups, dtype, spec), compress(x, f.halves) if save else None


def weighted_activation(x: Tensor, f: WeightedActivation, groups: Groups) -> Tensor:
    """Returns `f(x)` for a grouped matrix in FP32. It is differentiable."""
    return activations.apply(f.activation, _as_halves(x, f)) * _row_weights(f, groups)


def activate_backward(
    grad: Tensor, preact: SavedPreact, f: WeightedActivation, groups: Groups, spec: OutputSpec
) -> tuple[Outputs, Tensor]:
    x = _as_halves(expand(preact, f.halves), f)
    result = activations.backward(f.activation, x, grad * _row_weights(f, groups))
    if f.interleaved:
        result = result.unflatten(1, (2, -1)).mT.flatten(1)
    by_row = (grad * activations.apply(f.activation, x)).sum(1)
    return _outputs(result, groups, grad.dtype, spec), taken(by_row, groups.places)


def gemm(
    a: Operand,
    b: Operand,
    groups: Groups,
    width: int,
    along_depth: bool,
    dtype: torch.dtype,
    accumulate: Accumulate,
    bias: Tensor | None = None,
    by_token: bool = False,
) -> Tensor:
    a, b = (microscaling.unpack(x) if x.is_microscaled else x for x in (a, b))
    depth, count = a.data.shape[1], groups.num_groups
    size, step = depth if along_depth else width, b.data.shape[along_depth] // count
    rights = _parts(b, [slice(group * step, group * step + size) for group in range(count)], along_depth)
    biases = [None] * count if bias is None else bias.view(count, width)
    operands = zip(_parts(a, spans(groups), False), rights, biases, strict=True)
    result = joined([reference.gemm(left, right, dtype, accumulate, own) for left, right, own in operands])
    return take(result, groups.places.flatten()) if by_token else F.pad(result, (0, 0, 0, groups.height - len(result)))


def wgrad(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> Tensor:
    operands = zip(*[_parts(operand, spans(groups), True) for operand in (a, b)], strict=True)
    return joined([reference.gemm(left, right, dtype, "promoted") for left, right in operands])


def wgrad_into(a: Operand, b: Operand, groups: Groups, into: MainGrad) -> None:
    into.add(wgrad(a, b, groups, into.dtype))


def spans(groups: Groups) -> list[slice]:
    """Returns the rows of each group, with its padding. The host waits for them."""
    starts = [0] * len(groups.starts) if groups.starts.is_meta else groups.starts.tolist()
    return list(itertools.starmap(slice, itertools.pairwise(starts)))


def _parts(operand: Operand, spans: Sequence[slice], along_depth: bool) -> list[Operand]:
    """Returns an operand for each group: these spans of its rows, or of its columns."""
    if operand.is_microscaled:
        operand = microscaling.unpack(operand)
    elif operand.format is not None and not operand.format.per_tensor:
        operand = Operand(dequantize(operand))
    data, scales, format, *_ = operand
    return [
        Operand(data[:, span] if along_depth else data[span], None if scales is None else scales[group], format)
        for group, span in enumerate(spans)
    ]


def _outputs(result: Tensor, groups: Groups, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    return grouped_outputs_of(result, groups.row_owners(), groups.num_groups, dtype, spec)


def _as_halves(x: Tensor, f: WeightedActivation) -> Tensor:
    return activations.as_halves(x) if f.interleaved else x


def _row_weights(f: WeightedActivation, groups: Groups) -> Tensor:
    return taken(f.weights.flatten(), groups.sources)[:, None]
