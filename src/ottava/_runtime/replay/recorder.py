"""Watches a function run, and notes its launches, operators and allocations with no address in them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._runtime import driver
from ottava._runtime.replay.memory import TensorRef, overlap

_MOST_BYTES_WAITING = 2**26


class Launch(NamedTuple):
    """A recorded launch of one of our kernels."""

    function: driver.Function
    programs: int
    values: list[Any]
    maps: list[tuple[int, tuple[Any, ...]]]  # The pointers to turn into TMA descriptors, and how.
    pointers: list[tuple[int, int, int]]  # The index in `values`, the slot, and the bytes into it.


class OperatorCall(NamedTuple):
    """A recorded call of a PyTorch operator, such as a cuBLAS GEMM."""

    operator: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    tensors: list[tuple[int, int]]  # The index in `args`, and the slot.
    results: list[tuple[int, int]]  # The index among its results, and the slot.


class Recorder:
    """The steps of a run so far. It keeps no tensor alive, and a `problem` says why the run cannot be repeated."""

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        self.slots: list[Any] = []
        self.steps: list[Any] = []  # Each is a `Launch` or an `OperatorCall`.
        self.allocated: list[int] = []
        self.zeroed: list[int] = []  # Those of the allocated slots that must start as zeros.
        self.inputs, self.problem = len(inputs), ""
        self._live: dict[int, range] = {}  # The addresses of each slot that has memory of its own.
        self._views: dict[TensorRef, int] = {}
        self._in_call = False
        for tensor in inputs:
            self._add(tensor)

    def on_launch(self, function: driver.Function, programs: int, values: list[Any], maps: list[Any]) -> None:
        pointers = [(index, *self._place(values[index])) for index in function.pointers if values[index]]
        self.steps.append(Launch(function, programs, list(values), maps, pointers))

    def on_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self._in_call:
            return
        results = result if isinstance(result, tuple | list) else [result]
        if torch_internals.only_changes_geometry(operator, args, results[0]):
            return
        if torch_internals.only_allocates(operator):
            self.allocated.append(self._add(result, new=True))
            return
        if operator is torch.ops.aten.zeros.default:
            self.allocated.append(slot := self._add(result, new=True))
            self.zeroed.append(slot)
            return
        if operator is torch.ops.aten.cat.default:
            operator, args, kwargs = partial(_cat, *args[1:] or [0]), tuple(args[0]), {}
        others = torch_internals.flatten(([x for x in args if not isinstance(x, Tensor)], kwargs))[0]
        if not isinstance(results[0], Tensor) or any(isinstance(x, Tensor) for x in others):
            self.problem = f"it calls {operator}"
            return
        self._add_call(operator, args, kwargs, results)

    def record_call(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Returns `function(*tensors)`, and notes it as one step without the operators that it runs."""
        self._in_call = True
        try:
            result = function(*tensors)
        finally:
            self._in_call = False
        self._add_call(function, tensors, {}, [result])
        return result

    def _add_call(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]) -> None:
        tensors = [(index, self.slot_of(x)) for index, x in enumerate(args) if isinstance(x, Tensor)]
        made = [(i, y) for i, y in enumerate(results) if isinstance(y, Tensor) and all(y is not x for x in args)]
        plain = [None if isinstance(x, Tensor) else x for x in args]
        self.steps.append(
            OperatorCall(operator, plain, kwargs, tensors, [(i, self._add(y, new=True)) for i, y in made])
        )

    def slot_of(self, tensor: Tensor) -> int:
        """Returns the slot of a tensor, which is added as a view if it is new."""
        base, offset = self._place(tensor.data_ptr())
        slot, whole = TensorRef.like(tensor), self.slots[base]
        if slot.dtype != whole.dtype and (whole.dtype != torch.uint8 or whole.strides != (1,)):
            self.problem = "it reinterprets a tensor"
        if slot == whole and not offset:
            return base
        slot = slot._replace(base=base, offset=offset)
        if slot not in self._views:
            self._views[slot] = len(self.slots)
            self.slots.append(slot)
        return self._views[slot]

    def uses(self) -> dict[int, range]:
        """Returns, for each slot with memory of its own, the steps from the first that touches it to the last."""
        uses: dict[int, range] = {}
        for number, step in enumerate(self.steps):
            for _, slot, *_ in step.pointers if isinstance(step, Launch) else step.tensors:
                home = self.slots[slot].place(slot)[0]
                uses[home] = range(uses[home].start if home in uses else number, number + 1)
        return uses

    def put_products_last(self) -> None:
        """Moves the small products that no step reads to the end, because launches in a row cost the host less.

        No step may overwrite an operand of such a product. It stays in memory for longer, hence the limit.
        """
        read = self.uses()

        def waits(step: Launch | OperatorCall) -> bool:
            if isinstance(step, Launch) or not torch_internals.is_product(step.operator):
                return False
            size = sum(self.slots[slot].nbytes for _, slot in step.tensors)
            return size < _MOST_BYTES_WAITING and not any(slot in read for _, slot in step.results)

        self.steps.sort(key=waits)

    def _add(self, tensor: Tensor | None, new: bool = False) -> int:
        index = len(self.slots)
        self.slots.append(None if tensor is None else TensorRef.like(tensor))
        if tensor is not None and tensor.numel():
            memory = range(tensor.data_ptr(), tensor.data_ptr() + self.slots[index].nbytes)
            if new:  # Whatever lay here has been freed.
                self._live = {i: old for i, old in self._live.items() if not overlap(old, memory)}
            self._live[index] = memory
        return index

    def _place(self, address: int) -> tuple[int, int]:
        """Returns the slot that holds an address, and the bytes into it."""
        holders = [(index, memory.start) for index, memory in self._live.items() if address in memory]
        exact = [(index, start) for index, start in holders if start == address]
        if not exact and len({start for _, start in holders}) != 1:
            self.problem = "it uses memory that is not in exactly one of its inputs"
            return 0, 0
        index, start = (exact or holders)[0]
        return index, address - start


def _cat(dim: int, *tensors: Tensor) -> Tensor:
    return torch.cat(tensors, dim)
