"""Under `torch.compile`, a module's whole call is one operator, and its backward another.

The operator runs the module as it runs eagerly. So the region, the recipe and the scales are read when the graph runs,
none is baked into it, and one graph serves every recipe and every layer of one shape. The compiler has nothing to gain
inside, where everything is fused already.

What backward needs depends on the recipe, so the compiler cannot be told of it. The call's own autograd graph holds it,
and lives as long as a ticket that the compiler saves in its place.
"""

import ast
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ottava import _torch_internals
from ottava._fp8_weight import Fp8Weight
from ottava._scaling.backward import enclosing_pass

_F = TypeVar("_F", bound=Callable[..., Any])
_numbers = itertools.count()
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_forwards: dict[str, Callable[..., Any]] = {}


class Compilable(nn.Module):
    """A module with a `forward` that is `one_operator`. The graph knows it by a number in a CPU tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._enroll()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enroll()

    def _enroll(self) -> None:
        number = next(_numbers)
        _modules[number] = self
        with torch.inference_mode(False):
            self._handle = torch.tensor(number, device="cpu")

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        """`x` is the first tensor among the arguments."""
        return [x.shape]

    def _result_dtype(self, x: Tensor, mixed: torch.dtype | None) -> torch.dtype:
        return mixed or x.dtype


def one_operator(forward: _F) -> _F:
    """An argument that a graph cannot hold, such as a KV cache, breaks the graph instead."""
    name, code = f"{forward.__module__}.{forward.__qualname__}", forward.__code__
    positional = code.co_varnames[1 : code.co_argcount]
    _forwards[name] = forward

    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        arguments = dict(zip(positional[: len(args)], args, strict=True)) | kwargs
        tensors: list[Tensor] = []
        integers: list[int] = []
        layout = [(key, _encode(value, tensors, integers)) for key, value in arguments.items()]
        names = _parameter_names(self)
        if names is None or not tensors or "?" in [form for _, form in layout]:
            return torch.compiler.disable(forward)(self, *args, **kwargs)
        x, kind = tensors[0], tensors[0].device.type
        mixed = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        shapes = self._result_shapes(x, arguments)
        tensors += [_parameter(self, path) for path in names]
        learned = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
        call = repr((name, layout, names, [len(shape) for shape in shapes], learned, self.training))
        sizes, dtype = [size for shape in shapes for size in shape], self._result_dtype(x, mixed)
        _, *results = _forward(self._handle, call, tensors, integers, sizes, dtype, mixed)
        return results[0] if len(results) == 1 else tuple(results)

    return cast(_F, wrapper)


def _encode(value: Any, tensors: list[Tensor], integers: list[int]) -> Any:
    """A literal from which `_decode` makes `value` again. Integers stay out of it, because they may be symbolic."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor"
    if isinstance(value, tuple | list):
        forms = [_encode(member, tensors, integers) for member in value]
        return "?" if "?" in forms else forms
    if isinstance(value, int) and not isinstance(value, bool):
        integers.append(value)
        return "integer"
    return (value,) if value is None or isinstance(value, bool | float | str) else "?"


def _decode(form: Any, tensors: Iterator[Tensor], integers: Iterator[int]) -> Any:
    if isinstance(form, list):
        return tuple([_decode(member, tensors, integers) for member in form])
    return next(tensors) if form == "tensor" else next(integers) if form == "integer" else form[0]


def _parameter_names(module: nn.Module) -> list[str] | None:
    """Frozen FP8 weights stay out of the graph. None means that one is not frozen."""
    names = []
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if type(parameter) is not Fp8Weight:
            names.append(name)
        elif parameter.requires_grad and torch.is_grad_enabled():
            return None
    return names


def _parameter(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


class _Call(NamedTuple):
    forward: str
    layout: list[tuple[str, Any]]
    parameters: list[str]
    ranks: list[int]
    learned: list[bool]  # For each tensor, whether it needs a gradient.
    training: bool

    def shapes(self, sizes: Sequence[int]) -> list[Sequence[int]]:
        return [sizes[start:end] for start, end in itertools.pairwise(itertools.accumulate(self.ranks, initial=0))]


@functools.cache
def _parsed(call: str) -> _Call:
    return _Call(*ast.literal_eval(call))


class _Pending:
    """The autograd graph of one call.

    The compiler may reuse the memory of an input, and make its values again elsewhere for backward. So the graph keeps
    no input, only its index, and reads it from those that the backward operator is given.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = inputs
        self.sources: list[Any] = []
        self.results: list[Any] = []
        self._where = {x.untyped_storage().data_ptr(): index for index, x in enumerate(inputs) if x.numel()}
        self._kept: set[int] = set()

    def pack(self, saved: Tensor) -> Any:
        address = saved.untyped_storage().data_ptr()
        index = self._where.get(address)
        if index is None or not self._is_part_of(saved, self.inputs[index]):
            self._kept.add(address)
            return saved.detach() if index is None else saved.detach().clone()
        return index, saved.shape, saved.stride(), saved.storage_offset() - self.inputs[index].storage_offset()

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        index, shape, strides, offset = packed
        source = self.inputs[index].contiguous()
        return source.as_strided(shape, strides, source.storage_offset() + offset)

    def for_the_compiler(self, result: Tensor) -> Tensor:
        """In memory that nothing else reads."""
        address = result.untyped_storage().data_ptr()
        if address in self._where or address in self._kept or result.storage_offset() or not result.is_contiguous():
            return result.detach().clone(memory_format=torch.contiguous_format)
        self._kept.add(address)
        return result.detach()

    def forget_addresses(self) -> None:
        self._where, self._kept, self.inputs = {}, set(), ()

    @staticmethod
    def _is_part_of(saved: Tensor, whole: Tensor) -> bool:
        first = saved.storage_offset() - whole.storage_offset()
        last = first + sum((size - 1) * stride for size, stride in zip(saved.shape, saved.stride(), strict=True))
        return whole.is_contiguous() and saved.dtype == whole.dtype and first >= 0 and last < whole.numel()


_pending: dict[int, _Pending] = {}


class _Sources(torch.autograd.Function):
    """Makes tensors differentiable with no leaf of their own, which would keep their memory alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([tensor.detach() for tensor in tensors])


@contextmanager
def _using(module: nn.Module, names: list[str], tensors: Sequence[Tensor]) -> Iterator[None]:
    """Put `tensors` in place of these parameters, with their attributes, such as `main_grad`."""
    replaced = []
    try:
        for path, tensor in zip(names, tensors, strict=True):
            parent, _, name = path.rpartition(".")
            table: dict[str, Any] = (_parameter(module, parent) if parent else module)._parameters
            replaced.append((table, name, table[name]))
            tensor.__dict__, table[name] = table[name].__dict__, tensor
        yield
    finally:
        for table, name, parameter in reversed(replaced):
            table[name] = parameter


@torch.library.custom_op("ottava::forward", mutates_args=(), tags=_torch_internals.OPAQUE_OPERATOR)
def _forward(
    handle: Tensor,
    call: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    sizes: Sequence[int],
    dtype: torch.dtype,
    mixed: torch.dtype | None,
) -> list[Tensor]:
    """The ticket, and then the results."""
    module, parsed, pending = _modules[int(handle)], _parsed(call), _Pending(tensors)
    differentiable, count = any(parsed.learned), len(tensors) - len(parsed.parameters)
    with (
        _torch_internals.eager_inside_operator(differentiable),
        torch.autocast(tensors[0].device.type, mixed, enabled=mixed is not None, cache_enabled=False),
        torch.autograd.graph.saved_tensors_hooks(pending.pack, weakref.proxy(pending).unpack),
    ):
        given = [tensor.detach() for tensor in tensors]
        if differentiable:
            anchor = torch.empty(0, requires_grad=True, device="cpu")
            sources = _Sources.apply(anchor, *itertools.compress(given, parsed.learned))
            pending.sources = list(map(torch.autograd.graph.get_gradient_edge, sources))
            for index, source in zip(itertools.compress(itertools.count(), parsed.learned), sources, strict=False):
                given[index] = source
        streams = iter(given), iter(integers)
        arguments = {key: _decode(form, *streams) for key, form in parsed.layout}
        with _using(module, parsed.parameters, given[count:]):
            results = _forwards[parsed.forward](module, **arguments)
        results = results if isinstance(results, tuple) else (results,)
        pending.results = [torch.autograd.graph.get_gradient_edge(y) if y.requires_grad else None for y in results]
    found, expected = [(list(y.shape), y.dtype) for y in results], [(list(s), dtype) for s in parsed.shapes(sizes)]
    if found != expected:
        raise RuntimeError(f"Under torch.compile, {type(module).__name__} must return {expected}, not {found}")
    outputs = list(map(pending.for_the_compiler, results))
    pending.forget_addresses()
    ticket = torch.tensor(number := next(_numbers), device="cpu")
    if differentiable:
        _pending[number] = pending
        weakref.finalize(ticket.untyped_storage(), _pending.pop, number, None)
    return [ticket, *outputs]


@_forward.register_fake
def _(handle: Tensor, call: str, tensors: Any, integers: Any, sizes: Any, dtype: Any, mixed: Any) -> list[Tensor]:
    return [torch.empty_like(handle), *(tensors[0].new_empty(s, dtype=dtype) for s in _parsed(call).shapes(sizes))]


@torch.library.custom_op("ottava::backward", mutates_args=(), tags=_torch_internals.OPAQUE_OPERATOR[1:])
def _backward(ticket: Tensor, call: str, tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the tensors that need one."""
    pending = _pending.get(int(ticket))
    if pending is None:
        raise RuntimeError("A compiled Ottava module cannot have its saved tensors moved, as by save_on_cpu")
    edges = [(edge, grad) for edge, grad in zip(pending.results, grads, strict=True) if edge is not None]
    pending.inputs, retain = tensors, _torch_internals.graph_is_retained()
    try:
        with _torch_internals.eager_inside_operator(False), enclosing_pass():
            outputs, given = [edge for edge, _ in edges], [grad for _, grad in edges]
            found = torch.autograd.grad(outputs, pending.sources, given, retain, allow_unused=True)
    finally:
        pending.forget_addresses()
    owner, sources = _Pending([*tensors, *grads]), itertools.compress(tensors, _parsed(call).learned)
    return [
        x.new_zeros(x.shape) if grad is None else owner.for_the_compiler(grad)
        for x, grad in zip(sources, found, strict=True)
    ]


@_backward.register_fake
def _(ticket: Tensor, call: str, tensors: Any, grads: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in itertools.compress(tensors, _parsed(call).learned)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.call, ctx.nothing = inputs[1], [[None] * len(x) if isinstance(x, list) and not x else None for x in inputs]
    ctx.save_for_backward(output[0], *inputs[2])


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    ticket, *tensors = ctx.saved_tensors
    found = iter(_backward(ticket, ctx.call, tensors, grads[1:]))
    return None, None, [next(found) if learned else None for learned in _parsed(ctx.call).learned], *ctx.nothing[3:]


_forward.register_autograd(_differentiate, setup_context=_save)
