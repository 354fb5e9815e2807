"""The few CUDA driver calls that launch a kernel. Going through ctypes needs no C compiler, as Triton's way does."""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, Literal

from ottava._core.sizes import ceil_div

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_SM_COUNT, _SHARED_BYTES_PER_SM = 16, 81  # CUdevice_attribute
RESERVED_SHARED_BYTES = 1024  # What the driver adds to each program's.
_INVALID_CONTEXT = 201  # CUresult
_L2_PROMOTION_128B = 2  # CUtensorMapL2promotion
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType. A copy cares only for an element's size.
_LAUNCH_CONFIG = "7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count.
_STREAM_WORD = 4  # Where that has the stream, in units of 8 bytes.
_PDL_ATTRIBUTE = (c_uint64 * 9)(6, 1)  # CUlaunchAttribute: programmatic stream serialization, which is PDL.
_KERNEL_NODE = "Q7I4xQ24x"  # CUDA_KERNEL_NODE_PARAMS_v2: function, grid, block, shared bytes, arguments.
_TENSOR_MAP_BYTES = 128
_SMALL_TENSOR_BYTES = 128 * 1024
POINTER, TENSOR_MAP = "Q", f"{_TENSOR_MAP_BYTES}s"  # Their `struct` codes.
PdlMode = Literal["trigger_before_wait", "trigger_after_wait"] | None


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status} while {doing}: {(text.value or b'unknown').decode()}")


def _handle(device: int) -> c_int:
    _check(library().cuDeviceGet(byref(handle := c_int()), device), f"opening GPU {device}")
    return handle


@functools.cache
def _context(device: int) -> c_void_p:
    _check(library().cuDevicePrimaryCtxRetain(byref(context := c_void_p()), _handle(device)), f"opening GPU {device}")
    return context


def _attribute(device: int, number: int) -> int:
    _check(library().cuDeviceGetAttribute(byref(value := c_int()), number, _handle(device)), f"asking GPU {device}")
    return value.value


def _call_on(device: int, doing: str, function: Any, *arguments: Any) -> None:
    """Calls the driver with `device` current. A new thread, such as autograd's, starts with none."""
    _check(library().cuCtxPushCurrent_v2(_context(device)), doing)
    try:
        _check(function(*arguments), doing)
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def _version() -> int:
    """Returns the newest CUDA that the driver runs, as 12030 for 12.3."""
    _check(library().cuDriverGetVersion(byref(version := c_int())), "reading the driver's version")
    return version.value


def _can_capture_pdl() -> bool:
    return _version() >= 12030


def _spreading(num_sms: int, room: int, shared: int, programs: int) -> int:
    """Returns so much shared memory that an SM with this much `room` holds its share of the programs, and no more.

    A program that starts early goes wherever there is room. The first SMs to be free would otherwise take all
    that they can, and the kernel would last as long as they do.
    """
    return max(shared, int(room / (ceil_div(programs, num_sms) + 0.5)) - RESERVED_SHARED_BYTES)


def pointer_indices(formats: Sequence[str]) -> list[int]:
    return [index for index, code in enumerate(formats) if code in (POINTER, TENSOR_MAP)]


class Function:
    """A kernel loaded on one device. `formats` has the `struct` code of each of its parameters."""

    def __init__(
        self,
        device: int,
        name: str,
        cubin: bytes,
        threads: int,
        shared: int,
        formats: Sequence[str],
        pdl: PdlMode = None,
    ) -> None:
        cuda, doing = library(), f"loading {name}"
        module, handle = c_void_p(), c_void_p()
        _call_on(device, doing, cuda.cuModuleLoadData, byref(module), cubin)
        _call_on(device, doing, cuda.cuModuleGetFunction, byref(handle), module, name.encode())
        self._device, self._doing, self._threads, self._shared = device, f"launching {name}", threads, shared
        pdl = pdl if pdl and _can_capture_pdl() else None
        self._attributes = (ctypes.addressof(_PDL_ATTRIBUTE), 1) if pdl else (0, 0)
        self._shared_for: Callable[[int], int] = lambda programs: shared
        if pdl == "trigger_after_wait":
            chip = _attribute(device, _SM_COUNT), _attribute(device, _SHARED_BYTES_PER_SM)
            self._shared_for = functools.partial(_spreading, *chip, shared)
        _call_on(device, doing, cuda.cuFuncSetAttribute, handle, _MAX_DYNAMIC_SHARED_BYTES, self._shared_for(1))

        # One buffer holds the launch configuration and every argument, so that a launch fills it with one call.
        layout, self._offsets = _LAUNCH_CONFIG, []
        for code in formats:
            layout += code
            self._offsets.append(struct.calcsize(layout) - struct.calcsize(code))
        self._struct, self._handle = struct.Struct(f"{layout}0Q"), handle
        self._buffer, _, self._launch = self._new_buffer()
        self._lock = threading.Lock()
        self.pointers = pointer_indices(formats)

    def launch(self, programs: int, arguments: list[Any], maps: Sequence[Any], stream: int, is_current: bool) -> None:
        """Launches the kernel.

        Each of `maps` is the index of an address in `arguments`, and the rest of what `tensor_map` needs.
        """
        for at, description in maps:
            arguments[at] = tensor_map(self._device, arguments[at], *description)
        with self._lock:
            self._fill(self._buffer, programs, stream, arguments)
            if status := self._launch() if is_current else _INVALID_CONTEXT:
                self._recover(status, self._launch)

    def bind(
        self, programs: int, arguments: list[Any], maps: Sequence[Any], pointers: Sequence[tuple[int, int, int]]
    ) -> "Bound":
        """Returns a launch whose addresses come later.

        Each of `pointers` is an index in `arguments`, an index in those addresses, and an offset.
        """
        return Bound(self, programs, arguments, dict(maps), pointers)

    def _new_buffer(self) -> tuple[Any, Any, Callable[[], int]]:
        """Returns a buffer for a launch, the table of the addresses of its arguments, and the call that launches from
        it.
        """
        buffer = ctypes.create_string_buffer(self._struct.size)
        table = (c_void_p * len(self._offsets))(*[ctypes.addressof(buffer) + offset for offset in self._offsets])
        return buffer, table, functools.partial(library().cuLaunchKernelEx, buffer, self._handle, table, None)

    def _fill(self, buffer: Any, programs: int, stream: int, arguments: list[Any]) -> None:
        sizes = programs, 1, 1, self._threads, 1, 1, self._shared_for(programs)
        self._struct.pack_into(buffer, 0, *sizes, stream, *self._attributes, *arguments)

    def _recover(self, status: int, launch: Callable[[], int]) -> None:
        if status == _INVALID_CONTEXT:
            _call_on(self._device, self._doing, launch)
        else:
            _check(status, self._doing)


class Bound:
    """A launch of which only the pointers and the stream are left to fill in, by one thread at a time."""

    def __init__(
        self, function: Function, programs: int, arguments: list[Any], maps: dict[int, Any], pointers: Sequence[Any]
    ) -> None:
        self._function, (buffer, table, self._launch) = function, function._new_buffer()
        function._fill(buffer, programs, 0, [b"" if at in maps else x for at, x in enumerate(arguments)])
        raw, starts = memoryview(buffer).cast("B"), function._offsets
        self._words = raw.cast("Q")
        self._plain: list[Any] = [(starts[at] // 8, *place) for at, *place in pointers if at not in maps]
        self._mapped: list[Any] = [
            (raw[starts[at] :][:_TENSOR_MAP_BYTES], *place, maps[at]) for at, *place in pointers if at in maps
        ]
        self.sources = sorted({source for _, source, _ in pointers})  # Which of the addresses it uses.
        sizes = programs, 1, 1, function._threads, 1, 1, function._shared
        self.node = struct.pack(_KERNEL_NODE, function._handle.value or 0, *sizes, ctypes.addressof(table))

    def fill(self, addresses: list[int]) -> None:
        words, device = self._words, self._function._device
        for word, source, offset in self._plain:
            words[word] = addresses[source] + offset
        for room, source, offset, description in self._mapped:
            room[:] = tensor_map(device, addresses[source] + offset, *description)

    def __call__(self, addresses: list[int], stream: int, is_current: bool) -> None:
        self.fill(addresses)
        self._words[_STREAM_WORD] = stream
        if status := self._launch() if is_current else _INVALID_CONTEXT:
            self._function._recover(status, self._launch)


def takes_graphs(stream: int) -> bool:
    """Returns whether a graph can be launched on this stream.

    It cannot during a capture, or if the driver cannot tell, as in a thread with no context yet.
    """
    capture = c_int()
    return not (library().cuStreamIsCapturing(c_void_p(stream), byref(capture)) or capture.value)


class Graph:
    """A CUDA graph of launches on the current device, in a row, with the arguments that they were last filled with."""

    def __init__(self, launches: Sequence[Bound]) -> None:
        cuda, self._graph, self._executable = library(), c_void_p(), c_void_p()
        self._call = functools.partial(_call_on, launches[0]._function._device, "using a CUDA graph")
        self._nodes = [c_void_p() for _ in launches]
        self._call(cuda.cuGraphCreate, byref(self._graph), 0)
        for index, (node, launch) in enumerate(zip(self._nodes, launches, strict=True)):
            after = (byref(self._nodes[index - 1]), c_size_t(1)) if index else (None, c_size_t(0))
            self._call(cuda.cuGraphAddKernelNode_v2, byref(node), self._graph, *after, launch.node)
        self._call(cuda.cuGraphInstantiateWithFlags, byref(self._executable), self._graph, c_uint64(0))

    def update(self, index: int, launch: Bound) -> None:
        """Gives a node the arguments of `launch`. Launches that are under way keep those that they had."""
        self._call(library().cuGraphExecKernelNodeSetParams_v2, self._executable, self._nodes[index], launch.node)

    def launch(self, stream: int) -> None:
        status = library().cuGraphLaunch(self._executable, c_void_p(stream))
        if status == _INVALID_CONTEXT:
            self._call(library().cuGraphLaunch, self._executable, c_void_p(stream))
        else:
            _check(status, "launching a CUDA graph")

    def destroy(self) -> None:
        self._call(library().cuGraphExecDestroy, self._executable)
        self._call(library().cuGraphDestroy, self._graph)


@functools.lru_cache(maxsize=8192)
def tensor_map(
    device: int,
    address: int,
    itemsize: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
) -> bytes:
    """Returns a TMA descriptor.

    It holds only what is passed here, and a training step meets the same ones each time.
    """
    rank = len(shape)
    space = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    start = -ctypes.addressof(space) % _TENSOR_MAP_BYTES
    _call_on(
        device,
        f"describing a tensor of shape {shape}",
        library().cuTensorMapEncodeTiled,
        byref(space, start),
        _UNSIGNED_OF_SIZE[itemsize],
        rank,
        c_void_p(address),
        (c_uint64 * rank)(*reversed(shape)),
        (c_uint64 * rank)(*(stride * itemsize for stride in reversed(strides[:-1]))),
        (c_uint32 * rank)(*reversed(box)),
        (c_uint32 * rank)(*[1] * rank),
        0,  # No interleaving.
        swizzle,
        _L2_PROMOTION_128B,
        0,  # Zeros outside the tensor.
    )
    descriptor = bytearray(space.raw[start : start + _TENSOR_MAP_BYTES])
    last_byte = itemsize * sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if last_byte + 1 < _SMALL_TENSOR_BYTES and _version() <= 13010:
        descriptor[10] &= ~0x20  # These drivers set bit 85 wrongly for a small tensor. Triton and CUTLASS clear it too.
    return bytes(descriptor)
