"""The public function, with Transformer Engine's signature."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import nn

from ottava._graphs.capture import Capture, restoring
from ottava._graphs.replay import Replay
from ottava._graphs.schedule import Schedule
from ottava._nn import checks
from ottava._nn.gemm_module import GemmModule
from ottava._scaling.region import autocast, current_region, get_default_recipe
from ottava.recipe import Recipe


def make_graphed_callables(
    modules: Any,
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    fp8_enabled: bool | tuple[bool, ...] | None = None,
    fp8_calibrating: bool | None = None,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    fp8_weight_caching: bool | None = None,
    enabled: bool | tuple[bool, ...] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool | None = None,
    _order: list[int] | None = None,
    _num_layers_per_chunk: list[int] | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
    clone_param_grads_on_return: bool = True,
    pre_warmup_hook: Callable[[], Any] | None = None,
    post_warmup_hook: Callable[[], Any] | None = None,
    capture_time_hooks: Any = None,
    *,
    memory: Literal["default", "lean"] = "default",
) -> Any:
    """Makes a module, or each of a tuple of modules, replay CUDA graphs in place of its forward and backward.

    Call the result inside an `autocast` with the same recipe. Its outputs are overwritten by its next call. It
    quantizes its weights on every replay, whatever `is_first_microbatch` says. The `fp8_` arguments are older names.
    Without `enabled`, a converted model keeps its own recipe, and is called outside every region. The result's
    `reset()` frees its graphs, and later calls run without them. With a pipeline's `_order`, the result is a function
    for each microbatch of each module.
    """
    checks.unsupported(capture_time_hooks=capture_time_hooks)
    _require_gpu()
    if current_region() is not None:
        raise RuntimeError("Call make_graphed_callables outside autocast, and give it enabled and recipe")
    single = not isinstance(modules, tuple | list)
    functions, all_args = ([modules], [sample_args]) if single else (modules, sample_args)
    if _order is None:
        schedule = Schedule.nested(len(functions))
    else:
        schedule, all_args = Schedule.interleaved(_order, _num_layers_per_chunk, len(functions)), sample_args
    is_shared = not sample_kwargs or (single and not isinstance(sample_kwargs, tuple | list))
    all_kwargs = [sample_kwargs or {}] * len(schedule.modules) if is_shared else sample_kwargs
    enabled = _either("enabled", enabled, fp8_enabled)
    recipe = copy.copy(_either("recipe", recipe, fp8_recipe) or get_default_recipe())
    flags = enabled if isinstance(enabled, tuple | list) else [enabled] * len(functions)
    if len(flags) != len(functions) or not len(schedule.modules) == len(all_args) == len(all_kwargs):
        raise ValueError(
            "sample_args, sample_kwargs and enabled must each have one entry for each module. With _order, the first "
            "two have one for each microbatch of each module"
        )
    called = [functions[index] for index in schedule.modules]
    recipes = [recipe if flags[index] else None for index in schedule.modules]
    inside = [module for x in functions if isinstance(x, torch.nn.Module) for module in x.modules()]
    checks.unsupported(delay_wgrad_compute=any(isinstance(x, GemmModule) and x.need_backward_dw() for x in inside))

    calibrating = bool(_either("calibrating", calibrating, fp8_calibrating))
    caching = bool(_either("cache_quantized_params", cache_quantized_params, fp8_weight_caching))
    group = _either("amax_reduction_group", amax_reduction_group, fp8_group)
    # With no setting given there is no region, because one would override the recipe that a converted model has.
    in_region, captures = enabled is not None or calibrating or memory != "default", []
    for function, args, kwargs, own in zip(called, all_args, all_kwargs, recipes, strict=True):
        kwargs = {name: value for name, value in kwargs.items() if name != "is_first_microbatch"}
        if not isinstance(args, tuple | list):
            raise TypeError(f"The sample arguments of a module must be a tuple, not a {type(args).__name__}")
        region = autocast(own is not None, False, own, group, _graph=True, memory=memory)
        entered = _capture_region(region if in_region else nullcontext())
        captures.append(Capture(function, _ungraphed(function), args, kwargs, entered, allow_unused_input))

    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle() if pool is None else pool
    with restoring(functions), torch.enable_grad():
        _warm_up(captures, max(num_warmup_iters, 2), stream, pre_warmup_hook, post_warmup_hook)
        for index, is_forward in schedule.steps:
            if is_forward:
                captures[index].capture_forward(pool, stream)
            else:
                captures[index].capture_backward(pool, stream, retain_graph_in_backward)

    options = retain_graph_in_backward, clone_param_grads_on_return, caching
    replays = [
        Replay(each, recipes[index], in_region, schedule, index, *options) for index, each in enumerate(captures)
    ]
    if _order is not None:
        return tuple(replays)
    return _installed(replays[0]) if single else tuple(map(_installed, replays))


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise RuntimeError("CUDA graphs need a GPU, and PyTorch finds none")


def _either(name: str, new: Any, old: Any) -> Any:
    if new is not None and old is not None:
        raise ValueError(f"Give {name} or its older name, not both")
    return old if new is None else new


def _capture_region(region: AbstractContextManager[None]) -> Callable[[], Any]:
    @contextmanager
    def entered() -> Iterator[None]:
        # A cached cast of a weight would stay out of the graph, and so go stale.
        mixed = torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), False)
        with mixed, region:
            yield

    return entered


def _warm_up(
    captures: list[Capture],
    steps: int,
    stream: torch.cuda.Stream,
    before: Callable[[], Any] | None,
    after: Callable[[], Any] | None,
) -> None:
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        if before is not None:
            before()
        for capture in captures:
            for _ in range(steps):
                capture.warm_up()
        if after is not None:
            after()
    torch.cuda.synchronize()


def _ungraphed(function: Callable[..., Any]) -> Callable[..., Any]:
    forward = function.forward if isinstance(function, nn.Module) else function
    return forward.capture.forward if isinstance(forward, Replay) else forward


def _installed(replay: Replay) -> Any:
    module = replay.capture.function
    if not isinstance(module, nn.Module):
        return replay
    module.forward = replay
    own = getattr(module, "reset", None)
    if own is None or isinstance(getattr(own, "__self__", None), Replay):  # A module's own `reset` stays.
        module.reset = replay.reset  # type: ignore[assignment]
    return module
