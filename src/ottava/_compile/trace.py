"""Under `torch.compile`, a module's whole call is one operator, and its backward another.

The operator runs the module as it runs eagerly. So the region, the recipe and the scales are read when the graph runs,
none is baked into it, and one graph serves every recipe and every layer of one shape. The compiler has nothing to gain
inside, where everything is fused already. This file is the part that the compiler traces.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ottava._blocks.function import BlockCall
from ottava._compile import operators
from ottava._core import torch_internals
from ottava._core.tensors import autocast_dtype, require_dense
from ottava._core.version import __version__
from ottava._weights.sharded import ToGatherInFp8
from ottava._weights.weight import is_stored

_F = TypeVar("_F", bound=Callable[..., Any])
_NO_REGION = nullcontext()


class Compilable(nn.Module):
    """A module whose `forward` is `one_operator`. A graph knows it by a number in a CPU tensor."""

    _casts_input = False  # Whether the first thing that it does under `torch.autocast` is to cast its input.

    def __init__(self) -> None:
        super().__init__()
        self._handle = operators.handle_for(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = operators.handle_for(self)

    def _reads_only_parameters(self) -> bool:
        """Returns whether its weights are all parameters.

        Pruning, for one, puts a computed tensor in a parameter's place.
        """
        return True

    def _one_node_call(self, arguments: dict[str, Any]) -> BlockCall | None:
        """Returns the call that these arguments of `forward` ask for, if that is one block of the input and the
        parameters.
        """
        return None

    def _region(self) -> AbstractContextManager[None]:
        """Returns the context inside which a call is planned and run."""
        return _NO_REGION

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        """Returns the shapes of the results of a call. `x` is the first tensor among its arguments."""
        return [x.shape]

    def _result_dtype(self, x: Tensor, mixed: torch.dtype | None) -> torch.dtype:
        """Returns the dtype of the results. `mixed` is that of `torch.autocast`, if it is on."""
        return mixed or x.dtype


def one_operator(forward: _F) -> _F:
    """Makes a module's `forward` one operator to the compiler.

    An argument that a graph cannot hold, such as a KV cache, breaks the graph instead.
    """
    name, code = f"{forward.__module__}.{forward.__qualname__}", forward.__code__
    positional = code.co_varnames[1 : code.co_argcount]
    needs_first = len(forward.__defaults__ or ()) < len(positional)
    operators.FORWARDS[name] = forward

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (first := args[0] if args else kwargs.get(positional[0])) is not None or (args and needs_first):
            require_dense(positional[0], first)
        if not torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        if torch_internals.graph_is_traced():
            raise NotImplementedError(
                f"An Ottava {type(self).__name__} cannot be exported, because the graph would run only in this "
                "process. Use torch.compile, or export a model of PyTorch's own layers, which may be converted"
            )
        arguments = dict(zip(positional[: len(args)], args, strict=True)) | kwargs
        arguments = {key: arguments[key] for key in positional if key in arguments} | arguments
        tensors: list[Tensor] = []
        integers: list[int] = []
        layout = [(key, _encode(value, tensors, integers)) for key, value in arguments.items()]
        names = _parameter_names(self)
        if names is None or not tensors or "?" in [form for _, form in layout]:
            return torch.compiler.disable(forward)(self, *args, **kwargs)
        x, mixed = tensors[0], autocast_dtype(tensors[0])
        if mixed is not None and self._casts_input and x.is_floating_point():
            tensors[0] = x.to(mixed)  # Where the compiler can fuse it.
        shapes = self._result_shapes(x, arguments)
        tensors += [operators.follow(self, path) for path in names]
        grad_mode = torch.is_grad_enabled()
        learned = [grad_mode and tensor.requires_grad for tensor in tensors]
        call = repr((__version__, name, layout, names, [len(shape) for shape in shapes], learned, grad_mode))
        sizes, dtype = [size for shape in shapes for size in shape], self._result_dtype(x, mixed)
        results = torch.ops.ottava.call(self._handle, call, tensors, integers, sizes, dtype, mixed)
        return results[0] if len(results) == 1 else tuple(results)

    wrapper.__code__ = wrapper.__code__.replace(co_name=forward.__qualname__)  # Recompiles are limited for each code.
    return cast(_F, functools.wraps(forward)(wrapper))


def fits_one_operator(module: Compilable) -> bool:
    """Returns whether a graph can hold a call of this module, given arguments that it can hold."""
    return _parameter_names(module) is not None


def _encode(value: Any, tensors: list[Tensor], integers: list[int]) -> Any:
    """Returns a literal from which the operator makes `value` again.

    Integers stay out of it, because they may be symbolic.
    """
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


def _parameter_names(module: Compilable) -> list[str] | None:
    """Returns the parameters that go into the graph, or None if the call may learn something that the graph would lack.

    Frozen FP8 weights stay out.
    """
    if operators.has_hooks_inside(module) or not module._reads_only_parameters():
        return None
    if any(getattr(each, "_deferred", None) is not None for each in module.modules()):
        return None  # `delay_wgrad_compute` must reach the parameters themselves.
    names = []
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if type(parameter) is ToGatherInFp8:
            return None
        if not is_stored(parameter):
            names.append(name)
        elif parameter.requires_grad and torch.is_grad_enabled():
            return None
    return names
