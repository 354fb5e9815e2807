"""The block of an activation on its own."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ottava import _ops
from ottava._blocks.function import Block, BlockCall, Context
from ottava._blocks.tree import flatten
from ottava._core.operands import OutputSpec, SavedPreact, required
from ottava._core.specs import Activation
from ottava._core.tensors import as_matrix
from ottava._scaling.plan import Plan


class Inputs(NamedTuple):
    x: Tensor
    activation: Activation


class Grads(NamedTuple):
    x: Tensor


def _forward(context: Context, inputs: Inputs) -> tuple[Sequence[Tensor], Inputs]:
    x, f = inputs
    y = required(context.ops.activate(SavedPreact(as_matrix(x)), x.dtype, f, OutputSpec()).rowwise).data
    return [y.view(*x.shape[:-1], y.shape[1])], inputs


def _backward(context: Context, saved: Inputs, grads: Sequence[Tensor]) -> Grads:
    x, f = saved
    return Grads(context.ops.activate_backward(as_matrix(grads[0]), f, SavedPreact(as_matrix(x))).view(x.shape))


_BLOCK = Block(_forward, _backward)


def activate(x: Tensor, f: Activation) -> Tensor:
    """Returns `f(x)`. A gated activation takes the two halves of the last dimension."""
    return BlockCall(_BLOCK, Context.of(_ops.select(x), Plan()), flatten(Inputs(x, f))).apply()
