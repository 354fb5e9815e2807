"""Compile a kernel once for each kind of argument list, and launch it with little work on the host.

An argument's Python type says how it is passed:

    None, bool, str, Const   fixed at compile time
    int                      int32, specialised on being a multiple of 16
    Stride                   the same in int64
    Count                    int32, never specialised: use it for anything that follows the number of tokens
    float                    float32
    Tensor                   a pointer, specialised on 16-byte alignment unless the tensor is a scalar
    Tiles                    a TMA descriptor
    any other tuple          its members, by these same rules
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource, GluonJITFunction

from ottava import _torch_internals
from ottava._kernels import driver

_TYPE_NAMES = {
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
}
# Gluon is experimental and changes with each Triton release, so it is used only with those that it has run under.
GLUON = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "8"])
_DIVISIBLE = [["tt.divisibility", 16]]


class Const(int):
    """An integer that is fixed at compile time."""


class Count(int):
    """An integer that no kernel is specialised on."""


class Stride(int):
    """An integer that may not fit in 32 bits."""


class Tiles(NamedTuple):
    """A tensor that the kernel reads in boxes of one shape, through TMA."""

    tensor: Tensor
    box: tuple[int, ...]
    layout: str = ""  # For Gluon, the `repr` of a box's layout in shared memory.


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    gluon: bool = False  # Compile the same source as Gluon, in which it says which thread holds what.


class _Instance(NamedTuple):
    function: driver.Function
    boxes: list[tuple[tuple[int, ...], int]]  # For each descriptor, the box and swizzle that the compiler chose.


class _Thread(threading.local):
    watcher: Callable[..., None] | None = None


_thread = _Thread()


@contextmanager
def watching(watcher: Callable[..., None]) -> Iterator[None]:
    """Tell `watcher` of each launch that this thread makes."""
    _thread.watcher = watcher
    try:
        yield
    finally:
        _thread.watcher = None


def destination(device: int) -> tuple[int, bool]:
    """The device's current stream, and whether it is the current device."""
    return _torch_internals.raw_stream(device), _torch_internals.current_device() == device


class Kernel:
    """A Triton or Gluon kernel over a one-dimensional grid."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.jit, self._gluon = triton.jit(function), GluonJITFunction(function)
        self._instances: dict[tuple[Any, ...], _Instance] = {}

    def __call__(self, device: int, programs: int, options: Options, *arguments: Any) -> None:
        kinds: list[Any] = [device, options]
        values: list[Any] = []
        tiles: list[tuple[int, Tensor]] = []
        _flatten(arguments, kinds, values, tiles)
        key = tuple(kinds)
        instance = self._instances.get(key)
        if instance is None:
            instance = self._instances[key] = self._load(device, options, arguments)
        maps = [
            (at, (tensor.itemsize, tensor.shape, tensor.stride(), *box))
            for (at, tensor), box in zip(tiles, instance.boxes, strict=True)
        ]
        values += (0, 0)  # Triton's two scratch pointers, which no kernel here uses.
        if _thread.watcher is not None:
            _thread.watcher(instance.function, programs, values, maps)
        instance.function.launch(programs, values, maps, *destination(device))

    def compile(self, capability: int, options: Options, arguments: tuple[Any, ...]) -> Any:
        """Compile for arguments of these kinds. It needs no GPU, and the tensors may be anywhere."""
        signature = Signature(arguments)
        types = dict(zip(self.jit.arg_names, signature.types, strict=True))
        kind, function = (GluonASTSource, self._gluon) if options.gluon else (ASTSource, self.jit)
        source = kind(function, types, signature.constants, signature.hints)
        return triton.compile(
            source,
            GPUTarget("cuda", capability, 32),
            {"num_warps": options.num_warps, "num_stages": options.num_stages},
        )

    def _load(self, device: int, options: Options, arguments: tuple[Any, ...]) -> _Instance:
        major, minor = torch.cuda.get_device_capability(device)
        compiled = self.compile(10 * major + minor, options, arguments)
        meta = compiled.metadata
        if meta.global_scratch_size or meta.profile_scratch_size:
            raise RuntimeError(f"{meta.name} was compiled to use scratch memory, which Ottava's launcher does not give")
        formats = [*Signature(arguments).formats, driver.POINTER, driver.POINTER]
        function = driver.Function(device, meta.name, compiled.asm["cubin"], 32 * meta.num_warps, meta.shared, formats)
        return _Instance(function, [(tuple(m["block_size"]), m["swizzle"]) for m in meta.tensordesc_meta or ()])


def _flatten(arguments: Iterable[Any], kinds: list[Any], values: list[Any], tiles: list[tuple[int, Tensor]]) -> None:
    """The hot path: what tells one instance from another goes to `kinds`, and what is passed to `values`."""
    for argument in arguments:
        kind = type(argument)
        if argument is None or kind is bool or kind is str or kind is Const:
            kinds.append(argument)
        elif kind is int or kind is Stride:
            kinds.append("any" if argument & 15 else "multiple of 16")
            values.append(argument)
        elif kind is float or kind is Count:
            kinds.append(kind)
            values.append(argument)
        elif kind is Tiles:
            tensor = argument.tensor
            kinds += (argument.box, tensor.dtype)
            tiles.append((len(values), tensor))
            values += (tensor.data_ptr(), *tensor.shape, *tensor.stride())
        elif isinstance(argument, tuple):
            kinds.append(kind)
            _flatten(argument, kinds, values, tiles)
        else:
            address = argument.data_ptr()
            kinds.append(argument.dtype if argument.ndim and not address & 15 else (argument.dtype,))
            values.append(address)


class Signature:
    """An argument list as Triton's compiler wants it, and as `struct` codes for the launch."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.constants: dict[tuple[int, ...], Any] = {}
        self.hints: dict[tuple[int, ...], Any] = {}
        self.formats: list[str] = []
        self.types = self._describe(arguments, ())

    def _describe(self, argument: Any, path: tuple[int, ...]) -> Any:
        if argument is None or isinstance(argument, bool | str | Const):
            self.constants[path] = int(argument) if isinstance(argument, Const) else argument
            return "constexpr"
        if isinstance(argument, float):
            self.formats.append("f")
            return "fp32"
        if isinstance(argument, int):
            if not isinstance(argument, Count) and argument % 16 == 0:
                self.hints[path] = _DIVISIBLE
            code, name = ("q", "i64") if isinstance(argument, Stride) else ("i", "i32")
            self.formats.append(code)
            return name
        if isinstance(argument, Tiles):
            rank, layout = len(argument.box), argument.layout and f",{argument.layout}"
            self.formats += [driver.TENSOR_MAP, *"i" * rank, *"q" * rank]
            return f"tensordesc<{_TYPE_NAMES[argument.tensor.dtype]}{list(argument.box)}{layout}>"
        if isinstance(argument, tuple):
            members = [self._describe(member, (*path, index)) for index, member in enumerate(argument)]
            # Triton 3.6 forgets an inner tuple's constants at a branch, unless the outer ends with one of its own.
            depths = [len(at) - len(path) for at in self.constants if at[: len(path)] == path]
            assert not path or 1 not in depths or depths[-1] == 1, f"{type(argument).__name__} must end with a constant"
            return type(argument)(*members) if hasattr(argument, "_fields") else tuple(members)
        if argument.ndim and argument.data_ptr() % 16 == 0:
            self.hints[path] = _DIVISIBLE
        self.formats.append(driver.POINTER)
        return f"*{_TYPE_NAMES[argument.dtype]}"
