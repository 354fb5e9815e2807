"""Replays a capture when the call is like the one that was captured, and otherwise runs it as usual."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava._convert.modules import Converted
from ottava._core import torch_internals
from ottava._core.fallback import warn_once
from ottava._graphs.capture import Capture, modules_of, parameters_of
from ottava._graphs.schedule import Schedule, Step
from ottava._scaling.region import current_region
from ottava._weights.main_grad import mark_added
from ottava.recipe import Recipe


def _kind(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


def _accumulation(weight: Any) -> tuple[int | None, bool]:
    target = getattr(weight, "main_grad", None)
    return None if target is None else target.data_ptr(), bool(getattr(weight, "overwrite_main_grad", False))


def _takes_microbatch(forward: Callable[..., Any], caching: bool) -> bool:
    """Returns whether `is_first_microbatch` is passed on. Under weight caching, `**kwargs` does not ask for it."""
    try:
        parameters = inspect.signature(forward).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return "is_first_microbatch" in parameters or (takes_any and not caching)


def _zero_main_grads(capture: Capture) -> None:
    """Begins a first microbatch's backward where the layers have not been told of it, and so will add."""
    for weight in capture.accumulating:
        weight.main_grad.zero_()


class Replay:
    """A callable that replays a capture where it can. The captures in one memory pool share a `schedule`."""

    def __init__(
        self,
        capture: Capture,
        recipe: Recipe | None,
        in_region: bool,
        schedule: Schedule,
        index: int,
        retain: bool,
        clone: bool,
        caching: bool,
    ) -> None:
        self.capture, self.schedule, self.index, self.retain, self.clone = capture, schedule, index, retain, clone
        self.was_reset, self._passes_microbatch = False, _takes_microbatch(capture.forward, caching)
        self._modules = modules_of(capture.function)
        self._recipe, self._modes, self._storage = recipe, self._current_modes(), self._current_storage()
        self._kinds = list(map(_kind, capture.leaves))
        # Only a converted module can tell a region in high precision from none.
        converted = any(isinstance(module, Converted) for module in self._modules)
        self._in_region = (in_region,) if converted else (False, True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.was_reset:
            return self._eagerly(args, kwargs)
        capture = self.capture
        named = {name: kwargs[name] for name in sorted(kwargs) if name != "is_first_microbatch"}
        leaves, structure = torch_internals.flatten((args, named))
        modes = self._current_modes()
        if not torch.is_grad_enabled() or modes[:1] != self._modes[:1] or torch.cuda.is_current_stream_capturing():
            return self._eagerly(args, kwargs)
        if difference := self._difference(leaves, structure, modes):
            warn_once(f"A graphed callable runs without its graph, because {difference}.")
            return self._eagerly(args, kwargs)
        if not all(
            scales.are_warm(slots) and scales.were_made_for(update) for scales, slots, update in capture.delayed_slots
        ):
            return self._eagerly(args, kwargs)  # This step gives the scales the history that the graph relies on.

        for scaling, call in capture.calls:
            scaling.note_replay(call, inference=scaling in capture.calibrated)
        inputs = (leaf for leaf in leaves if isinstance(leaf, Tensor))
        results = list(_Replay.apply(self, bool(kwargs.get("is_first_microbatch")), *inputs, *capture.parameters))
        for index, constant in capture.constants.items():
            results.insert(index, constant)
        return torch_internals.unflatten(results, capture.output_structure)

    def reset(self) -> None:
        """Frees the graphs and their tensors. Later calls run without them."""
        if not self.was_reset:
            self.was_reset = True
            self.capture.release()

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function itself, with the effect that `is_first_microbatch` has on a replay."""
        first = not self._passes_microbatch and kwargs.pop("is_first_microbatch", None)
        result = self.capture.forward(*args, **kwargs)
        if first and self.capture.accumulating:
            outputs = [y for y in torch_internals.flatten(result)[0] if isinstance(y, Tensor) and y.grad_fn]
            torch.autograd.graph.register_multi_grad_hook(outputs, lambda _: _zero_main_grads(self.capture), mode="any")
        return result

    def _current_modes(self) -> list[bool]:
        return [module.training for module in self._modules]

    def _current_storage(self) -> list[Any]:
        parameters = [(id(p), p.data_ptr(), p.requires_grad) for p in parameters_of(self.capture.function)]
        histories = [scales.amax_history.data_ptr() for scales, *_ in self.capture.delayed_slots]
        mixed = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        return [parameters, histories, list(map(_accumulation, self.capture.accumulating)), mixed]

    def _difference(self, leaves: list[Any], structure: Any, modes: list[bool]) -> str:
        region = current_region()
        if torch_internals.running_node_number() is not None or torch_internals.saved_tensors_are_hooked():
            return "it is under a checkpoint or a hook on saved tensors"
        if region is not None and (region.settings.calibrating or region.settings.emulate):
            return "its region calibrates or emulates"
        if (region.settings.recipe if region else None) != self._recipe or (region is not None) not in self._in_region:
            return "the FP8 recipe in force is not the one that it was captured with"
        if structure != self.capture.input_structure or list(map(_kind, leaves)) != self._kinds:
            return "its arguments are unlike the samples"
        if modes != self._modes:
            return "one of its modules has changed between train() and eval() since the capture"
        if self._current_storage() != self._storage:
            return "its parameters, their main_grad, its scales or torch.autocast have changed since the capture"
        return ""


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, first_microbatch: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        capture = replay.capture
        for static, given in zip(capture.inputs, tensors, strict=False):
            static.copy_(given)
        capture.forward_graph.replay()
        ctx.replay, ctx.token, ctx.first_microbatch = replay, object(), first_microbatch
        replay.schedule.note_replay(Step(replay.index, True), ctx.token)
        outputs = tuple(output.detach() for output in capture.outputs)
        ctx.mark_non_differentiable(*(y for y, grad in zip(outputs, capture.output_grads, strict=True) if grad is None))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        replay, capture = ctx.replay, ctx.replay.capture
        if replay.was_reset:
            raise RuntimeError("This graphed callable was reset between its forward and its backward")
        if replay.schedule.pending.get(replay.index) is not ctx.token:
            raise RuntimeError(
                "This graphed forward has been overwritten. Run graphed callables in the order in which they were "
                "given, and follow each forward by one backward before the next."
            )
        for static, given in zip(capture.output_grads, output_grads, strict=True):
            if static is not None:
                static.copy_(given)
        for weight in capture.accumulating:
            mark_added(weight)
        if ctx.first_microbatch:
            _zero_main_grads(capture)
        capture.backward_graph.replay()
        replay.schedule.note_replay(Step(replay.index, False), ctx.token if replay.retain else None)
        present = [grad for grad in capture.grads if grad is not None]
        results = iter(torch_internals.copies(present) if replay.clone and present else (g.detach() for g in present))
        return None, None, *(None if grad is None else next(results) for grad in capture.grads)
