"""A module's scaling state, and the plan for each of its calls."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.sizes import SMALL_M
from ottava._scaling import amax_reduction
from ottava._scaling.backward_pass import is_nested_in, running_pass
from ottava._scaling.delayed import DelayedScales, slot_counts
from ottava._scaling.extra_state import SavedScales
from ottava._scaling.plan import CastCache, GemmPlan, Plan, Role, Slot
from ottava._scaling.quantizers import casts_of, is_per_token, runnable, runnable_settings
from ottava._scaling.recompute import CallLog, LoggedCall
from ottava._scaling.region import Region, Settings, current_region
from ottava._scaling.scales import NO_GROUP, GroupedScales, PendingUpdate, Scales, Undo, run_updates
from ottava.recipe import DelayedScaling, Recipe

_NO_REGION = Settings()
_HIGH_PRECISION = GemmPlan()
_NO_SLOTS: frozenset[int] = frozenset()
_NESTED = "Under autocast, checkpoints nest only if each has use_reentrant=False"

# An observer is given each call's plan, and whether the call is a recompute. It returns the plan with watches added.
Observer = Callable[[Plan, bool], Plan]


class LatestCall(NamedTuple):
    """What a module's latest call asked for, and what ran. No `recipe` means high precision."""

    asked: Settings
    recipe: Recipe | None
    device: torch.device
    tokens: int


class CallFacts(NamedTuple):
    """The facts about a call that tell whether it is a step of decoding. See `ModuleScaling.plan`."""

    tokens: int
    length: int | None
    stored: bool

    def is_decoding(self, recipe: Recipe | None) -> bool:
        """Returns whether the call takes as long as reading the weights does, so that rounding would save no time.

        Under token scaling a short sequence does not count, because its result would then depend on its batch.
        """
        if torch_internals.may_have_backward():
            return False
        if not self.stored:
            return self.length == 1
        return self.tokens <= SMALL_M and (self.length in (None, 1) or not is_per_token(recipe))


class _DelayedStep(NamedTuple):
    """The delayed scales that a training call used, all of which had a history."""

    group: Any
    forward: Scales
    slot_scales: tuple[Tensor, ...]
    slots: frozenset[int]
    update: PendingUpdate

    def repeats(self, region: Region) -> bool:
        """Returns whether a training call in this region would use these scales in the same way."""
        forward = self.forward
        return region.group is self.group and forward.slot_scales is self.slot_scales and forward.are_warm(self.slots)


class _KeptPlan(NamedTuple):
    """The plan of a module's latest call, if that was a training step in a region."""

    plan: Plan
    call: LatestCall
    delayed: _DelayedStep | None = None  # None if the module has no delayed scales.

    def holds(self, region: Region, device: torch.device) -> bool:
        """Returns whether a call in this region is just such a step, and so can use the same plan."""
        return (
            region.settings is self.call.asked
            and device == self.call.device
            and region.training
            and torch.is_grad_enabled()
            and (self.delayed is None or self.delayed.repeats(region))
        )


class ModuleScaling:
    """The scaling state of a module with any number of GEMMs.

    `meta` is the module's `fp8_meta`. The `default` settings, whose recipe has no state, hold outside every region.
    With `groups`, each GEMM is a grouped one, and has delayed scales for each of that many groups.
    """

    latest: LatestCall | None = None
    observer: Observer | None = None
    shares_amaxes = True  # False if other ranks hold other weights in this module's place.
    group_rows: Tensor | None = None  # The rows that each group had in the latest call.

    def __init__(self, gemms: int, default: Settings = _NO_REGION, groups: int = 0) -> None:
        self.meta: dict[str, Any] = {"num_gemms": gemms * (groups or 1)}
        self._gemms, self.default, self.groups = gemms, default, groups
        self._slot_counts = slot_counts(gemms * (groups or 1))
        self._kept: _KeptPlan | None = None
        self._log = CallLog()
        self._caches = [CastCache() for _ in range(gemms)]
        self._recomputed_in: int | None = None  # The backward pass of the latest recompute.
        # A reentrant checkpoint's first pass hides the gradient mode, so its recompute decides if the call trained.
        self._undecided = False
        if not groups:
            amax_reduction.enroll(self, sum(self._slot_counts))

    def plan(
        self,
        device: torch.device,
        tokens: int,
        is_first_microbatch: bool | None,
        stored: bool = False,
        length: int | None = None,
    ) -> Plan:
        """Returns the plan of a call on this many tokens.

        `stored` says that the weights are in FP8 already. `length` is that of each sequence, if it is known.
        """
        region, kept = current_region(), self._kept
        original = self._original(region)
        if original is None and region is not None and kept is not None and kept.holds(region, device):
            plan, call, delayed = kept
            self.latest = LatestCall(call.asked, call.recipe, device, tokens)
            self._log.add(LoggedCall(region.outer, call.asked, _NO_SLOTS, None))
            if delayed is not None:
                _expect_amaxes(region, delayed.forward, delayed.slots, delayed.update)
        else:
            plan = self._new_plan(device, CallFacts(tokens, length, stored), region, original)
        if is_first_microbatch:
            self.clear_caches()
        if is_first_microbatch is not None and plan.is_quantized and not stored:
            cached = (gemm._replace(cache=cache) for gemm, cache in zip(plan.gemms, self._caches, strict=True))
            plan = plan._replace(gemms=tuple(cached))
        if stored:
            self.leave_unused("weight")
        return plan if self.observer is None else self.observer(plan, original is not None)

    def _new_plan(
        self, device: torch.device, size: CallFacts, region: Region | None, original: LoggedCall | None
    ) -> Plan:
        if original is None:
            self._kept = None
        settings = original.settings if original else region.settings if region else self.default
        recipe = runnable(settings, device)
        if size.is_decoding(recipe) and not (self.groups and size.stored):  # A grouped GEMM has operands of one kind.
            recipe = None
        call = self.latest = LatestCall(settings, recipe, device, size.tokens)
        if recipe is not None:
            self.meta["recipe"] = recipe
        if isinstance(recipe, DelayedScaling):
            return self._delayed_plan(recipe, call, region, original)
        gemms = (_HIGH_PRECISION if recipe is None else GemmPlan(casts_of(recipe)),) * self._gemms
        if original is None and region is not None and region.may_recompute():
            self._log.add(LoggedCall(region.outer, settings, _NO_SLOTS, None))
        if settings.calibrating is not None and original is None:
            self.move(device)
            scales = self.ensure_scales(settings.calibrating.amax_history_len, device)
            scales.forward.begin_collecting(_undo_of(region))
            gemms = scales.calibration_plans()
        elif self._trains(region):
            self._make_stale(region)
        if recipe is not None:
            settings = runnable_settings(settings, recipe, device)
        plan = Plan(gemms, settings.lean, settings.emulate)
        if region is not None and original is None and torch.is_grad_enabled() and not self.both_scales():
            self._kept = _KeptPlan(plan, call)
        return plan

    def _delayed_plan(
        self, recipe: DelayedScaling, call: LatestCall, region: Region | None, original: LoggedCall | None
    ) -> Plan:
        """Returns the plan of a call under delayed scaling, and notes the call for the region's end and a recompute."""
        settings, device = call.asked, call.device
        forward, backward = scales = self._scales_or_new(recipe.amax_history_len, device)
        recording = (
            region is not None and region.training and (original is None or original.scales_if_unrecorded is not None)
        )
        if original is None:
            inference = not torch_internals.may_have_backward()
        else:
            inference = not (torch.is_grad_enabled() or original.reentrant)
        # A calibrated teacher keeps its scales inside its student's region too.
        training = recording and not (
            inference and forward.is_calibrated and region is not None and not region.calibrating
        )
        for each in scales:
            each.fit(recipe.amax_history_len if training else each.length, device, _undo_of(region))
        forward_max, backward_max = self.meta["fp8_max_fwd"], self.meta["fp8_max_bwd"] = recipe.fp8_format.value
        slots, update = frozenset(scales.slots("input", "weight")), PendingUpdate(recipe, forward_max, settings.emulate)
        if forward.is_collecting:
            forward.expect_amaxes(slots)
            run_updates({forward: update})

        recomputable = region is not None and region.may_recompute()
        if original is not None:
            current, values = (
                original.current_amax_slots,
                original.scales_if_unrecorded or original.outer.scales_used(forward),
            )
        else:
            may_train = region is not None and (region.training or region.undecided)
            current, values = scales.current_amax_slots(inference=not may_train), forward.slot_scales
            if region is not None and recomputable:
                scales_if_unrecorded = None if recording else forward.scale.clone().unbind()
                reentrant = not inference and torch_internals.inside_autograd_function()
                self._log.add(LoggedCall(region.outer, settings, current, scales_if_unrecorded, reentrant))
        if inference:  # This follows the logging, because the region's calls with gradients share that entry.
            current = scales.current_amax_slots(inference=True)
        if region is not None and training:
            _expect_amaxes(region, forward, slots, update)
            forward.set_process_group(group := region.group if self.shares_amaxes else NO_GROUP)
            backward.set_process_group(group)

        def forward_slot(slot: int) -> Slot:
            # A call that records nothing still runs the kernels that do, because others could round differently.
            unread = None if slot in current and original is None and not recomputable else forward.scratch_amax
            return Slot(None if slot in current else values[slot], forward.slot_amaxes[slot] if training else unread)

        outer_pass = None if original is None else self._recomputed_in
        gemms = scales.plans(casts_of(recipe), forward_slot, update._replace(fp8_max=backward_max), outer_pass)
        plan = Plan(gemms, settings.lean, settings.emulate)
        if region is not None and training and original is None and not current and torch.is_grad_enabled():
            self._kept = _KeptPlan(plan, call, _DelayedStep(region.group, forward, values, slots, update))
        return plan

    def decodes_without_plan(self, device: torch.device, tokens: int) -> bool:
        """Returns whether a step of decoding may run with no plan, and if so notes it as the latest call.

        It may not under `monitor` or while calibrating.
        """
        region = current_region()
        settings = self.default if region is None else region.settings
        if self.observer is not None or settings.calibrating is not None:
            return False
        self.latest = LatestCall(settings, None, device, tokens)
        return True

    def note_replay(self, captured: LatestCall, inference: bool = False) -> None:
        """Notes that a CUDA graph repeats the call that was `captured`, with weights that it quantizes itself."""
        # A new object, because a capture detects by identity that a module has run.
        self.latest = LatestCall(*captured)
        self.clear_caches()
        if captured.recipe is None or not captured.recipe.delayed():
            self._make_stale(current_region())
        elif not inference and (region := current_region()) is not None:
            self.meta["scaling_fwd"].set_calibrated(region.calibrating, region.outer.undo)

    def clear_caches(self) -> None:
        """Drops the FP8 weights that `is_first_microbatch` kept.

        A live autograd graph may still refer to the caches.
        """
        for cache in self._caches:
            cache.clear()

    def leave_unused(self, role: Role) -> None:
        """Notes that the call which was just planned has these operands in FP8 already, and so records no amax."""
        if both := self.both_scales():
            both[0].expect_no_amaxes(DelayedScales(*both).slots(role))

    def recomputes_a_region(self) -> bool:
        """Returns whether the call that is about to run recomputes one that ran inside a region."""
        node = torch_internals.running_node_number()
        return node is not None and self._log.original_without_region(node) is not None

    def both_scales(self) -> tuple[Scales, ...]:
        """Returns the forward and the backward delayed scales, or nothing if the module has none."""
        return (self.meta["scaling_fwd"], self.meta["scaling_bwd"]) if "scaling_fwd" in self.meta else ()

    def ensure_scales(self, length: int, device: torch.device) -> DelayedScales:
        """Returns the delayed scales with a history of this length, and makes them if there are none yet."""
        both = self._scales_or_new(length, device)
        for scales in both:
            scales.fit(length, scales.device)
        return both

    def scales_to_share(self, length: int, device: torch.device) -> tuple[Scales, ...]:
        """Returns the scales for a reduction of amaxes. A module that has not run here may have run on another rank."""
        return self.both_scales() if self.default.recipe else self._scales_or_new(length, device)

    def save(self) -> SavedScales | None:
        """Returns what goes into `_extra_state`."""
        tensors = [tensor for scales in self.both_scales() for tensor in scales.save()]
        return SavedScales(*tensors) if tensors else None

    def check(self, saved: SavedScales | None) -> None:
        """Raises ValueError if `load` would fail."""
        expected = self._slot_counts
        if saved is not None and (found := (len(saved.scale_fwd), len(saved.scale_bwd))) != expected:
            raise ValueError(
                f"The _extra_state has {found} forward and backward scales, and the module has {expected}."
            )

    def load(self, saved: SavedScales | None, device: torch.device) -> None:
        """Takes saved scales. New weights come with them, so the old scales go even if there are no new ones."""
        if saved is None:
            return self.forget()
        self.check(saved)
        self.clear_caches()
        self._kept = None
        forward, backward = self._scales_or_new(len(saved.amax_history_fwd), device)
        forward.load(saved.scale_fwd, saved.amax_history_fwd)
        backward.load(saved.scale_bwd, saved.amax_history_bwd)

    def forget(self) -> None:
        """Drops everything that was derived from the weights, because they are new."""
        self.clear_caches()
        self._kept = None
        for scales in self.both_scales():
            scales.reset()

    def move(self, device: torch.device) -> None:
        """Follows the module's parameters to `device`."""
        self.clear_caches()
        for scales in self.both_scales():
            if device not in (scales.device, torch.device("meta")):
                scales.fit(scales.length, device)
                self._log, self._kept = CallLog(), None

    def _original(self, region: Region | None) -> LoggedCall | None:
        """Returns the call that this one recomputes, if it does."""
        node = torch_internals.running_node_number()
        if node is None:
            return None
        if is_nested_in(self._recomputed_in):
            raise NotImplementedError(_NESTED)
        original = (
            self._log.original_without_region(node)
            if region is None
            else self._log.original_in_region(node, region.settings)
        )
        if original is not None:
            if torch_internals.inside_autograd_function():
                raise NotImplementedError(_NESTED)
            self._recomputed_in, original.outer.was_recomputed = running_pass().identity, True
        return original

    def _trains(self, region: Region | None) -> bool:
        """Returns whether this call is a training step.

        If a reentrant checkpoint's first pass cannot tell, its second counts.
        """
        trains = torch.is_grad_enabled()
        if torch_internals.running_node_number() is not None:
            return trains and self._undecided
        if trains or torch_internals.inside_autograd_function():
            trains = trains or (region is not None and region.training)
            self._undecided = not trains
        return trains

    def _make_stale(self, region: Region | None) -> None:
        for scales in self.both_scales():
            scales.make_stale(_undo_of(region))

    def _scales_or_new(self, length: int, device: torch.device) -> DelayedScales:
        if "scaling_fwd" not in self.meta:
            self._kept = None  # Steps that reused it would not mark the new scales as stale.
            device = torch.device("cpu") if device.type == "meta" else device
            kind = partial(GroupedScales, groups=self.groups) if self.groups else Scales
            self.meta["scaling_fwd"], self.meta["scaling_bwd"] = (kind(n, length, device) for n in self._slot_counts)
        return DelayedScales(*self.both_scales())

    def __getstate__(self) -> dict[str, Any]:
        """Returns the scales and nothing of past calls, whose recipe may hold a function that cannot be pickled."""
        meta = {key: value for key, value in self.meta.items() if key != "recipe"}
        return {"_gemms": self._gemms, "_default": self.default, "groups": self.groups, "meta": meta}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ModuleScaling.__init__(self, state["_gemms"], state.get("_default", _NO_REGION), state.get("groups", 0))
        self.meta = state["meta"]


def _expect_amaxes(region: Region, forward: Scales, slots: frozenset[int], update: PendingUpdate) -> None:
    """Notes that a training call records amaxes in these slots, and schedules their update for the region's end."""
    forward.set_calibrated(region.calibrating, region.outer.undo)
    forward.expect_amaxes(slots)
    region.outer.pending[forward] = update


def _undo_of(region: Region | None) -> Undo:
    return [] if region is None else region.outer.undo
