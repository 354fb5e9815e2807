"""Compiles a kernel once for each kind of argument list, and launches it with little work on the host.

An argument's Python type says how it is passed:

    None, bool, str, Const   fixed at compile time
    int                      int32, specialised on being a multiple of 16
    Stride                   the same in int64
    Count                    int32, never specialised: use it for anything that follows the number of tokens
    float                    float32
    Tensor                   a pointer, specialised on 16-byte alignment unless the tensor is a scalar
    Tiles                    a TMA descriptor
    any other tuple          its members, by these same rules

An instance comes from a pack if one has it, or else from the cache, or else from Triton's compiler.
"""

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource, GluonJITFunction

from ottava._core import torch_internals
from ottava._runtime import driver, hardware
from ottava._runtime.packs import cache, installed, record
from ottava._runtime.packs.instances import Compiled, Instance

_TYPE_NAMES = {
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.uint8: "u8",
}
GLUON = True  # Whether the Gluon kernels are used. `_ops.select` clears this if they do not pass their trial.
_DIVISIBLE = [["tt.divisibility", 16]]
_SCALAR_FORMATS = {"fp32": "f", "i32": "i", "i64": "q"}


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
    registers: int = 0  # The most that a thread may have. 0 leaves that to the compiler.


class _Instance(NamedTuple):
    function: driver.Function
    boxes: list[tuple[tuple[int, ...], int]]  # For each descriptor, the box and swizzle that the compiler chose.


class _Thread(threading.local):
    watcher: Callable[..., None] | None = None


_thread = _Thread()
KERNELS: dict[str, "Kernel"] = {}  # Those whose module has been imported, by name.
_listings: list[list[Instance]] = []
_compiling = threading.Lock()  # Triton parses source, and Python 3.11's parser fails if two threads are in it.


@contextmanager
def watching(watcher: Callable[..., None]) -> Iterator[None]:
    """Tells `watcher` of each launch that this thread makes."""
    _thread.watcher = watcher
    try:
        yield
    finally:
        _thread.watcher = None


@contextmanager
def listing() -> Iterator[list[Instance]]:
    """Launches nothing, in any thread, and lists the instance that each launch would need."""
    for kernel in KERNELS.values():
        kernel._instances.clear()  # Only the slow path looks for a listing.
    _listings.append([])
    try:
        yield _listings[-1]
    finally:
        _listings.pop()


def destination(device: int) -> tuple[int, bool]:
    """Returns the device's current stream, and whether it is the current device."""
    return torch_internals.raw_stream(device), torch_internals.current_device() == device


def pdl_mode(device: int, kind: Literal["trigger_before_wait", "trigger_after_wait"]) -> driver.PdlMode:
    """Returns the argument `PDL` for a kernel of this kind, which is None before Hopper.

    See `_kernels/common/pdl.py`.
    """
    return kind if hardware.chip(device).capability >= 90 else None


class Kernel:
    """A Triton or Gluon kernel over a one-dimensional grid."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.jit, self._gluon = triton.jit(function), GluonJITFunction(function)
        self.name = function.__name__
        self._instances: dict[tuple[Any, ...], _Instance] = {}
        namesake = KERNELS.get(self.name, self)
        assert namesake.jit.fn.__module__ == function.__module__, (
            f"Packs cannot tell two kernels named {self.name} apart"
        )
        KERNELS[self.name] = self

    def __call__(self, device: int, programs: int, options: Options, *arguments: Any) -> None:
        kinds: list[Any] = [device, options]
        values: list[Any] = []
        tiles: list[tuple[int, Tensor]] = []
        _flatten(arguments, kinds, values, tiles)
        key = tuple(kinds)
        instance = self._instances.get(key)
        if instance is None:
            if _listings:
                _listings[-1].append(self._name_instance(device, options, _kind_of(arguments)))
                return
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
        """Compiles the kernel for arguments of these kinds. It needs no GPU, and the tensors may be anywhere."""
        return self._compile(capability, options, Signature(arguments))

    def build(self, instance: Instance) -> Compiled:
        """Compiles an instance that a pack or the cache is to hold."""
        compiled = self._compile(instance.capability, Options(**instance.options), Signature.of_kinds(instance.kinds))
        meta = compiled.metadata
        if meta.global_scratch_size or meta.profile_scratch_size:
            raise RuntimeError(f"{meta.name} was compiled to use scratch memory, which Ottava's launcher does not give")
        boxes = [(tuple(m["block_size"]), m["swizzle"]) for m in meta.tensordesc_meta or ()]
        return Compiled(meta.name, instance.capability, compiled.asm["cubin"], 32 * meta.num_warps, meta.shared, boxes)

    def _compile(self, capability: int, options: Options, signature: "Signature") -> Any:
        types = dict(zip(self.jit.arg_names, signature.types, strict=True))
        kind, function = (GluonASTSource, self._gluon) if options.gluon else (ASTSource, self.jit)
        source = kind(function, types, signature.constants, signature.hints)
        settings = {
            "num_warps": options.num_warps,
            "num_stages": options.num_stages,
            "maxnreg": options.registers or None,
            "enable_fp_fusion": True,  # Triton's default depends on its release.
        }
        with _compiling:
            return triton.compile(source, GPUTarget("cuda", capability, 32), settings)

    def _name_instance(self, device: int, options: Options, kinds: list[Any]) -> Instance:
        return Instance(self.name, hardware.chip(device).capability, options._asdict(), kinds)

    def _load(self, device: int, options: Options, arguments: tuple[Any, ...]) -> _Instance:
        signature = Signature(arguments)
        instance = self._name_instance(device, options, signature.kinds)
        record.note(instance)
        debug = not triton.knobs.compilation.disable_line_info
        code = installed.find(instance) or cache.obtain(instance, debug, lambda: self.build(instance))
        formats = [*signature.formats, driver.POINTER, driver.POINTER]
        pdl = dict(zip(self.jit.arg_names, arguments, strict=True)).get("PDL")
        function = driver.Function(device, code.kernel, code.cubin, code.threads, code.shared, formats, pdl)
        return _Instance(function, code.boxes)


def _flatten(arguments: Iterable[Any], kinds: list[Any], values: list[Any], tiles: list[tuple[int, Tensor]]) -> None:
    """Adds what tells one instance from another to `kinds`, and what is passed at launch to `values`.

    This is the hot path.
    """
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


def _kind_of(argument: Any) -> Any:
    """Returns all that the compiler learns of an argument, as JSON can hold it.

    A constant is itself, with "=" before a string. Anything passed at launch is Triton's name for its type, with ":16"
    after a multiple of 16. A tuple is a list, or a dict if its members have names.
    """
    if argument is None or isinstance(argument, bool):
        return argument
    if isinstance(argument, Const):
        return int(argument)
    if isinstance(argument, str):
        return f"={argument}"
    if isinstance(argument, float):
        return "fp32"
    if isinstance(argument, int):
        name = "i64" if isinstance(argument, Stride) else "i32"
        return name if isinstance(argument, Count) or argument % 16 else f"{name}:16"
    if isinstance(argument, Tiles):
        layout = argument.layout and f",{argument.layout}"
        return f"tensordesc<{_TYPE_NAMES[argument.tensor.dtype]}{list(argument.box)}{layout}>"
    if isinstance(argument, tuple):
        members = list(map(_kind_of, argument))
        return dict(zip(argument._fields, members, strict=True)) if hasattr(argument, "_fields") else members
    name = f"*{_TYPE_NAMES[argument.dtype]}"
    return f"{name}:16" if argument.ndim and argument.data_ptr() % 16 == 0 else name


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    """Returns a class with these fields. Triton takes only the names of the fields from a class."""
    return collections.namedtuple("Fields", fields)


class Signature:
    """An argument list as plain `kinds`, as Triton's compiler wants it, and as `struct` codes for the launch."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._adopt(_kind_of(arguments))

    @classmethod
    def of_kinds(cls, kinds: list[Any]) -> "Signature":
        signature = cls(())
        signature._adopt(kinds)
        return signature

    def _adopt(self, kinds: list[Any]) -> None:
        self.kinds = kinds
        self.constants: dict[tuple[int, ...], Any] = {}
        self.hints: dict[tuple[int, ...], Any] = {}
        self.formats: list[str] = []
        self.types = self._describe(kinds, ())

    def _describe(self, kind: Any, path: tuple[int, ...]) -> Any:
        if isinstance(kind, list | dict):
            inner = kind.values() if isinstance(kind, dict) else kind
            members = [self._describe(member, (*path, index)) for index, member in enumerate(inner)]
            # Triton 3.6 forgets an inner tuple's constants at a branch, unless the outer ends with one of its own.
            depths = [len(at) - len(path) for at in self.constants if at[: len(path)] == path]
            assert not path or 1 not in depths or depths[-1] == 1, f"{kind} must end with a constant"
            return _named_tuple(tuple(kind))(*members) if isinstance(kind, dict) else tuple(members)
        if not isinstance(kind, str) or kind.startswith("="):
            self.constants[path] = kind[1:] if isinstance(kind, str) else kind
            return "constexpr"
        if kind.startswith("tensordesc"):
            rank = kind.partition("]")[0].count(",") + 1
            self.formats += [driver.TENSOR_MAP, *"i" * rank, *"q" * rank]
            return kind
        if kind.endswith(":16"):
            self.hints[path] = _DIVISIBLE
        name = kind.removesuffix(":16")
        self.formats.append(driver.POINTER if name.startswith("*") else _SCALAR_FORMATS[name])
        return name
