"""The autocast region."""

import copy
import threading
import warnings
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ottava import _device, _torch_internals
from ottava._scaling.eager import not_compiled
from ottava._scaling.scales import NO_GROUP, Before, Due, Scales, abandon, update
from ottava._scaling.sharing import Sharing
from ottava.recipe import DelayedScaling, Recipe


class Settings(NamedTuple):
    recipe: Recipe | None = None  # None: high precision.
    lean: bool = False
    emulate: bool = False
    calibrating: DelayedScaling | None = None  # In high precision, collect amaxes for this recipe.


class Span:
    """An outermost region: the autograd nodes made in it, and the forward scales that it used."""

    def __init__(self) -> None:
        self.backward_pass = _torch_internals.backward_pass_id()
        self.start = _torch_internals.next_node_number()
        self.end: int | None = None
        self.was_recomputed = False
        self.due: dict[Scales, Due] = {}
        self.undo: list[Callable[[], object]] = []  # For the changes that cannot wait for the end, should it fail.
        self.sharings: dict[Any, Sharing] = {}  # By group.
        self._before: dict[Scales, Before] = {}

    def made(self, node: int) -> bool:
        return self.start <= node and (self.end is None or node < self.end)

    def scales_used(self, scales: Scales) -> tuple[Tensor, ...]:
        if scales not in self._before:
            return scales.slot_scales
        copies, start = self._before[scales]
        return copies[start : start + len(scales.slot_scales)].unbind()

    def abandon(self, kept: int) -> None:
        """Undo all but the first `kept` changes. Amaxes do not say which region they came from, so all of them go."""
        abandon(self.due)
        while len(self.undo) > kept:
            self.undo.pop()()

    def close(self, failed: bool, in_graph: bool) -> None:
        """A graphed callable is replayed inside another region, which does the sharing and the update for it."""
        self.end = _torch_internals.next_node_number()
        due, self.due, self.undo = self.due, {}, []
        if failed:
            return
        if not self.sharings:
            self._before = update(due)
        elif not (in_graph and any(_device.is_capturing(scales.device) for scales in due)):
            for sharing in self.sharings.values():
                due = sharing.exchange(due)
            self._before = update(due)


class Region(NamedTuple):
    settings: Settings
    span: Span
    training: bool  # Whether calls record their amaxes.
    group: Any  # The ranks that they share them with.
    earlier_changes: int  # How many of the span's `undo` are from before this region.
    calibrating: bool  # Whether the scales that it leaves are to be kept for inference.
    undecided: bool  # Whether it was entered where training cannot be told from validation.

    def may_recompute(self) -> bool:
        """Whether a call made now can have a backward pass, as one in a reentrant checkpoint's first pass can."""
        return self.training or torch.is_grad_enabled() or _torch_internals.inside_autograd_function()


class _Stack(threading.local):
    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.latest = Settings()


_stack = _Stack()


def current_region() -> Region | None:
    """The innermost region, unless it was entered outside the backward pass that is now running."""
    regions = _stack.regions
    if regions and regions[-1].span.backward_pass == _torch_internals.backward_pass_id():
        return regions[-1]
    return None


def get_default_recipe() -> Recipe:
    """What `autocast(recipe=None)` uses."""
    return DelayedScaling()


def checked_recipe(enabled: bool, recipe: Recipe | None) -> Recipe:
    if not isinstance(enabled, int):
        raise TypeError(f"enabled must be True or False, not {enabled!r}. Pass a recipe as recipe=...")
    if not isinstance(recipe, Recipe | None):
        raise TypeError(f"recipe must come from ottava.recipe, not be {recipe!r}")
    return recipe or get_default_recipe()


def is_lean(memory: str) -> bool:
    if memory not in ("default", "lean"):
        raise ValueError(f"memory must be 'default' or 'lean', not {memory!r}")
    return memory == "lean"


class autocast(ContextDecorator):
    """Run the GEMMs of Ottava's modules in FP8. Wrap the forward pass only. Regions nest.

    `memory="lean"` keeps less for backward and makes it again there. `emulate=True` rounds to FP8 exactly but
    computes in plain PyTorch, on any device.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: Any = None,
        _graph: bool = False,
        *,
        memory: Literal["default", "lean"] = "default",
        emulate: bool = False,
    ) -> None:
        recipe = checked_recipe(enabled, recipe)
        self._recipe = recipe if enabled else None
        self._calibrated = recipe if calibrating and not enabled and isinstance(recipe, DelayedScaling) else None
        _device.check_group("amax_reduction_group", amax_reduction_group)
        self._group, self._lean, self._emulate = amax_reduction_group, is_lean(memory), emulate
        self._calibrating, self._graph = bool(calibrating), _graph

    @not_compiled
    @_torch_internals.hidden_from_checkpoint
    def __enter__(self) -> None:
        recipe = copy.copy(self._recipe)  # Backward and recompute see it as it is now.
        if recipe is not None:
            recipe._check()
        outer = current_region()
        hidden = _torch_internals.inside_autograd_function()  # It hides the caller's gradient mode.
        undecided = hidden and (outer is None or outer.undecided)
        if hidden:
            training = torch.is_grad_enabled() or (outer is not None and outer.training)
        else:
            training = torch.is_grad_enabled() or self._calibrating
        span = Span() if outer is None else outer.span
        group = NO_GROUP
        shares = training and span.backward_pass == -1  # Not every rank need recompute.
        if shares and (sharing := Sharing.asked_for(recipe, self._group, self._emulate)):
            group = span.sharings.setdefault(self._group, sharing).group
        settings = Settings(recipe, self._lean, self._emulate, self._calibrated)
        if settings != _stack.latest:  # While they stay equal they stay one object, which modules can tell at once.
            _stack.latest = settings
        _stack.regions.append(
            Region(_stack.latest, span, training, group, len(span.undo), self._calibrating, undecided)
        )

    @not_compiled
    @_torch_internals.hidden_from_checkpoint
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        region = _stack.regions.pop()
        span = region.span
        if kind is not None:
            span.abandon(region.earlier_changes)
        if not _stack.regions or _stack.regions[-1].span is not span:
            span.close(kind is not None, self._graph)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> autocast:
    """The older name of `autocast`."""
    warnings.warn("fp8_autocast is deprecated; use autocast(recipe=...)", DeprecationWarning, stacklevel=2)
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)
