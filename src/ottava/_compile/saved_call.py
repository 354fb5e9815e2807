"""What the call of a compiled module leaves for its backward, and how that backward runs."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ottava._blocks.function import BlockCall, BlockFunction
from ottava._core import torch_internals
from ottava._core.sizes import span
from ottava._core.torch_internals import storage_of
from ottava._scaling.backward_pass import enclosing_pass


class SavedCall:
    """What a call saves, with no reference to its inputs.

    The compiler may reuse the memory of an input, and make its values again elsewhere for backward. So only the index
    of an input is kept, and it is read from the `inputs` that the backward operator is given.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = inputs
        self.storages: dict[int, int | None] = {storage_of(x): index for index, x in enumerate(inputs)}

    def gradients(self, grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Returns the gradients of the inputs that are learned, given those of the results."""
        raise NotImplementedError

    def pack(self, saved: Tensor) -> Any:
        """Returns what to keep of a saved tensor: its place in an input if it has one, and otherwise the tensor."""
        index = self.storages.setdefault(storage_of(saved), None)
        if index is None:
            return saved.detach()
        source = self.inputs[index]
        if saved is source and source.is_contiguous():
            return (index,)
        offset = saved.storage_offset() - source.storage_offset()
        if not (source.is_contiguous() and saved.dtype == source.dtype and 0 <= offset <= source.numel() - span(saved)):
            return saved.detach().clone()
        return index, saved.shape, saved.stride(), offset

    def unpack(self, packed: Any) -> Any:
        """Returns the tensor that `pack` was given."""
        if type(packed) is not tuple:
            return packed
        source = self.inputs[packed[0]].contiguous()
        if len(packed) == 1:
            return source
        _, shape, strides, offset = packed
        return source.as_strided(shape, strides, source.storage_offset() + offset)


class GraphCall(SavedCall):
    """A call that runs as it does eagerly, and leaves an autograd graph of its own. This serves any module."""

    def run(self, forward: Callable[[list[Tensor]], Any], learned: list[int]) -> Sequence[Tensor]:
        """Calls `forward` on aliases of the inputs, of which those at the `learned` indices are differentiable."""
        weakly: Any = weakref.proxy(self)  # Its graph holds the hooks, and the collector cannot see through a graph.
        with saved_tensors_hooks(
            functools.partial(SavedCall.pack, weakly), functools.partial(SavedCall.unpack, weakly)
        ):
            given = [tensor.detach() for tensor in self.inputs]
            if learned:
                anchor = torch.empty(0, requires_grad=True, device="cpu")
                sources = _Sources.apply(anchor, *[given[index] for index in learned])
                edge = get_gradient_edge(sources[0])
                self._sources = [edge._replace(output_nr=number) for number in range(len(learned))]
                for index, source in zip(learned, sources, strict=True):
                    given[index] = source
            results = forward(given)
        results = results if isinstance(results, tuple) else (results,)
        self._results = [get_gradient_edge(y) if y.requires_grad else None for y in results]
        return [y.detach() for y in results]

    def gradients(self, grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
        edges, given = zip(*[pair for pair in zip(self._results, grads, strict=True) if pair[0]], strict=True)
        with enclosing_pass():
            return torch_internals.gradients(edges, self._sources, given, torch_internals.graph_is_retained())


class _Sources(torch.autograd.Function):
    """Makes tensors differentiable with no leaf of their own, which would keep their memory alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([tensor.detach() for tensor in tensors])


class DirectCall(SavedCall):
    """A call that is one block, which needs no autograd graph and so costs the host much less.

    This object is the `ctx` of `BlockFunction`, which sets its own attributes on it and calls the last three methods.
    """

    def run(self, call: BlockCall, learned: list[Tensor]) -> Sequence[Tensor]:
        """Runs the block's forward pass, and returns its result."""
        places = {id(tensor): place for place, tensor in enumerate(call.inputs.tensors)}
        self._places = [places.get(id(tensor)) for tensor in learned]
        with torch.no_grad():
            result: Any = BlockFunction.forward(self, call, *call.inputs.tensors)
        return [result]

    def gradients(self, grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
        _, *found = BlockFunction.backward(self, *grads)
        return [None if place is None else found[place] for place in self._places]

    def save_for_backward(self, *tensors: Tensor) -> None:
        self._packed = list(map(self.pack, tensors))

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(map(self.unpack, self._packed))

    def maybe_clear_saved_tensors(self) -> None:
        if not torch_internals.graph_is_retained():
            del self._packed
