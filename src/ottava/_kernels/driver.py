"""The few CUDA driver calls that launch a kernel. Going through ctypes needs no C compiler, as Triton's way does."""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_INVALID_CONTEXT = 201  # CUresult
_L2_PROMOTION_128B = 2  # CUtensorMapL2promotion
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType. A copy cares only for an element's size.
_LAUNCH_CONFIG = "7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count.
_STREAM_WORD = 4  # Where that has the stream, in units of 8 bytes.
_MAY_START_EARLY = (c_uint64 * 9)(6, 1)  # CUlaunchAttribute: programmatic stream serialization is allowed.
_TENSOR_MAP_BYTES = 128
POINTER, TENSOR_MAP = "Q", f"{_TENSOR_MAP_BYTES}s"  # Their `struct` codes.


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status} while {doing}: {(text.value or b'unknown').decode()}")


@functools.cache
def _context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    _check(library().cuDeviceGet(byref(handle), device), f"opening GPU {device}")
    _check(library().cuDevicePrimaryCtxRetain(byref(context), handle), f"opening GPU {device}")
    return context


def _call_on(device: int, doing: str, function: Any, *arguments: Any) -> None:
    """Call the driver with `device` current. A new thread, such as autograd's, starts with none."""
    _check(library().cuCtxPushCurrent_v2(_context(device)), doing)
    try:
        _check(function(*arguments), doing)
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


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
        early: bool = False,
    ) -> None:
        cuda, doing = library(), f"loading {name}"
        module, handle = c_void_p(), c_void_p()
        _call_on(device, doing, cuda.cuModuleLoadData, byref(module), cubin)
        _call_on(device, doing, cuda.cuModuleGetFunction, byref(handle), module, name.encode())
        _call_on(device, doing, cuda.cuFuncSetAttribute, handle, _MAX_DYNAMIC_SHARED_BYTES, shared)
        self._device, self._doing, self._threads, self._shared = device, f"launching {name}", threads, shared

        # One buffer holds the launch configuration and every argument, so that a launch fills it with one call.
        layout, self._offsets = _LAUNCH_CONFIG, []
        for code in formats:
            layout += code
            self._offsets.append(struct.calcsize(layout) - struct.calcsize(code))
        self._struct, self._handle = struct.Struct(f"{layout}0Q"), handle
        self._attributes = ctypes.addressof(_MAY_START_EARLY), int(early)
        self._buffer, self._launch = self._new_buffer()
        self._lock = threading.Lock()
        self.pointers = pointer_indices(formats)

    def launch(self, programs: int, arguments: list[Any], maps: Sequence[Any], stream: int, is_current: bool) -> None:
        """Each of `maps` is the index of an address in `arguments`, and the rest of what `tensor_map` needs."""
        for at, description in maps:
            arguments[at] = tensor_map(self._device, arguments[at], *description)
        with self._lock:
            self._fill(self._buffer, programs, stream, arguments)
            if status := self._launch() if is_current else _INVALID_CONTEXT:
                self._recover(status, self._launch)

    def bind(
        self, programs: int, arguments: list[Any], maps: Sequence[Any], pointers: Sequence[tuple[int, int, int]]
    ) -> Callable[[list[int], int, bool], None]:
        """A launch of which only the pointers and the stream are left to fill in, by one thread at a time.

        Each of `pointers` is an index in `arguments`, an index in the addresses that will be given, and an offset.
        """
        (buffer, launch), descriptions, device = self._new_buffer(), dict(maps), self._device
        self._fill(buffer, programs, 0, [b"" if at in descriptions else x for at, x in enumerate(arguments)])
        raw, places = memoryview(buffer).cast("B"), [(self._offsets[at], *rest, at) for at, *rest in pointers]
        words = raw.cast("Q")
        plain = [(start // 8, source, offset) for start, source, offset, at in places if at not in descriptions]
        mapped = [
            (raw[start : start + _TENSOR_MAP_BYTES], source, offset, descriptions[at])
            for start, source, offset, at in places
            if at in descriptions
        ]

        def bound(addresses: list[int], stream: int, is_current: bool) -> None:
            words[_STREAM_WORD] = stream
            for word, source, offset in plain:
                words[word] = addresses[source] + offset
            for room, source, offset, description in mapped:
                room[:] = tensor_map(device, addresses[source] + offset, *description)
            if status := launch() if is_current else _INVALID_CONTEXT:
                self._recover(status, launch)

        return bound

    def _new_buffer(self) -> tuple[Any, Callable[[], int]]:
        """And the call that launches from it."""
        buffer = ctypes.create_string_buffer(self._struct.size)
        pointers = (c_void_p * len(self._offsets))(*[ctypes.addressof(buffer) + offset for offset in self._offsets])
        return buffer, functools.partial(library().cuLaunchKernelEx, buffer, self._handle, pointers, None)

    def _fill(self, buffer: Any, programs: int, stream: int, arguments: list[Any]) -> None:
        self._struct.pack_into(
            buffer, 0, programs, 1, 1, self._threads, 1, 1, self._shared, stream, *self._attributes, *arguments
        )

    def _recover(self, status: int, launch: Callable[[], int]) -> None:
        if status == _INVALID_CONTEXT:
            _call_on(self._device, self._doing, launch)
        else:
            _check(status, self._doing)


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
    """A TMA descriptor. It holds only what is passed here, and a training step meets the same ones each time."""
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
    return space.raw[start : start + _TENSOR_MAP_BYTES]
