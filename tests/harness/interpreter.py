"""Run kernels in Triton's interpreter, with its arithmetic corrected to what a GPU does."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from ottava._runtime.launch import Const, Signature, Tiles

# NumPy lacks these types, so the interpreter holds them as unsigned integers.
_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16, np.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8, np.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8, np.uint8),
}
PREFETCHED = collections.deque(maxlen=4096)  # The address and the bytes of the latest prefetches.
launched = SimpleNamespace(options=None)  # Of the kernel that is running.
_parsing = threading.Lock()
_INSTRUCTIONS = {"tanh.approx.f32": np.tanh, "sin.approx.f32": np.sin, "cos.approx.f32": np.cos}


def _values(handle):
    if handle.dtype.scalar.name not in _NARROW:
        return handle.data
    dtype, _, bits = _NARROW[handle.dtype.scalar.name]
    return torch.from_numpy(np.array(handle.data).view(bits)).view(dtype).float().numpy()


def _convert(self, source, target, rounding=None):
    """Round to nearest even. FP8 saturates, infinity included, and keeps NaN."""
    values, target = _values(source), target.scalar
    if target.name not in _NARROW:
        return TensorHandle(values.astype(interpreter._get_np_dtype(target)), target)
    dtype, bits, _ = _NARROW[target.name]
    values = torch.from_numpy(np.array(values, dtype=np.float32))
    if dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return TensorHandle(values.to(dtype).view(bits).numpy(), target)


def _dot(self, a, b, total, *options):
    return TensorHandle(_values(a).astype(np.float32) @ _values(b).astype(np.float32) + total.data, total.dtype.scalar)


def _fma(self, x, y, z):
    return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _binary_op(self, left, right, operation, original=InterpreterBuilder.binary_op):
    """Triton labels a comparison's result with its operands' type, so a broadcast would make a mask of integers."""
    result = original(self, left, right, operation)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


class _Results(list):
    get_result = list.__getitem__


def _inline_asm(self, text, constraints, operands, *options):
    if "prefetch" in text:
        address, size, threads = (operand.data for operand in operands)
        assert not (address % 16).any() and not (size % 16).any() and size[threads > 0].all()
        PREFETCHED.extend(zip(address[threads > 0].tolist(), size[threads > 0].tolist(), strict=True))
    if "prefetch" in text or "griddepcontrol" in text:
        return _Results([TensorHandle(np.zeros(operands[0].data.shape if operands else 1, np.int32), tl.int32)])
    if "cvt.rn.satfinite" in text:
        rounded = _convert(self, operands[0], tl.float8e4nv if "e4m3" in text else tl.float8e5)
        return _Results([TensorHandle(rounded.data, tl.uint8)])
    return _Results([TensorHandle(_INSTRUCTIONS[text.split()[0]](operands[0].data), tl.float32)])


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """A loop bound is an array of one element, which recent NumPy does not take as an integer."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _rewrite_ast(self, original=interpreter.FunctionRewriter.rewrite_ast):
    """Gluon's warpgroups are threads here, and Python 3.11's parser fails if two threads are in it."""
    with _parsing:
        return original(self)


def _by_name(numpy_type):
    """The interpreter builds its whole table of types at each look-up."""
    known = {}
    return lambda dtype: (
        known[name] if (name := dtype.scalar.name) in known else known.setdefault(name, numpy_type(dtype))
    )


interpreter._patch_lang_tensor = _patch_tensor
interpreter.FunctionRewriter.rewrite_ast = _rewrite_ast
tl.constexpr.__rmod__ = lambda self, other: other % self.value  # A loop's index is a Python integer here.
tl.constexpr.__rmul__ = lambda self, other: other * self.value if isinstance(other, tuple) else self * other
InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _convert
InterpreterBuilder.binary_op = _binary_op
InterpreterBuilder.create_dot = _dot
InterpreterBuilder.create_fma = _fma
InterpreterBuilder.create_inline_asm = _inline_asm
InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
# Each integer sum would be made again in 64 bits, for an assertion that is never evaluated.
_builder_in_use = interpreter.interpreter_builder
_builder_in_use.options = dataclasses.replace(_builder_in_use.options, sanitize_overflow=False)
interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
# `load` patches the language. Doing so again at every call is most of the interpreter's time.
InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)


def reads_before_waiting(monkeypatch):
    """A set that gets each address that a thread loads from until it has waited for the kernel before."""
    addresses, thread, load = set(), threading.local(), InterpreterBuilder.create_masked_load

    def note_wait(self, text, *rest):
        thread.has_waited = getattr(thread, "has_waited", False) or "griddepcontrol.wait" in text
        return _inline_asm(self, text, *rest)

    def note_load(self, pointers, mask, *rest, **options):
        if not getattr(thread, "has_waited", False):
            addresses.update(pointers.data[mask.data].tolist())
        return load(self, pointers, mask, *rest, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", note_wait)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", note_load)
    return addresses


def _scalar(value, numpy_type, triton_type):
    return tl.tensor(TensorHandle(np.array([value], dtype=numpy_type), triton_type), triton_type)


def _descriptor(dtype, box, values):
    address, shape, strides = next(values), [next(values) for _ in box], [next(values) for _ in box]
    elements = max(size * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (elements * dtype.itemsize)).from_address(address)
    return TensorDescriptor(torch.frombuffer(memory, dtype=dtype), shape, strides, list(box))


def _builder(argument, kind):
    """A function that makes an argument like this one from the flat values that the driver would be given."""
    if kind == "constexpr":
        value = int(argument) if isinstance(argument, Const) else argument
        return lambda values: tl.constexpr(value) if isinstance(value, int) else value
    if isinstance(argument, Tiles):
        return functools.partial(_descriptor, argument.tensor.dtype, argument.box)
    if isinstance(argument, tuple):
        members = [_builder(member, its_kind) for member, its_kind in zip(argument, kind, strict=True)]
        make = getattr(type(argument), "_make", tuple)
        return lambda values: make([member(values) for member in members])
    numpy_type = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}.get(kind, np.uint64)
    return lambda values: _scalar(next(values), numpy_type, tl.str_to_ty(kind, None))


def load(kernel, options, arguments):
    """Returns a function of the grid size and the flat argument values."""
    builders = [_builder(*pair) for pair in zip(arguments, Signature(arguments).types, strict=True)]

    def run(programs, values):
        values, launched.options = iter(values), options
        with np.errstate(all="ignore"), warnings.catch_warnings(), contextlib.ExitStack() as stack:
            stack.callback(interpreter._patch_lang(tl.zeros.fn).restore)  # For the functions of Triton's own library.
            stack.enter_context(_disable_current_modes())  # What happens inside a kernel is hidden from PyTorch.
            warnings.filterwarnings("ignore", "All-NaN")
            kernel.jit[(programs,)](*[build(values) for build in builders])

    return run
