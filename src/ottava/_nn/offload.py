"""`get_cpu_offload_context`: what layers save for backward waits in pinned memory on the host.

A layer's memory goes through three steps: a copy to the host on a side stream, the release of the original once that
copy has ended, and a copy back. Only memory that nothing else holds is moved, because moving any other frees nothing.
So weights, and inputs that the caller keeps, stay where they are.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.fallback import warn_once

_SMALLEST = 2**18  # In bytes. Under this, a copy costs the host more than its memory is worth.


def mark_not_offload(*tensors: Tensor | None) -> None:
    """Keeps these tensors on their device."""
    for x in tensors:
        if x is not None:
            x.untyped_storage()._stays_on_device = True  # type: ignore[attr-defined]


class _Saved:
    """One tensor that autograd has saved. While its memory is away, only its layout is kept."""

    def __init__(self, x: Tensor) -> None:
        self.tensor: Tensor | None = x.detach()
        self.memory: _Memory | None = None
        self.version = torch_internals.version(x)

    def unpacked(self) -> Tensor:
        if self.memory is not None:
            return self.memory.view(*self.layout)
        assert self.tensor is not None
        if torch_internals.version(self.tensor) != self.version:
            raise RuntimeError("A tensor that backward needs has been modified by an inplace operation")
        return self.tensor

    def hand_over(self, memory: "_Memory") -> None:
        x = self.unpacked()
        self.layout, self.memory, self.tensor = (x.dtype, x.storage_offset(), x.shape, x.stride()), memory, None


class _Memory:
    """The bytes of one storage: on the device, on the host, or on both while a copy runs."""

    def __init__(self, x: Tensor, stream: Any) -> None:
        self._device, self._stream = x.device, stream
        self._on_device: Tensor | None = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        self._on_host = torch.empty(len(self._on_device), dtype=torch.uint8, device="cpu", pin_memory=x.is_cuda)
        self._copy(self._on_host, self._on_device)

    def release(self) -> None:
        self._wait()  # The allocator may hand the memory to the very next operator on this stream.
        self._on_device = None

    def reload(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._on_host, device=self._device, pin_memory=False)
            self._copy(self._on_device, self._on_host)

    def view(self, dtype: torch.dtype, *layout: Any) -> Tensor:
        self.reload()
        self._wait()
        assert self._on_device is not None
        return self._on_device.new_empty(0, dtype=dtype).set_(self._on_device.untyped_storage(), *layout)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        module = torch.get_device_module(self._device)
        self._stream.wait_stream(module.current_stream(self._device))
        with module.stream(self._stream):
            target.copy_(source, non_blocking=True)
        self._copied = self._stream.record_event()

    def _wait(self) -> None:
        torch.get_device_module(self._device).current_stream(self._device).wait_event(self._copied)

    def __del__(self) -> None:
        if self._on_device is not None and hasattr(self, "_copied"):  # A graph may be dropped while a copy runs.
            self._wait()


class _Layer:
    """What one call of a layer has saved. The autograd graph owns it, so this refers to it weakly."""

    def __init__(self) -> None:
        self._saved: WeakSet[_Saved] = WeakSet()
        self._moved: WeakSet[_Memory] = WeakSet()

    def pack(self, x: Tensor) -> _Saved:
        self._saved.add(saved := _Saved(x))
        return saved

    def offload(self, stream_of: Callable[[torch.device], Any]) -> None:
        by_storage = defaultdict(list)
        for saved in self._saved:
            if type(x := saved.tensor) is Tensor and x.layout == torch.strided and not torch_internals.is_lazy(x):
                by_storage[torch_internals.storage_of(x)].append(saved)
        for group in by_storage.values():
            x = group[0].unpacked()
            storage = x.untyped_storage()
            is_wanted = storage.nbytes() >= _SMALLEST and not hasattr(storage, "_stays_on_device")
            if is_wanted and torch_internals.tensors_sharing(x) == len(group):
                self._moved.add(memory := _Memory(x, stream_of(x.device)))
                for saved in group:
                    saved.hand_over(memory)

    def release(self) -> None:
        for memory in self._moved:
            memory.release()

    def reload(self) -> None:
        for memory in self._moved:
            memory.reload()


class ManualOffloadSynchronizer:
    """The context around each layer, and the three steps for a trainer that times them itself."""

    def __init__(self, offloaded: int, layers: int, stream: Any) -> None:
        self._offloaded, self._count = offloaded, layers
        self._streams: dict[torch.device, Any] = {} if stream is None else {stream.device: stream}
        self._layers: list[_Layer] = []
        self._exit = ExitStack()
        self.inside_context = False  # Megatron reads this.

    def start_offload_layer(self, layer_id: int) -> None:
        """Begins to copy to the host what this layer has saved in the latest forward pass."""
        self._layers[layer_id].offload(self._side_stream)

    def release_activation_forward_gpu_memory(self, layer_id: int) -> None:
        """Makes the current stream wait for that copy, and frees the originals."""
        self._layers[layer_id].release()

    def start_reload_layer(self, layer_id: int) -> None:
        """Begins the copy back. Without this, backward does so when it needs each tensor."""
        self._layers[layer_id].reload()

    def __enter__(self) -> None:
        if len(self._layers) == self._count:
            self._layers = []
        self._layers.append(layer := _Layer())
        self.inside_context = True
        if len(self._layers) <= self._offloaded:
            self._exit.enter_context(torch.autograd.graph.saved_tensors_hooks(layer.pack, _Saved.unpacked))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._exit.close()
        self.inside_context = False
        if kind is not None:
            self._layers = []

    def _after_layer(self, x: Tensor) -> Tensor:
        """Takes the steps that are due. A layer's memory is away while the last of the resident layers run."""
        index, resident = len(self._layers) - 1, self._count - self._offloaded
        if index >= resident:
            (earlier := self._layers[index - resident]).release()
            if x.requires_grad:
                x.register_hook(lambda _: earlier.reload())
        self.start_offload_layer(index)
        return x

    def _side_stream(self, device: torch.device) -> Any:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
        return self._streams[device]


def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int | None = 1,
    model_layers: int = 1,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: Any = None,
) -> tuple[Any, ...]:
    """Returns a context to put around each of `model_layers` layers, and a function to call on each layer's result.

    What the first `num_layers` save for backward then waits on the host. With `manual_synchronization`, a third result
    has the methods that move any layer's memory, and the function does nothing.
    """
    idle: tuple[AbstractContextManager[None], Any] = nullcontext(), _unchanged
    if not (enabled and offload_activations):
        return (*idle, None) if manual_synchronization else idle
    if offload_weights:
        warn_once("offload_weights has no effect, because the parameters would keep the weights on the device.")
    if manual_synchronization:
        manual = ManualOffloadSynchronizer(model_layers, model_layers, offload_stream)
        return manual, _unchanged, manual
    if num_layers is None or not 0 <= num_layers < model_layers:
        raise ValueError(
            f"num_layers must be from 0 to model_layers - 1, which is {model_layers - 1}, not {num_layers}"
        )
    context = ManualOffloadSynchronizer(num_layers, model_layers, offload_stream)
    return context, context._after_layer


def _unchanged(x: Tensor) -> Tensor:
    return x
