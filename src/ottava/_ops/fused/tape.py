"""Record the launches and allocations of a function once, and from then on repeat them without running it.

A small layer is bound by the host: working out each launch in Python takes longer than the GPU takes to run it. But
that work depends only on the kinds and shapes of the inputs. A tape keeps its outcome, with every address replaced
by a `Place` in an input or an allocation. Unlike a CUDA graph, it owns no memory and takes new tensors at each call.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _device, _torch_internals
from ottava._kernels import driver, launch
from ottava._records import ceil_div, span

Tensors = Sequence[Tensor | None]
_MOST_TAPES = 512
_ALIGNMENT = 512  # As PyTorch's allocator gives.


class Place(NamedTuple):
    source: int  # The inputs are numbered first, then the tensors made on the way.
    offset: int  # In bytes.


class _View(NamedTuple):
    """How to make a tensor again from its source. No `geometry` means the source itself."""

    source: int
    geometry: tuple[tuple[int, ...], tuple[int, ...], int] | None

    def of(self, tensors: list[Any]) -> Tensor:
        tensor = tensors[self.source]
        if self.geometry is None:
            return tensor
        shape, strides, offset = self.geometry
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


class _Launch(NamedTuple):
    function: driver.Function
    programs: int
    values: list[Any]
    pointers: list[tuple[int, int, int]]  # The index in `values`, then a `Place`.
    maps: list[tuple[int, tuple[Any, ...]]]  # The pointers to turn into TMA descriptors, and how.


class _Call(NamedTuple):
    """A PyTorch operator, such as a cuBLAS GEMM."""

    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int | None


class _Source(NamedTuple):
    start: int
    end: int
    shape: tuple[int, ...]  # Not a `torch.Size`, which PyTorch takes longer to parse.
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Recorder:
    """Watches a real run. It keeps no tensor alive."""

    def __init__(self, inputs: Tensors) -> None:
        self.sources: list[_Source | None] = []
        self.steps: list[_Launch | _Call] = []
        self.allocated: list[int] = []
        self.as_tensors: set[int] = set()  # The sources that something needs as more than an address.
        self.problem = ""
        self._live: dict[int, _Source] = {}
        for tensor in inputs:
            self._add(tensor)

    def on_launch(self, function: driver.Function, programs: int, values: list[Any], maps: list[Any]) -> None:
        pointers = [(i, *self._place(values[i])) for i in function.pointers if values[i]]
        self.steps.append(_Launch(function, programs, list(values), pointers, maps))

    def on_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if _torch_internals.only_changes_geometry(operator, args, result):
            return
        if _torch_internals.only_allocates(operator):
            self.allocated.append(self._add(result, new=True))
            return
        if not isinstance(result, Tensor) or any(isinstance(x, Tensor | list) for x in kwargs.values()):
            self.problem = f"it calls {operator}"
            return
        views = tuple(self.view(x) if isinstance(x, Tensor) else x for x in args)
        in_place = any(result is x for x in args)
        self.steps.append(_Call(operator, views, kwargs, None if in_place else self._add(result, new=True)))

    def view(self, tensor: Tensor) -> _View:
        index, offset = self._place(tensor.data_ptr())
        source = self.sources[index]
        self.as_tensors.add(index)
        if source is None or source.dtype != tensor.dtype:
            self.problem = "it reinterprets a tensor"
        elif not offset and (source.shape, source.strides) == (tensor.shape, tensor.stride()):
            return _View(index, None)
        return _View(index, (tuple(tensor.shape), tensor.stride(), offset // tensor.itemsize))

    def _add(self, tensor: Tensor | None, new: bool = False) -> int:
        source, index = None, len(self.sources)
        if tensor is not None:
            start, strides = tensor.data_ptr(), tensor.stride()
            source = _Source(start, start + span(tensor) * tensor.itemsize, tuple(tensor.shape), strides, tensor.dtype)
            if new:  # Whatever lay here has been freed.
                self._live = {i: s for i, s in self._live.items() if s.end <= source.start or s.start >= source.end}
            self._live[index] = source
        self.sources.append(source)
        return index

    def _place(self, address: int) -> Place:
        holders = [(i, s.start) for i, s in self._live.items() if s.start <= address < s.end]
        exact = [(i, start) for i, start in holders if start == address]
        if not exact and len({start for _, start in holders}) != 1:
            self.problem = "it uses memory that is not in exactly one of its inputs"
            return Place(0, 0)
        index, start = (exact or holders)[0]
        return Place(index, address - start)


class _Tape:
    def __init__(self, recorder: _Recorder, results: Tensors, device: torch.device) -> None:
        self._results = [None if tensor is None else recorder.view(tensor) for tensor in results]
        self._steps, self._device, self._count = recorder.steps, device, len(recorder.sources)
        # What only kernels touch shares one allocation.
        self._separate: list[tuple[int, _Source]] = []
        self._shared: list[tuple[int, int]] = []
        self._shared_bytes = 0
        for index in recorder.allocated:
            source = recorder.sources[index]
            assert source is not None
            if index in recorder.as_tensors:
                self._separate.append((index, source))
            else:
                self._shared.append((index, self._shared_bytes))
                self._shared_bytes += ceil_div(source.end - source.start, _ALIGNMENT) * _ALIGNMENT

    def play(self, tensors: list[Any], addresses: list[int]) -> list[Tensor | None]:
        device, spare = self._device, self._count - len(tensors)
        tensors += [None] * spare
        addresses += [0] * spare
        for index, (_, _, shape, strides, dtype) in self._separate:
            tensor = tensors[index] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            addresses[index] = tensor.data_ptr()
        if self._shared:
            scratch = torch.empty(self._shared_bytes, dtype=torch.uint8, device=device)
            start = scratch.data_ptr()
            for index, offset in self._shared:
                addresses[index] = start + offset

        where = launch.destination(device.index)
        for step in self._steps:
            if type(step) is _Launch:
                function, programs, values, pointers, maps = step
                values = values.copy()
                for at, source, offset in pointers:
                    values[at] = addresses[source] + offset
                function.launch(programs, values, maps, *where)
            elif isinstance(step, _Call):
                args = [x.of(tensors) if type(x) is _View else x for x in step.args]
                with _torch_internals.no_autocast():
                    result = step.operator(*args, **step.kwargs)
                if step.result is not None:
                    tensors[step.result], addresses[step.result] = result, result.data_ptr()
        return [view and view.of(tensors) for view in self._results]


_SEEN_ONCE, _UNTRACEABLE = "seen once", "untraceable"
_tapes: dict[Hashable, _Tape | str] = {}


def repeat(run: Callable[[], Tensors], key: Hashable, inputs: Sequence[Any], scalars: Tensors) -> Tensors:
    """The result of `run()`, which may use only these tensors, and whose course must follow from `key` and their kinds.

    `scalars` are FP32 and have no dimensions. The first input must be a tensor.
    """
    tensors = [*inputs, *scalars]
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    kinds = [a and (t.shape, t.stride(), t.dtype, a & 15) for t, a in zip(inputs, addresses, strict=False)]
    first = inputs[0]
    aliases = tuple(map({0: -1}.setdefault, addresses, itertools.count()))  # The first input at each address.
    key = key, first.device, tuple(kinds), aliases
    tape = _tapes.get(key)
    if _torch_internals.operators_are_watched() or tape is _UNTRACEABLE:
        return run()
    if isinstance(tape, _Tape):
        return tape.play(tensors, addresses)
    if tape is None:  # Recording takes longer than a plain run, so a shape that never comes back is spared it.
        if len(_tapes) >= _MOST_TAPES:
            _tapes.clear()
        _tapes[key] = _SEEN_ONCE
        return run()

    recorder = _Recorder(tensors)
    with launch.watching(recorder.on_launch), _torch_internals.WatchOperators(recorder.on_operator):
        results = run()
    tape = _Tape(recorder, results, first.device)
    _tapes[key] = _UNTRACEABLE if recorder.problem else tape
    if recorder.problem:
        _device.warn_once(f"A small layer takes more host time than it should, because {recorder.problem}.")
    return results
