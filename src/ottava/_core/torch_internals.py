"""The private parts of PyTorch that Ottava uses, apart from some attributes of modules and DTensors.

Each has a test, so that a release which moves one is noticed.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

_T = TypeVar("_T", bound=Tensor)
_F = TypeVar("_F", bound=Callable[..., Any])
_SELECTIVE_CHECKPOINT_MODES = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode


def raw_stream(device: int) -> int:
    """Returns the handle of a GPU's current stream."""
    return torch._C._cuda_getCurrentRawStream(device)


def current_device() -> int:
    return torch._C._cuda_getDevice()


def backward_pass_id() -> int:
    """Returns what identifies the backward pass that this thread is running, or -1 outside one."""
    return torch._C._current_graph_task_id()


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Has autograd call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_run(node: Any) -> bool:
    """Returns whether the backward pass that is running includes this node. `autograd.grad` may leave it out."""
    return torch._C._will_engine_execute_node(node)


def next_node_number() -> int:
    """Returns the number that autograd will give the next node that it makes."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """Returns the number of the node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def inside_autograd_function() -> bool:
    """Returns whether this is the forward of an autograd function, such as a reentrant checkpoint's first pass."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def may_have_backward() -> bool:
    """Returns whether what runs now may be differentiated, at once or by an autograd function that runs it again.

    Such a function hides its caller's gradient mode. But its `ctx`, which is the first argument of a frame on the
    stack, has edges only if it will have a backward.
    """
    if torch.is_grad_enabled() or not inside_autograd_function():
        return torch.is_grad_enabled()
    frame, found = inspect.currentframe(), False
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            ctx: Any = frame.f_locals.get(code.co_varnames[0])
            if isinstance(ctx, torch.autograd.function.BackwardCFunction):
                if ctx.next_functions:
                    return True
                found = True
        frame = frame.f_back
    return not found


def has_hooks(*modules: nn.Module) -> bool:
    """Returns whether a call of any of these modules runs a hook."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
    return bool(modules and nn.modules.module._has_any_global_hook())


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks that a call of this module runs, its own and the global ones."""
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    owners = (module, "_"), (nn.modules.module, "_global_")
    return [hook for owner, prefix in owners for kind in kinds for hook in getattr(owner, prefix + kind).values()]


def sdpa_is_replaced() -> bool:
    """Returns whether something, such as context parallelism, has put its own function in the place of SDPA."""
    return nn.functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention


def descendants(module: nn.Module) -> list[nn.Module]:
    """Returns the modules inside `module`, in the order of `modules()`, but faster and with any that come twice."""
    found = []
    for child in module._modules.values():
        if child is not None:
            found += [child, *descendants(child)] if child._modules else [child]
    return found


def is_fully_sharded(module: nn.Module) -> bool:
    """Returns whether FSDP manages this module's parameters, through it or through a parent."""
    return "_is_fsdp_managed_module" in module.__dict__


def scaled_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    return torch._scaled_mm(a, b, a_scale, b_scale, bias, None, dtype, fast)


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, scale: float
) -> tuple[Tensor, ...]:
    """Runs one backend of SDPA, whatever the global choice. Returns its result, its log-sum-exp and any RNG state."""
    if query.is_cpu:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, causal, scale=scale)
    made = torch._scaled_dot_product_cudnn_attention(query, key, value, None, True, dropout, causal, scale=scale)
    return *made[:2], *made[6:8]


def dense_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    made: Sequence[Any],
    dropout: float,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if query.is_cpu:
        operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    else:
        operator = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
        made = *made, None, None, None, query.shape[2], key.shape[2]
    return operator(grad, query, key, value, *made, dropout, causal, scale=scale)


def constant_under_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes Dynamo call `function` and keep its result, as `assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def not_compiled(function: _F) -> _F:
    """Makes `torch.compile` break its graph and run `function` as usual. The compiler is imported only if it runs."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return cast(_F, wrapper)


def transforms_are_active() -> bool:
    """Returns whether a transform of `torch.func` is at work."""
    return torch._C._are_functorch_transforms_active()


def is_transformed_or_traced() -> bool:
    """Returns whether `torch.func`, forward-mode AD or a tracer is at work. None of them can see inside a kernel."""
    return transforms_are_active() or forward_ad._current_level >= 0 or graph_is_traced()


def graph_is_traced() -> bool:
    """Returns whether `torch.export`, `torch.jit.trace`, `make_fx` or a fake tensor mode is at work."""
    # PyTorch 2.11's Dynamo takes `is_exporting()` to be always true, but can read the flag behind it.
    exporting = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    if exporting or torch.jit.is_tracing():
        return True
    if torch.compiler.is_dynamo_compiling() or not operators_are_watched():
        return False
    return any(mode.is_infra_mode() for mode in _python_dispatch._get_current_dispatch_mode_stack())


def is_batched(x: Tensor) -> bool:
    """Returns whether `x` stands for a batch of gradients, as under `is_grads_batched=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


def is_wrapper(x: Tensor) -> bool:
    """Returns whether `x` is a subclass that answers operators in Python, and so may have no memory of its own."""
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_lazy(x: Tensor) -> bool:
    """Returns whether `x` is zero or negated by a flag alone, which its memory does not show."""
    return x.is_neg() or x._is_zerotensor()


def graph_alias(x: Tensor) -> Tensor:
    """Returns an alias whose gradient goes to `x`. It is no view, so it holds no memory once its `.data` is swapped."""
    return torch.ops.aten._unsafe_view.default(x, x.shape)


class Function(torch.autograd.Function):
    """An autograd function that is applied without PyTorch's pass over the arguments for `torch.func`."""

    @classmethod
    def apply(cls, *args: Any) -> Any:  # type: ignore[override]
        """Runs the function."""
        if transforms_are_active():
            raise NotImplementedError(
                "Ottava's own modules do not work under torch.func. A model of PyTorch's layers does, even if converted"
            )
        return super(torch.autograd.Function, cls).apply(*args)  # type: ignore[misc]


def take_saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """Returns the saved tensors.

    Unless the graph is retained the node lets go of them, so that each is freed after its use.
    """
    saved = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    return saved


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def before_hooking_one_saved_tensor(function: type[torch.autograd.Function], callback: Callable[[Any], None]) -> None:
    """Calls `callback` with a node of this function whenever that hands out its saved tensors to have hooks put on."""
    node_class: Any = function._backward_cls  # type: ignore[attr-defined]
    original = node_class._raw_saved_tensors

    def hand_out(node: Any) -> Any:
        callback(node)
        return original.__get__(node)

    node_class._raw_saved_tensors = property(hand_out)


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Returns a `torch.empty_strided` for this device.

    On the current GPU it is the faster one that compiled code uses.
    """
    if device.type == "cuda" and device.index == current_device():
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def binding_of(operator: Any) -> Any:
    """Returns the function in `torch` that calls a product, which takes its arguments faster than the operator does."""
    aten = torch.ops.aten
    return {aten.mm.default: torch.mm, aten._scaled_mm.default: torch._scaled_mm}.get(operator, operator)


def is_product(operator: Any) -> bool:
    return getattr(operator, "overloadpacket", None) in (torch.ops.aten.mm, torch.ops.aten._scaled_mm)


def borrowed(
    device: torch.device, address: int, nbytes: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Returns a tensor at this address that does not own its memory."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Returns the leaves of nested tuples, lists and dicts, and the structure that `unflatten` needs."""
    return _pytree.tree_flatten(tree)


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return _pytree.tree_unflatten(leaves, structure)


def copies(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Returns clones of many tensors, made in a few launches."""
    return tuple(torch._foreach_mul(tensors, 1))


def update_in_place(targets: Sequence[Tensor], sources: Sequence[Tensor], overwrite: bool) -> None:
    """Adds each source to its target, or with `overwrite` copies it there."""
    (torch._foreach_copy_ if overwrite else torch._foreach_add_)(list(targets), list(sources))


def multiply_in_place(targets: list[Tensor], factor: Any) -> None:
    torch._foreach_mul_(targets, factor)


def norms(tensors: Sequence[Tensor], order: float) -> Tensor:
    """Returns the norm of each tensor, in one FP32 vector."""
    dtype = torch.float64 if tensors[0].is_cpu else torch.float32  # A CPU sums in long runs, whose errors add up.
    return torch.stack(torch._foreach_norm(list(tensors), order, dtype=dtype)).float()


def maximum_in_place(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_maximum_(targets, sources)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails a later CUDA call unless `condition` holds. The host does not wait."""
    torch._assert_async(condition, message)


def graph_is_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


storage_of: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]
# Where a tensor's storage starts, which is 0 if that has been freed or is empty.
storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def tensors_sharing(x: Tensor) -> int:
    """Returns how many tensors, `x` included, have the storage of `x`."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # Python's object for the storage counts too.


def gradients(outputs: Sequence[Any], inputs: Sequence[Any], grads: Sequence[Tensor], retain: bool) -> Any:
    """Returns `torch.autograd.grad` between gradient edges, without its checks, which take longer than a small
    backward.
    """
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(tuple(outputs), tuple(grads), retain, False, tuple(inputs), True, accumulate_grad=False)


@contextmanager
def eager_inside_operator(differentiable: bool) -> Iterator[None]:
    """Turns on again what a compiled graph, which runs inside an autograd function, has turned off."""
    recording = torch._C._SetExcludeDispatchKeyGuard(_AUTOGRAD, torch.is_inference_mode_enabled())
    tangents = torch._C._is_fwd_grad_enabled()
    torch._C._set_fwd_grad_enabled(tangents or differentiable)
    try:
        with torch.set_grad_enabled(differentiable), counting_versions(), recording:
            yield
    finally:
        torch._C._set_fwd_grad_enabled(tangents)


class WatchOperators(TorchDispatchMode):
    """Tells `watcher` of each operator that this thread runs, with its arguments and its result."""

    def __init__(self, watcher: Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]) -> None:
        super().__init__()
        self._watcher = watcher

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._watcher(func, args, kwargs or {}, result)
        return result


def operators_are_watched() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def selective_checkpoint_is_active() -> bool:
    """Returns whether selective checkpointing may keep the result of an operator that runs now."""
    modes = _python_dispatch._get_current_dispatch_mode_stack() if operators_are_watched() else ()
    return any(isinstance(mode, _SELECTIVE_CHECKPOINT_MODES) for mode in modes)


def hidden_from_checkpoint(function: _F) -> _F:
    """Makes selective checkpointing see none of the operators that `function` runs.

    It matches a recompute's operators with the forward's by their order. So it must not see code whose course depends
    on a cache or on scaling state, which may have changed in between.
    """

    @functools.wraps(function)
    def hidden(*args: Any, **kwargs: Any) -> Any:
        if not operators_are_watched():
            return function(*args, **kwargs)
        modes = _python_dispatch._get_current_dispatch_mode_stack()
        others = [mode for mode in modes if not isinstance(mode, _SELECTIVE_CHECKPOINT_MODES)]
        _replace_modes(modes, others)
        try:
            return function(*args, **kwargs)
        finally:
            _replace_modes(others, modes)

    return cast(_F, hidden)


def _replace_modes(old: Sequence[Any], new: Sequence[Any]) -> None:
    for _ in old:
        _python_dispatch._pop_mode()
    for mode in new:
        _python_dispatch._push_mode(mode)


def only_changes_geometry(operator: Any, args: tuple[Any, ...], result: Any) -> bool:
    """Returns whether an operator gave a view.

    In inference mode `to` and `contiguous` claim to, even when they copy.
    """
    return operator.is_view and isinstance(result, Tensor) and storage_of(result) == storage_of(args[0])


def only_allocates(operator: Any) -> bool:
    return operator.overloadpacket.__name__ in ("empty", "empty_like", "new_empty", "new_empty_strided")


no_torch_function: Any = torch._C._disabled_torch_function_impl


def wrapper_like(kind: type[_T], model: Tensor, dtype: torch.dtype) -> _T:
    """Returns an instance of a tensor subclass that has the geometry of `model` and no memory of its own."""
    with torch.inference_mode(False):  # It may stand for a view, which must share the version of its base.
        return Tensor._make_wrapper_subclass(kind, model.shape, model.stride(), dtype=dtype, device=model.device)


def without_torch_function(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns the result of a call in which no tensor subclass's `__torch_function__` runs."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an operator changes in place, with lists spread out."""
    formal = operator._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    return flatten([given.get(x.name) for x in formal if x.alias_info is not None and x.alias_info.is_write])[0]


def received_by(operator: Any, args: Sequence[Any]) -> list[Any]:
    """Returns the tensors that a collective of `torch.distributed` writes. Its schema does not mark them."""
    return flatten(args[0])[0] if operator.namespace == "c10d" and operator.overloadpacket.__name__ != "send" else []


def wait_for(work: Any) -> None:
    """Waits for what the operator of a collective returned. A backend may return nothing to wait for."""
    if work is not None and (unboxed := torch.distributed.Work.unbox(work)) is not None:
        unboxed.wait()


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


_VIEWS_AND_VERSIONS, _AUTOGRAD = torch._C.DispatchKey.ADInplaceOrView, torch._C.DispatchKey.AutogradFunctionality


def counting_versions() -> Any:
    """Returns a context in which autograd sees views and changes in place again, inside `__torch_dispatch__`."""
    return torch._C._SetExcludeDispatchKeyGuard(_VIEWS_AND_VERSIONS, False)


def attach_hooks_again(tensor: Tensor) -> None:
    """Registers a tensor's gradient hooks again after `swap_tensors`, which leaves them where autograd cannot find
    them.
    """
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


def base_of(tensor: Tensor) -> Tensor | None:
    """Returns the tensor of which this one is a view, if it is one."""
    return tensor._base


def version(tensor: Tensor) -> int | None:
    """Returns the count of changes in place, or None for a tensor that was made in inference mode."""
    return None if tensor.is_inference() else tensor._version


def no_autocast() -> Any:
    """Returns a context that turns `torch.autocast` off on every device, much faster than the public way."""
    return torch._C._DisableAutocast()
