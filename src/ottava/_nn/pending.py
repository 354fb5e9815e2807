"""What the call of a compiled module leaves for its backward, and how that backward runs."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ottava import _torch_internals
from ottava._autograd.running import Call
from ottava._records import span
from ottava._scaling.backward import enclosing_pass
from ottava._torch_internals import storage_of


class Pending:
    """The compiler may reuse the memory of an input, and make its values again elsewhere for backward.

    So no input is kept, only its index, and it is read from the `inputs` that the backward operator is given.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = inputs
        self.storages: dict[int, int | None] = {storage_of(x): index for index, x in enumerate(inputs)}

    def gradients(self, grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """From those of the results, those of the inputs that are learned."""
        raise NotImplementedError

    def pack(self, saved: Tensor) -> Any:
        index = self.storages.setdefault(storage_of(saved), None)
        if index is None:
            return saved.detach()
        whole = self.inputs[index]
        if saved is whole and whole.is_contiguous():
            return (index,)
        offset = saved.storage_offset() - whole.storage_offset()
        if not (whole.is_contiguous() and saved.dtype == whole.dtype and 0 <= offset <= whole.numel() - span(saved)):
            return saved.detach().clone()
        return index, saved.shape, saved.stride(), offset

    def unpack(self, packed: Any) -> Any:
        if type(packed) is not tuple:
            return packed
        source = self.inputs[packed[0]].contiguous()
        if len(packed) == 1:
            return source
        _, shape, strides, offset = packed
        return source.as_strided(shape, strides, source.storage_offset() + offset)


class Graph(Pending):
    """Any call can run as it does eagerly, and leave an autograd graph of its own."""

    def run(self, forward: Callable[[list[Tensor]], Any], learned: list[int]) -> Sequence[Tensor]:
        weakly: Any = weakref.proxy(self)  # Its graph holds the hooks, and the collector cannot see through a graph.
        with saved_tensors_hooks(functools.partial(Pending.pack, weakly), functools.partial(Pending.unpack, weakly)):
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
            return _torch_internals.gradients(edges, self._sources, given, _torch_internals.graph_is_retained())


class _Sources(torch.autograd.Function):
    """Makes tensors differentiable with no leaf of their own, which would keep their memory alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([tensor.detach() for tensor in tensors])


class Block(Pending):
    """A call that is one block needs no graph, and costs the host much less.

    This is the `ctx` of the block's function, which sets its own attributes on it and calls the last three methods.
    """

    def run(self, call: Call, learned: list[Tensor]) -> Sequence[Tensor]:
        places = {id(tensor): place for place, tensor in enumerate(call.tensors, len(call.options))}
        self._function, self._places = call.function, [places.get(id(tensor)) for tensor in learned]
        with torch.no_grad():
            return [call.function.forward(self, *call.options, *call.tensors)]

    def gradients(self, grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
        found = self._function.backward(self, *grads)
        return [None if place is None else found[place] for place in self._places]

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self._packed = [None if tensor is None else self.pack(tensor) for tensor in tensors]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(map(self.unpack, self._packed))

    def maybe_clear_saved_tensors(self) -> None:
        if not _torch_internals.graph_is_retained():
            del self._packed
