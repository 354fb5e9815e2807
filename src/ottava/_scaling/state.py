"""A module's scaling state, and the plan for each of its calls."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _torch_internals
from ottava._extra_state import SavedScales
from ottava._records import FEW_ROWS, Cast, Forms
from ottava._scaling import sharing
from ottava._scaling.backward import is_nested_in, running_pass
from ottava._scaling.plan import CastCache, GemmPlan, Plan, Role
from ottava._scaling.quantizers import gemm_plan, runnable
from ottava._scaling.region import Region, Settings, current_region
from ottava._scaling.replay import Call, CallLog
from ottava._scaling.scales import ANY_GROUP, NO_GROUP, Due, Scales, update
from ottava.recipe import DelayedScaling, Recipe

# Transformer Engine's layout. Each GEMM has forward slots for its input, weight and output, and backward slots for
# the gradients of its output and input.
_FORWARD_SLOTS, _BACKWARD_SLOTS = 3, 2
_FORWARD_ROLES: tuple[Role, ...] = "input", "weight"
_NO_REGION = Settings()
_HIGH_PRECISION = GemmPlan()
_NO_SLOTS: frozenset[int] = frozenset()
_NESTED = "Under autocast, checkpoints nest only if each has use_reentrant=False"


# Is given each call's plan, and whether the call is a recompute. It returns the plan with a `watch` on each GEMM.
Observer = Callable[[Plan, bool], Plan]


class Latest(NamedTuple):
    """What a module's latest call asked for, and what ran. No `recipe` means high precision."""

    asked: Settings
    recipe: Recipe | None
    device: torch.device
    tokens: int


class _Steady(NamedTuple):
    """The plan of a module's latest call, if that was a training step with delayed scales that all had a history."""

    plan: Plan
    settings: Settings
    group: Any
    forward: Scales
    scales: tuple[Tensor, ...]
    slots: frozenset[int]
    due: Due

    def holds(self, region: Region, device: torch.device) -> bool:
        """Whether a call in this region is just such a step."""
        forward = self.forward
        return (
            region.settings is self.settings
            and region.group is self.group
            and region.training
            and torch.is_grad_enabled()
            and forward.slot_scales is self.scales
            and forward.device == device
            and forward.are_warm(self.slots)
        )


class ModuleScaling:
    """`meta` is the module's `fp8_meta`. The `default` settings, which have no state, hold outside every region."""

    latest: Latest | None = None
    observer: Observer | None = None

    def __init__(self, gemms: int, default: Settings = _NO_REGION) -> None:
        self.meta: dict[str, Any] = {"num_gemms": gemms}
        self._gemms, self._default = gemms, default
        self._slots = [_slot(gemm, role) for gemm in range(gemms) for role in _FORWARD_ROLES]
        self._steady: _Steady | None = None
        self._log = CallLog()
        self._caches = [CastCache() for _ in range(gemms)]
        self._recomputed_in: int | None = None  # The backward pass of the latest recompute.
        self._undecided = False  # Whether the latest call in another precision could not tell if it was training.
        sharing.enroll(self)

    def plan(self, device: torch.device, tokens: int, is_first_microbatch: bool | None, stored: bool = False) -> Plan:
        """`stored` says that the weights are in FP8 already."""
        region, steady = current_region(), self._steady
        original = self._original(region)
        if original is None and region is not None and steady is not None and steady.holds(region, device):
            self.latest, plan = Latest(region.settings, region.settings.recipe, device, tokens), steady.plan
            self._log.add(Call(region.span, region.settings, _NO_SLOTS, None))
            self._expect_amaxes(region, steady.forward, steady.due)
        else:
            plan = self._new_plan(device, tokens, stored, region, original)
        if is_first_microbatch:
            self.clear_caches()
        if is_first_microbatch is not None and plan.gemms[0].input is not None:
            cached = (gemm._replace(cache=cache) for gemm, cache in zip(plan.gemms, self._caches, strict=True))
            plan = plan._replace(gemms=tuple(cached))
        if stored:
            self.leave_unused("weight")
        return plan if self.observer is None else self.observer(plan, original is not None)

    def _new_plan(
        self, device: torch.device, tokens: int, stored: bool, region: Region | None, original: Call | None
    ) -> Plan:
        if original is None:
            self._steady = None
        settings = original.settings if original else region.settings if region else self._default
        recipe = runnable(settings, device)
        if (
            stored
            and tokens <= FEW_ROWS
            and not (torch.is_grad_enabled() or _torch_internals.inside_autograd_function())
        ):
            recipe = None  # In decoding, rounding the input would save no time.
        self.latest = Latest(settings, recipe, device, tokens)
        gemms = (_HIGH_PRECISION if recipe is None else gemm_plan(recipe),) * self._gemms
        if isinstance(recipe, DelayedScaling):
            gemms = self._delayed(gemms[0], recipe, settings, device, region, original)
        else:
            if original is None and region is not None and region.may_recompute():
                self._log.add(Call(region.span, settings, _NO_SLOTS, None))
            if settings.calibrating is not None and original is None:
                gemms = self._calibrating(settings.calibrating, device, region)
            elif self._trains(region):
                self._make_stale(region)
        if recipe is not None:
            self.meta["recipe"] = recipe
        return Plan(gemms, settings.lean, settings.emulate)

    def note_replay(self, captured: Latest, inference: bool = False) -> None:
        """A CUDA graph repeats the training call that was `captured`, with weights that it quantizes itself."""
        self.latest = Latest(*captured)  # A capture tells that a module has run by a new object here.
        self.clear_caches()
        if captured.recipe is None or not captured.recipe.delayed():
            self._make_stale(current_region())
        elif not inference and (region := current_region()) is not None:
            _set_fixed(self.meta["scaling_fwd"], region.calibrating, region)

    def clear_caches(self) -> None:
        """In place, because an autograd graph that is still alive refers to them."""
        for cache in self._caches:
            cache.clear()

    def leave_unused(self, role: Role) -> None:
        """The call that was just planned has these operands in FP8 already, so no amax is to be waited for."""
        if "scaling_fwd" in self.meta:
            self.meta["scaling_fwd"].touched.difference_update(_slot(gemm, role) for gemm in range(self._gemms))

    def recomputes_a_region(self) -> bool:
        node = _torch_internals.running_node_number()
        return node is not None and self._log.around(node) is not None

    def both_scales(self) -> tuple[Scales, ...]:
        return (self.meta["scaling_fwd"], self.meta["scaling_bwd"]) if "scaling_fwd" in self.meta else ()

    def declare(self, length: int, device: torch.device) -> tuple[Scales, ...]:
        """The delayed scales, which are made if there are none yet, with a history of this length."""
        both = self.both_scales() or self._create(length, device)
        for scales in both:
            scales.fit(length, scales.device)
        return both

    def scales_to_share(self, length: int, device: torch.device) -> tuple[Scales, ...]:
        """A module that has not run here may have run on another rank."""
        return self.both_scales() or (() if self._default.recipe else self._create(length, device))

    def save(self) -> SavedScales | None:
        tensors = [tensor for scales in self.both_scales() for tensor in scales.save()]
        return SavedScales(*tensors) if tensors else None

    def check(self, saved: SavedScales | None) -> None:
        expected = self._slot_counts()
        if saved is not None and (found := (len(saved.scale_fwd), len(saved.scale_bwd))) != expected:
            raise ValueError(
                f"The _extra_state has {found} forward and backward scales, and the module has {expected}."
            )

    def load(self, saved: SavedScales | None, device: torch.device) -> None:
        """New weights come with this, so the old scales go even if there are no new ones."""
        if saved is None:
            return self.forget()
        self.check(saved)
        self.clear_caches()
        self._steady = None
        forward, backward = self.both_scales() or self._create(len(saved.amax_history_fwd), device)
        forward.load(saved.scale_fwd, saved.amax_history_fwd)
        backward.load(saved.scale_bwd, saved.amax_history_bwd)

    def forget(self) -> None:
        """The weights are new."""
        self.clear_caches()
        self._steady = None
        for scales in self.both_scales():
            scales.load(torch.ones_like(scales.scale), torch.zeros_like(scales.amax_history))

    def move(self, device: torch.device) -> None:
        self.clear_caches()
        for scales in self.both_scales():
            if device not in (scales.device, torch.device("meta")):
                scales.fit(scales.length, device)
                self._log, self._steady = CallLog(), None

    def _original(self, region: Region | None) -> Call | None:
        """The call that this one recomputes, if it does."""
        node = _torch_internals.running_node_number()
        if node is None:
            return None
        if is_nested_in(self._recomputed_in):
            raise NotImplementedError(_NESTED)
        original = self._log.around(node) if region is None else self._log.beside(node, region.settings)
        if original is not None:
            if _torch_internals.inside_autograd_function():
                raise NotImplementedError(_NESTED)
            self._recomputed_in, original.span.was_recomputed = running_pass().identity, True
        return original

    def _trains(self, region: Region | None) -> bool:
        """A step counts once. If a reentrant checkpoint's first pass cannot tell that it trains, its second counts."""
        trains = torch.is_grad_enabled()
        if _torch_internals.running_node_number() is not None:
            return trains and self._undecided
        if trains or _torch_internals.inside_autograd_function():
            trains = trains or (region is not None and region.training)
            self._undecided = not trains
        return trains

    def _make_stale(self, region: Region | None) -> None:
        for scales in self.both_scales():
            if region is not None and not scales.stale:
                region.span.undo.append(partial(setattr, scales, "stale", False))
            if scales.waiting:  # That update is of an older step, and must not make them fresh.
                scales.touched.clear()
            scales.stale = True

    def _calibrating(self, recipe: DelayedScaling, device: torch.device, region: Region | None) -> tuple[GemmPlan, ...]:
        self.move(device)
        forward, _ = self.declare(recipe.amax_history_len, device)
        if region is not None:
            region.span.undo.append(partial(setattr, forward, "calibrated", forward.calibrated))
            region.span.undo.append(partial(forward.newest.copy_, forward.newest.clone()))
            _set_fixed(forward, True, region)
        forward.calibrated = True
        return tuple(GemmPlan(watch=partial(_calibrate, forward, gemm)) for gemm in range(self._gemms))

    def _delayed(
        self,
        casts: GemmPlan,
        recipe: DelayedScaling,
        settings: Settings,
        device: torch.device,
        region: Region | None,
        original: Call | None,
    ) -> tuple[GemmPlan, ...]:
        forward, backward = self.both_scales() or self._create(recipe.amax_history_len, device)
        recording = region is not None and region.training and (original is None or original.unrecorded is not None)
        if original is None:
            inference = not _torch_internals.may_have_backward()
        else:
            inference = not (torch.is_grad_enabled() or original.reentrant)
        # A calibrated teacher keeps its scales inside its student's region too.
        training = recording and not (inference and forward.fixed and region is not None and not region.calibrating)
        for scales in (forward, backward):
            if region is not None and training and scales.length != recipe.amax_history_len:
                region.span.undo.append(partial(scales._adopt, scales.scale, scales.amax_history, device))
            scales.fit(recipe.amax_history_len if training else scales.length, device)
        forward_max, backward_max = recipe.fp8_format.value
        self.meta["fp8_max_fwd"], self.meta["fp8_max_bwd"] = forward_max, backward_max
        slots, forward_due = self._slots, Due(recipe, forward_max, settings.emulate)
        if forward.calibrated:
            forward.touched.update(slots)
            update({forward: forward_due})

        recomputable = region is not None and region.may_recompute()
        if original is not None:
            in_hand, values = original.in_hand, original.unrecorded or original.span.scales_used(forward)
        else:
            may_train = region is not None and (region.training or region.undecided)
            in_hand, values = self._in_hand(forward, inference=not may_train), forward.slot_scales
            if region is not None and recomputable:
                unrecorded = None if recording else forward.scale.clone().unbind()
                reentrant = not inference and _torch_internals.inside_autograd_function()
                self._log.add(Call(region.span, settings, in_hand, unrecorded, reentrant))
        if inference:  # The log's entry also stands for the region's calls with gradients, so this stays out of it.
            in_hand = self._in_hand(forward, inference=True)
        if region is not None and training:
            self._expect_amaxes(region, forward, forward_due)
            forward.group = backward.group = region.group

        due, outer = Due(recipe, backward_max, settings.emulate), None if original is None else self._recomputed_in
        shared = backward.group not in (ANY_GROUP, NO_GROUP)

        def forward_cast(slot: int) -> Cast:
            # A call that records nothing still runs the kernels that do, because others could round differently.
            unread = None if slot in in_hand and original is None and not recomputable else forward.unread
            amax = forward.slot_amaxes[slot] if training else unread
            return _attached(casts.input, None if slot in in_hand else values[slot], amax)

        def one_gemm(gemm: int) -> GemmPlan:
            first, slot = _FORWARD_SLOTS * gemm, _BACKWARD_SLOTS * gemm
            warm = _attached(casts.grad, backward.slot_scales[slot], backward.slot_amaxes[slot])
            live_grad = partial(_gradient_cast, warm, backward, slot, due, outer, shared)
            return GemmPlan(forward_cast(first), forward_cast(first + 1), casts.grad, casts.accumulation, live_grad)

        gemms = tuple(map(one_gemm, range(self._gemms)))
        if region is not None and training and original is None and not in_hand and torch.is_grad_enabled():
            plan = Plan(gemms, settings.lean, settings.emulate)
            self._steady = _Steady(plan, settings, region.group, forward, values, frozenset(slots), forward_due)
        return gemms

    def _in_hand(self, forward: Scales, inference: bool) -> frozenset[int]:
        """Return the forward slots that take their scale from the tensor in hand.

        Only training keeps a history up to date, so inference trusts none but the calibrated scales of its inputs.
        A weight may have moved since then, and its own amax makes no result depend on the batch.
        """
        if not inference:
            return frozenset(filter(forward.in_hand, self._slots))
        inputs = [_slot(gemm, "input") for gemm in range(self._gemms)] if forward.fixed else []
        return frozenset(slot for slot in self._slots if slot not in inputs or forward.in_hand(slot))

    def _expect_amaxes(self, region: Region, forward: Scales, due: Due) -> None:
        _set_fixed(forward, region.calibrating, region)
        region.span.due[forward] = due
        forward.touched.update(self._slots)

    def _slot_counts(self) -> tuple[int, int]:
        return _FORWARD_SLOTS * self._gemms, _BACKWARD_SLOTS * self._gemms

    def _create(self, length: int, device: torch.device) -> tuple[Scales, ...]:
        device = torch.device("cpu") if device.type == "meta" else device
        self.meta["scaling_fwd"], self.meta["scaling_bwd"] = (Scales(n, length, device) for n in self._slot_counts())
        return self.both_scales()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the scales and nothing of past calls. Their recipe may hold a function that cannot be pickled."""
        meta = {key: value for key, value in self.meta.items() if key != "recipe"}
        return {"_gemms": self._gemms, "_default": self._default, "meta": meta}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ModuleScaling.__init__(self, state["_gemms"], state.get("_default", _NO_REGION))
        self.meta = state["meta"]


def _slot(gemm: int, role: Role) -> int:
    return _FORWARD_SLOTS * gemm + (role == "weight")


def _set_fixed(scales: Scales, fixed: bool, region: Region) -> None:
    if scales.fixed != fixed:
        region.span.undo.append(partial(setattr, scales, "fixed", scales.fixed))
        scales.fixed = fixed


def _calibrate(scales: Scales, gemm: int, role: Role, forms: Forms, _: Callable[[], Forms]) -> None:
    if role != "grad" and forms.rows is not None and forms.rows.data.numel():
        amax = scales.slot_amaxes[_slot(gemm, role)]
        torch.maximum(amax, forms.rows.data.nan_to_num(0.0, 0.0, 0.0).abs_().amax(), out=amax)


def _attached(cast: Cast | None, scale: Tensor | None, amax: Tensor | None) -> Cast:
    assert cast is not None
    return Cast(cast.dtype, cast.limit, scale=scale, amax=amax)


def _gradient_cast(warm: Cast, scales: Scales, slot: int, due: Due, outer: int | None, shared: bool) -> Cast:
    """`warm` serves if the slot has a history, and its tensors are still those that it had in the forward pass."""
    if shared:
        scales.waiting = due
    else:
        running_pass(outer).due[scales] = due
    scales.touched.add(slot)
    if scales.in_hand(slot) or not scales.suit(due):  # E5M2's scales would saturate E4M3.
        return _attached(warm, None, scales.slot_amaxes[slot])
    scale = scales.slot_scales[slot]
    return warm if warm.scale is scale else _attached(warm, scale, scales.slot_amaxes[slot])
