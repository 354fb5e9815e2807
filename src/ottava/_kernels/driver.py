"""The few CUDA driver calls that launch a kernel. Going through ctypes needs no C compiler, as Triton's way does."""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_INVALID_CONTEXT = 201  # CUresult
_L2_PROMOTION_128B = 2  # CUtensorMapL2promotion
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType. A copy cares only for an element's size.
_LAUNCH_CONFIG = "7I4xQ16x"  # CUlaunchConfig: grid, block, shared bytes, stream, no attributes.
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

    def __init__(self, device: int, name: str, cubin: bytes, threads: int, shared: int, formats: Sequence[str]) -> None:
        cuda, doing = library(), f"loading {name}"
        module, handle = c_void_p(), c_void_p()
        _call_on(device, doing, cuda.cuModuleLoadData, byref(module), cubin)
        _call_on(device, doing, cuda.cuModuleGetFunction, byref(handle), module, name.encode())
        _call_on(device, doing, cuda.cuFuncSetAttribute, handle, _MAX_DYNAMIC_SHARED_BYTES, shared)
        self._device, self._doing, self._threads, self._shared = device, f"launching {name}", threads, shared

        # One buffer holds the launch configuration and every argument, so that a launch fills it with one call.
        layout, offsets = _LAUNCH_CONFIG, []
        for code in formats:
            layout += code
            offsets.append(struct.calcsize(layout) - struct.calcsize(code))
        self._pack = struct.Struct(layout).pack_into
        self._buffer = ctypes.create_string_buffer(struct.calcsize(layout))
        pointers = (c_void_p * len(offsets))(*(ctypes.addressof(self._buffer) + offset for offset in offsets))
        self._launch = functools.partial(cuda.cuLaunchKernelEx, self._buffer, handle, pointers, None)
        self._lock = threading.Lock()
        self.pointers = pointer_indices(formats)

    def launch(self, programs: int, arguments: list[Any], maps: Sequence[Any], stream: int, is_current: bool) -> None:
        """Each of `maps` is the index of an address in `arguments`, and the rest of what `tensor_map` needs."""
        for at, description in maps:
            arguments[at] = tensor_map(self._device, arguments[at], *description)
        with self._lock:
            self._pack(self._buffer, 0, programs, 1, 1, self._threads, 1, 1, self._shared, stream, *arguments)
            status = self._launch() if is_current else _INVALID_CONTEXT
            if status == _INVALID_CONTEXT:
                _call_on(self._device, self._doing, self._launch)
            elif status:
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
