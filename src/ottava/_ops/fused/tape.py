"""Record the launches and allocations of a function once, and from then on repeat them without running it.

A small layer is bound by the host: working out each launch in Python takes longer than the GPU takes to run it. But
that work depends only on the kinds and shapes of the inputs. A tape keeps its outcome, with every address replaced
by a place in an input or an allocation. Unlike a CUDA graph, it owns no memory and takes new tensors at each call.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ottava import _device, _torch_internals
from ottava._kernels import chain, launch
from ottava._ops.fused.recorder import Call, Launch, Recorder
from ottava._ops.fused.slots import Slot, Views, homes, rehoused

Tensors = Sequence[Tensor | None]
_MOST_TAPES = 512


class _Tape:
    def __init__(self, recorder: Recorder, results: Tensors, loose: int | None, device: torch.device) -> None:
        wanted = [None if tensor is None else recorder.slot_of(tensor) for tensor in results]
        recorder.put_products_last()
        handed, bundled = (wanted, []) if loose is None else (wanted[:loose], wanted[loose:])
        slots, allocated = rehoused(recorder.slots, recorder.allocated, recorder.uses(), handed, bundled)
        self._allocated = [(slot, slots[slot].shape, slots[slot].strides, slots[slot].dtype) for slot in allocated]
        self._count, self._device, self._lock = len(slots), device, threading.Lock()
        holders = sorted(homes(slots, bundled))
        self._results, self.was_played = Views(slots, handed + holders), False
        self._bundled = None if loose is None else Views(slots, bundled, holders.index)
        self._steps: list[Any] = []
        for kind, steps in itertools.groupby(recorder.steps, type):
            if kind is Launch:
                launches = [_bound(step, slots) for step in steps]
                self._steps += launches if len(launches) < chain.SHORTEST else [chain.Chain(launches)]
            else:
                self._steps += [_Operator(step, slots, device) for step in steps]

    def play(self, tensors: list[Any], addresses: list[int]) -> tuple[list[Any], Views | None]:
        device, spare = self._device, self._count - len(tensors)
        self.was_played = True
        tensors += [None] * spare
        addresses += [0] * spare
        allocate = _torch_internals.allocator(device)
        for slot, shape, strides, dtype in self._allocated:
            tensor = tensors[slot] = allocate(shape, strides, dtype)
            addresses[slot] = tensor.data_ptr()
        where = launch.destination(device.index)
        with self._lock, _torch_internals.no_autocast():
            for step in self._steps:
                if type(step) is _Operator:
                    step.run(tensors, addresses)
                else:
                    step(addresses, *where)
        return self._results.of(tensors), self._bundled


def _bound(step: Launch, slots: list[Slot]) -> Any:
    pointers: list[Any] = [(at, *slots[slot].place(slot, offset)) for at, slot, offset in step.pointers]
    return step.function.bind(step.programs, step.values, step.maps, pointers)


class _Operator:
    """A view costs the host half a launch, so those that it reads are borrowed, and kept for their next turn."""

    def __init__(self, call: Call, slots: list[Slot], device: torch.device) -> None:
        self._call, self._device = call._replace(operator=_torch_internals.binding_of(call.operator)), device
        self._whole = [(at, slot) for at, slot in call.tensors if slots[slot].base is None]
        self._views = [
            (at, *slots[slot].place(slot), slots[slot]) for at, slot in call.tensors if slots[slot].base is not None
        ]

    def run(self, tensors: list[Any], addresses: list[int]) -> None:
        operator, args, kwargs, _, results = self._call
        args = args.copy()
        for at, slot in self._whole:
            args[at] = tensors[slot]
        for at, home, offset, view in self._views:
            args[at] = _borrowed(self._device, addresses[home] + offset, view)
        made = operator(*args, **kwargs)
        for at, slot in results:
            tensor = tensors[slot] = made if isinstance(made, Tensor) else made[at]
            addresses[slot] = tensor.data_ptr()


@functools.lru_cache(maxsize=4096)
def _borrowed(device: torch.device, address: int, view: Slot) -> Tensor:
    return _torch_internals.borrowed(device, address, view.nbytes, view.shape, view.strides, view.dtype)


_SEEN_ONCE, _UNTRACEABLE = "seen once", "untraceable"
_tapes: dict[Hashable, _Tape | str] = {}


def _make_room() -> None:
    """Keep the tapes that have been played since the last time, up to half of all."""
    played = [(key, tape) for key, tape in list(_tapes.items()) if isinstance(tape, _Tape) and tape.was_played]
    _tapes.clear()
    for key, tape in played[: _MOST_TAPES // 2]:
        _tapes[key], tape.was_played = tape, False


def repeat(
    run: Callable[[], Tensors], key: Hashable, inputs: Sequence[Any], scalars: Tensors = (), loose: int | None = None
) -> tuple[Tensors, Views | None]:
    """The results of `run()`. It may use only these tensors, and its course must follow from `key` and their kinds.

    `scalars` are FP32 and have no dimensions. The first input must be a tensor.

    All but the first `loose` results may be bundled, which spares an allocation for each. If they are, the few tensors
    that hold them come in their place, along with the `Views` that give them back.
    """
    tensors = [*inputs, *scalars]
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    kinds = [a and (t.shape, t.stride(), t.dtype, a & 15) for t, a in zip(inputs, addresses, strict=False)]
    device = inputs[0].device
    aliases = tuple(map({0: -1}.setdefault, addresses, itertools.count()))  # The first input at each address.
    key = key, loose, device, tuple(kinds), aliases
    tape = _tapes.get(key)
    if _torch_internals.operators_are_watched() or tape is _UNTRACEABLE:
        return run(), None
    if isinstance(tape, _Tape):
        return tape.play(tensors, addresses)
    if tape is None:  # Recording takes longer than a plain run, so a shape that never comes back is spared it.
        if len(_tapes) >= _MOST_TAPES:
            _make_room()
        _tapes[key] = _SEEN_ONCE
        return run(), None

    recorder = Recorder(tensors)
    with launch.watching(recorder.on_launch), _torch_internals.WatchOperators(recorder.on_operator):
        results = run()
    tape = _Tape(recorder, results, loose, device)
    _tapes[key] = _UNTRACEABLE if recorder.problem else tape
    if recorder.problem:
        _device.warn_once(f"A small layer takes more host time than it should, because {recorder.problem}.")
    return results, None
