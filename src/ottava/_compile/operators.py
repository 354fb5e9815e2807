"""The operators that stand for a module's call, and for its backward, in a compiled graph.

What backward needs depends on the recipe, so the compiler cannot be told of it. A `SavedCall` holds it, and lives as
long as a ticket that the compiler saves in its place.
"""

import ast
import functools
import inspect
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava._compile.saved_call import DirectCall, GraphCall, SavedCall
from ottava._core import torch_internals
from ottava._core.torch_internals import storage_of

FORWARDS: dict[str, Callable[..., Any]] = {}
_numbers = itertools.count()
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def handle_for(module: nn.Module) -> Tensor:
    """Returns the CPU tensor by which a compiled graph names this module."""
    _modules[number := next(_numbers)] = module
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def has_hooks_inside(module: nn.Module) -> bool:
    return torch_internals.has_hooks(*torch_internals.descendants(module))


class _Thread(threading.local):
    running = False


_thread = _Thread()


def is_running() -> bool:
    """Returns whether this thread is inside a module's operator."""
    return _thread.running


def follow(module: Any, path: str) -> Any:
    """Returns the attribute at a dotted path."""
    for name in path.split("."):
        module = getattr(module, name)
    return module


class _Signature(NamedTuple):
    """The description of a call that a graph holds, as a string of literals."""

    version: str  # The compiler keeps graphs on disk, and must not take another release's for this one's.
    forward: str
    layout: list[tuple[str, Any]]
    parameters: list[str]
    ranks: list[int]
    learned: list[bool]  # For each tensor, whether it needs a gradient.
    grad_mode: bool  # The caller's. Delayed scaling follows it even if no tensor needs a gradient.

    def arguments(self, tensors: list[Tensor], integers: list[int]) -> dict[str, Any]:
        streams = iter(tensors), iter(integers)
        return {key: _decode(form, *streams) for key, form in self.layout}

    def shapes(self, sizes: list[int]) -> list[list[int]]:
        return [sizes[start:end] for start, end in itertools.pairwise(itertools.accumulate(self.ranks, initial=0))]


@functools.cache
def _parsed(call: str) -> _Signature:
    return _Signature(*ast.literal_eval(call))


@functools.cache
def _binds(call: str) -> bool:
    """Returns whether `forward` takes these arguments. If it does not, calling it gives the error."""
    parsed = _parsed(call)
    return {key for key, _ in parsed.layout} <= inspect.signature(FORWARDS[parsed.forward]).parameters.keys()


def _decode(form: Any, tensors: Iterator[Tensor], integers: Iterator[int]) -> Any:
    if isinstance(form, list):
        return tuple([_decode(member, tensors, integers) for member in form])
    return next(tensors) if form == "tensor" else next(integers) if form == "integer" else form[0]


def _handed_over(results: Sequence[Tensor], storages: Any) -> list[Tensor]:
    """Returns the results in dense, aligned memory that nothing else reads, because the compiler may overwrite them."""
    handed, starts = [], set()
    for y in results:
        start = y.data_ptr()
        shared = storage_of(y) in storages or start in starts or start % 16 or not y.is_contiguous()
        handed.append(y.clone(memory_format=torch.contiguous_format) if shared else y)
        starts.add(start)
    return handed


_saved_calls: dict[int, SavedCall] = {}


@contextmanager
def _using(module: nn.Module, names: list[str], tensors: Sequence[Tensor]) -> Iterator[None]:
    """Puts `tensors` in place of these parameters, with their attributes, such as `main_grad`."""
    replaced = []
    try:
        for path, tensor in zip(names, tensors, strict=True):
            parent, _, name = path.rpartition(".")
            table: dict[str, Any] = (follow(module, parent) if parent else module)._parameters
            replaced.append((table, name, table[name]))
            tensor.__dict__, table[name] = table[name].__dict__, tensor
        yield
    finally:
        for table, name, parameter in reversed(replaced):
            table[name] = parameter


def _autocast(kind: str, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Returns the `torch.autocast` that was in force when the call was traced."""
    if dtype is None and not torch.is_autocast_enabled(kind):
        return nullcontext()
    return torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False)


def _as_block(
    module: Any, call: _Signature, tensors: list[Tensor], integers: list[int]
) -> tuple[SavedCall, Any] | None:
    """Runs the call as one block, or returns None if it cannot.

    The graph's tensors must be the module's own parameters, as they are unless they are tied or swapped.
    """
    members = module, *torch_internals.descendants(module)
    own = [parameter for member in members for parameter in member._parameters.values() if parameter is not None]
    given = tensors[len(tensors) - len(call.parameters) :]
    if len(own) != len(given) or not all(map(operator.is_, own, given)) or len(set(map(id, tensors))) < len(tensors):
        return None
    tensors = [tensors[0].detach().requires_grad_(call.learned[0]), *tensors[1:]]
    if any(call.learned) and [tensor.requires_grad for tensor in tensors] != call.learned:
        return None
    with module._region():
        if (block := module._one_node_call(call.arguments(tensors, integers))) is None:
            return None
        saved = DirectCall(tensors)
        return saved, saved.run(block, list(itertools.compress(tensors, call.learned)))


def _as_graph(module: Any, call: _Signature, tensors: list[Tensor], integers: list[int]) -> tuple[SavedCall, Any]:
    """Runs the call as it runs eagerly."""

    def forward(given: list[Tensor]) -> Any:
        with _using(module, call.parameters, given[len(given) - len(call.parameters) :]):
            return FORWARDS[call.forward](module, **call.arguments(given, integers))

    saved = GraphCall(tensors)
    return saved, saved.run(forward, [index for index, flag in enumerate(call.learned) if flag])


def _forward(
    handle: Tensor,
    call: str,
    x: Tensor,
    tensors: list[Tensor],
    integers: list[int],
    sizes: list[int],
    dtype: torch.dtype,
    mixed: torch.dtype | None,
) -> list[Tensor]:
    """Runs a module, and returns the ticket and then the results.

    `mixed` is the dtype of `torch.autocast`, if that is on. `x` is an empty tensor on the input's device. It tells
    a recompute whose random numbers to replay, and keeps two equal calls from being merged.
    """
    module, parsed = _modules[int(handle)], _parsed(call)
    if has_hooks_inside(module):
        raise RuntimeError("A hook was added inside a compiled module. Call torch.compiler.reset() after adding it")
    learned = any(parsed.learned)
    try:
        _thread.running = True
        with torch_internals.eager_inside_operator(parsed.grad_mode), _autocast(x.device.type, mixed):
            is_ready = _binds(call) and mixed in (None, tensors[0].dtype)
            ran = _as_block(module, parsed, tensors, integers) if is_ready else None
            saved, results = ran or _as_graph(module, parsed, tensors, integers)
    finally:
        _thread.running = False
    found, expected = [(list(y.shape), y.dtype) for y in results], [(shape, dtype) for shape in parsed.shapes(sizes)]
    if found != expected:
        raise RuntimeError(f"Under torch.compile, {type(module).__name__} must return {expected}, not {found}")
    ticket, saved.inputs = torch.tensor(number := next(_numbers), device="cpu"), ()
    if learned:
        _saved_calls[number] = saved
        weakref.finalize(ticket.untyped_storage(), _saved_calls.pop, number, None)
    return [ticket, *_handed_over(results, saved.storages)]


def _backward(ticket: Tensor, call: str, tensors: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    """Returns the gradients of the tensors that need one."""
    saved = _saved_calls.get(int(ticket))
    if saved is None:
        raise RuntimeError("A compiled Ottava module cannot have its saved tensors moved, as by save_on_cpu")
    saved.inputs = tensors
    try:
        with torch_internals.eager_inside_operator(differentiable=False):
            found = saved.gradients(grads)
    finally:
        saved.inputs = ()
    sources = itertools.compress(tensors, _parsed(call).learned)
    results = [
        x.new_zeros(x.shape) if grad is None else grad.to(x.dtype) for x, grad in zip(sources, found, strict=True)
    ]
    return _handed_over(results, set(map(storage_of, grads)))


def _forward_like(handle: Tensor, call: str, x: Tensor, _: Any, __: Any, sizes: Any, dtype: Any, mixed: Any) -> Any:
    return [torch.empty_like(handle), *(x.new_empty(shape, dtype=dtype) for shape in _parsed(call).shapes(sizes))]


def _backward_like(ticket: Tensor, call: str, tensors: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in itertools.compress(tensors, _parsed(call).learned)]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, call: str, options: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        ticket, *results = torch.ops.ottava.forward(
            handle, call, torch.empty(0, device=tensors[0].device), tensors, *options
        )
        ctx.call = call
        ctx.save_for_backward(ticket, *tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ticket, *tensors = ctx.saved_tensors
        found = iter(torch.ops.ottava.backward(ticket, ctx.call, tensors, grads))
        return None, None, None, *(next(found) if learned else None for learned in _parsed(ctx.call).learned)


def _call(handle: Tensor, call: str, tensors: list[Tensor], *options: Any) -> list[Tensor]:
    """Runs the forward operator with autograd.

    This dissolves as the graph is traced, which leaves two operators with no Python around them.
    """
    return list(_Differentiable.apply(handle, call, options, *tensors))


_OPTIONS = "SymInt[] integers, SymInt[] sizes, ScalarType dtype, ScalarType? mixed"
_ON_THE_HOST = torch.Tag.cudagraph_unsafe
_library = torch.library.Library("ottava", "DEF")
_library.define(f"call(Tensor handle, str call, Tensor[] tensors, {_OPTIONS}) -> Tensor[]")
_library.define(
    f"forward(Tensor handle, str call, Tensor x, Tensor[] tensors, {_OPTIONS}) -> Tensor[]",
    tags=(_ON_THE_HOST, torch.Tag.nondeterministic_seeded),
)
_library.define("backward(Tensor ticket, str call, Tensor[] tensors, Tensor[] grads) -> Tensor[]", tags=(_ON_THE_HOST,))
_library.impl("call", _call, "CompositeImplicitAutograd")
for _name, _run, _like in (("forward", _forward, _forward_like), ("backward", _backward, _backward_like)):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ottava::{_name}", _like, lib=_library)
