"""The recordings of launches, and the cache that holds them."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.fallback import warn_once
from ottava._runtime import launch
from ottava._runtime.replay import PassResult, launch_graph
from ottava._runtime.replay.memory import TensorRef, Views, homes, plan_memory
from ottava._runtime.replay.recorder import Launch, OperatorCall, Recorder

_MOST_RECORDINGS = 512
_T = TypeVar("_T")


class Recording:
    """The steps of one run, ready to be repeated on other tensors."""

    def __init__(self, recorder: Recorder, result: PassResult, bundle: bool, small: bool, device: torch.device) -> None:
        outputs = [None if tensor is None else recorder.slot_of(tensor) for tensor in result.outputs]
        saved: list[int | None] = [recorder.slot_of(tensor) for tensor in result.saved]
        recorder.put_products_last()
        separate, bundled = (outputs, saved) if bundle else (outputs + saved, [])
        uses, zeroed = recorder.uses(), recorder.zeroed
        slots, allocated = plan_memory(recorder.slots, recorder.allocated, uses, separate, bundled, zeroed)
        self._zeroed = sorted(homes(slots, zeroed))
        self._allocated = [(slot, slots[slot].shape, slots[slot].strides, slots[slot].dtype) for slot in allocated]
        self._count, self._device, self._lock = len(slots), device, threading.Lock()
        holders = sorted(homes(slots, bundled))
        self._results, self.was_played = Views(slots, separate + holders), False
        self._bundled = Views(slots, bundled, holders.index) if bundle else None
        self._num_outputs, self._note = len(outputs), result.note
        self._steps: list[Any] = []
        for kind, steps in itertools.groupby(recorder.steps, type):
            if kind is Launch:
                launches = [_bound(step, slots) for step in steps]
                as_graph = small and len(launches) >= launch_graph.SHORTEST
                self._steps += [launch_graph.LaunchGraph(launches)] if as_graph else launches
            else:
                self._steps += [_Operator(step, slots, device) for step in steps]

    def play(self, tensors: list[Any], addresses: list[int]) -> PassResult:
        """Repeats the run on these inputs. Both lists grow to hold an entry for every slot."""
        device, spare = self._device, self._count - len(tensors)
        self.was_played = True
        tensors += [None] * spare
        addresses += [0] * spare
        allocate = torch_internals.allocator(device)
        for slot, shape, strides, dtype in self._allocated:
            tensor = tensors[slot] = allocate(shape, strides, dtype)
            addresses[slot] = tensor.data_ptr()
        for slot in self._zeroed:
            tensors[slot].zero_()
        where = launch.destination(device.index)
        with self._lock, torch_internals.no_autocast():
            for step in self._steps:
                if type(step) is _Operator:
                    step.run(tensors, addresses)
                else:
                    step(addresses, *where)
        results = self._results.of(tensors)
        return PassResult(results[: self._num_outputs], results[self._num_outputs :], self._note, self._bundled)


def _bound(step: Launch, slots: list[TensorRef]) -> Any:
    """Returns a launch of which only the addresses and the stream are left to fill in."""
    pointers: list[Any] = [(at, *slots[slot].place(slot, offset)) for at, slot, offset in step.pointers]
    return step.function.bind(step.programs, step.values, step.maps, pointers)


class _Operator:
    """A recorded call of a PyTorch operator.

    Making a view costs the host half a launch, so those that it reads are kept by address.
    """

    def __init__(self, call: OperatorCall, slots: list[TensorRef], device: torch.device) -> None:
        self._call, self._device = call._replace(operator=torch_internals.binding_of(call.operator)), device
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
def _borrowed(device: torch.device, address: int, view: TensorRef) -> Tensor:
    return torch_internals.borrowed(device, address, view.nbytes, view.shape, view.strides, view.dtype)


_SEEN_ONCE, _UNTRACEABLE = "seen once", "untraceable"
_recordings: dict[Hashable, Recording | str] = {}


def _make_room() -> None:
    """Empties the cache, but for the recordings that have been played since the last time, up to half of all."""
    played = [
        (key, recording)
        for key, recording in list(_recordings.items())
        if isinstance(recording, Recording) and recording.was_played
    ]
    _recordings.clear()
    for key, recording in played[: _MOST_RECORDINGS // 2]:
        _recordings[key], recording.was_played = recording, False


class _Thread(threading.local):
    recorder: Recorder | None = None


_thread = _Thread()


def replay(
    run: Callable[[], PassResult],
    key: Hashable,
    inputs: Sequence[Tensor],
    fixed: Sequence[Tensor | None],
    bundle: bool,
    small: bool = True,
) -> PassResult:
    """Returns the result of `run()`, from a recording if this is at least the third call of its kind.

    `run` may use no tensors but the `inputs` and the `fixed` ones, such as scales. Its course, and the layouts of the
    fixed tensors, must follow from `key` and from the inputs' shapes, strides and dtypes. With `bundle`, the tensors
    that it saves may share an allocation. Only a `small` run is worth the time that launch graphs take to build.
    """
    tensors = [*inputs, *fixed]
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    kinds = [(t.shape, t.stride(), t.dtype, a & 15) for t, a in zip(inputs, addresses, strict=False)]
    device = inputs[0].device
    aliases = tuple(map({0: -1}.setdefault, addresses, itertools.count()))  # The first input at each address.
    key = key, bundle, device, tuple(kinds), aliases
    recording = _recordings.get(key)
    if torch_internals.operators_are_watched() or recording is _UNTRACEABLE:
        return run()
    if isinstance(recording, Recording):
        return recording.play(tensors, addresses)
    if recording is None:  # Recording takes longer than a plain run, so a shape that never comes back is spared it.
        if len(_recordings) >= _MOST_RECORDINGS:
            _make_room()
        _recordings[key] = _SEEN_ONCE
        return run()

    recorder = _thread.recorder = Recorder(tensors)
    try:
        with launch.watching(recorder.on_launch), torch_internals.WatchOperators(recorder.on_operator):
            result = run()
    finally:
        _thread.recorder = None
    recording = Recording(recorder, result, bundle, small, device)
    _recordings[key] = _UNTRACEABLE if recorder.problem else recording
    if recorder.problem:
        warn_once(f"A small layer takes more host time than it should, because {recorder.problem}.")
    return result


def one_step(function: Callable[..., _T], *tensors: Tensor) -> _T:
    """Returns `function(*tensors)`, which is one of them, a new tensor or None.

    A recording holds the call, and not what it does.
    """
    return function(*tensors) if _thread.recorder is None else _thread.recorder.record_call(function, *tensors)
