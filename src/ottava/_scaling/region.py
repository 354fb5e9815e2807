"""The autocast region: the settings in force, and the update of the forward scales that ends it."""

import copy
import threading
import warnings
from contextlib import ContextDecorator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.tensors import require_group
from ottava._core.torch_internals import not_compiled
from ottava._runtime import hardware
from ottava._scaling.amax_reduction import AmaxReduction
from ottava._scaling.scales import NO_GROUP, OldScales, PendingUpdate, Scales, Undo, run_updates
from ottava.recipe import DelayedScaling, Recipe


class Settings(NamedTuple):
    """What a region asks for."""

    recipe: Recipe | None = None  # None: high precision.
    lean: bool = False
    emulate: bool = False
    calibrating: DelayedScaling | None = None  # In high precision, collect amaxes for this recipe.


class OuterRegion:
    """An outermost region, with the autograd nodes that were made in it and the forward scales that it used."""

    def __init__(self) -> None:
        self.backward_pass = torch_internals.backward_pass_id()
        self.start = torch_internals.next_node_number()
        self.end: int | None = None
        self.was_recomputed = False
        self.pending: dict[Scales, PendingUpdate] = {}
        self.undo: Undo = []  # For the changes that cannot wait for the end, should it fail.
        self.reductions: dict[Any, AmaxReduction] = {}  # By group.
        self._old_scales: dict[Scales, OldScales] = {}

    def made(self, node: int) -> bool:
        """Returns whether the autograd node with this number was made in the region."""
        return self.start <= node and (self.end is None or node < self.end)

    def scales_used(self, scales: Scales) -> tuple[Tensor, ...]:
        """Returns the values that `scales` had during the region, though its end has updated them."""
        if scales not in self._old_scales:
            return scales.slot_scales
        copies, start = self._old_scales[scales]
        return copies[start : start + len(scales.slot_scales)].unbind()

    def abandon(self, kept: int) -> None:
        """Undoes all but the first `kept` changes. Amaxes do not say which region they came from, so all of them go."""
        for scales in self.pending:
            scales.discard_amaxes()
        while len(self.undo) > kept:
            self.undo.pop()()

    def close(self, failed: bool, in_graph: bool) -> None:
        """Ends the region, reduces its amaxes across ranks and updates its scales.

        In a CUDA graph it leaves shared scales to the region that replays the graph.
        """
        self.end = torch_internals.next_node_number()
        pending, self.pending, self.undo = self.pending, {}, []
        if failed:
            return
        if not self.reductions:
            self._old_scales = run_updates(pending)
        elif not (in_graph and any(hardware.is_capturing(scales.device) for scales in pending)):
            for reduction in self.reductions.values():
                pending = reduction.reduce(pending)
            self._old_scales = run_updates(pending)


class Region(NamedTuple):
    """One entered `autocast`."""

    settings: Settings
    outer: OuterRegion
    training: bool  # Whether calls record their amaxes.
    group: Any  # The ranks that they share them with.
    earlier_changes: int  # How many entries of `outer.undo` are from before this region.
    calibrating: bool  # Whether the scales that it leaves are to be kept for inference.
    undecided: bool  # Whether it was entered in a reentrant checkpoint's first pass, which hides the gradient mode.

    def may_recompute(self) -> bool:
        """Returns whether a call made now can have a backward pass, as one in a reentrant checkpoint can."""
        return self.training or torch.is_grad_enabled() or torch_internals.inside_autograd_function()


class _Stack(threading.local):
    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.latest = Settings()


_stack = _Stack()


def current_region() -> Region | None:
    """Returns the innermost region, unless it was entered outside the backward pass that is now running."""
    regions = _stack.regions
    if regions and regions[-1].outer.backward_pass == torch_internals.backward_pass_id():
        return regions[-1]
    return None


def get_default_recipe() -> Recipe:
    """Returns the recipe that `autocast(recipe=None)` uses."""
    return DelayedScaling()


def checked_recipe(enabled: bool, recipe: Recipe | None) -> Recipe:
    """Returns `recipe` or else the default, and raises for arguments of the wrong type."""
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
    """Runs the GEMMs of Ottava's modules in FP8. Wrap the forward pass only. Regions nest.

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
        require_group("amax_reduction_group", amax_reduction_group)
        self._group, self._lean, self._emulate = amax_reduction_group, is_lean(memory), emulate
        self._calibrating, self._graph = bool(calibrating), _graph

    @not_compiled
    @torch_internals.hidden_from_checkpoint
    def __enter__(self) -> None:
        recipe = copy.copy(self._recipe)  # Backward and recompute see it as it is now.
        if recipe is not None:
            recipe._check()
        parent = current_region()
        hidden = torch_internals.inside_autograd_function()  # It hides the caller's gradient mode.
        undecided = hidden and (parent is None or parent.undecided)
        if hidden:
            training = torch.is_grad_enabled() or (parent is not None and parent.training)
        else:
            training = torch.is_grad_enabled() or self._calibrating
        outer = OuterRegion() if parent is None else parent.outer
        group = NO_GROUP
        shares = training and outer.backward_pass == -1  # Not every rank need recompute.
        if shares and (reduction := AmaxReduction.asked_for(recipe, self._group, self._emulate)):
            group = outer.reductions.setdefault(self._group, reduction).group
        settings = Settings(recipe, self._lean, self._emulate, self._calibrated)
        if settings != _stack.latest:  # While they stay equal they stay one object, which modules can tell at once.
            _stack.latest = settings
        _stack.regions.append(
            Region(_stack.latest, outer, training, group, len(outer.undo), self._calibrating, undecided)
        )

    @not_compiled
    @torch_internals.hidden_from_checkpoint
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        region = _stack.regions.pop()
        outer = region.outer
        if kind is not None:
            outer.abandon(region.earlier_changes)
        if not _stack.regions or _stack.regions[-1].outer is not outer:
            outer.close(kind is not None, self._graph)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> autocast:
    """Returns an `autocast`. This older name is deprecated."""
    warnings.warn("fp8_autocast is deprecated; use autocast(recipe=...)", DeprecationWarning, stacklevel=2)
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)
