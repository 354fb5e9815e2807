"""A module's scaling state, and the plan for each of its calls."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ottava import _torch_internals
from ottava._extra_state import SavedScales
from ottava._records import Cast
from ottava._scaling.plan import GemmPlan, Plan, WeightCache
from ottava._scaling.quantizers import gemm_plan, runnable
from ottava._scaling.region import Region, Settings, current_region
from ottava._scaling.replay import Call, CallLog
from ottava._scaling.scales import Due, Scales, update
from ottava.recipe import DelayedScaling

# Transformer Engine's layout. Each GEMM has forward slots for its input, weight and output, and backward slots for
# the gradients of its output and input.
_FORWARD_SLOTS, _BACKWARD_SLOTS = 3, 2
_NO_REGION = Settings()
_NO_SLOTS: frozenset[int] = frozenset()


class ModuleScaling:
    """`meta` is the module's `fp8_meta`."""

    def __init__(self, gemms: int) -> None:
        self.meta: dict[str, Any] = {"num_gemms": gemms}
        self.ran_in_fp8 = False
        self._gemms = gemms
        self._forget()

    def plan(self, device: torch.device, is_first_microbatch: bool | None) -> Plan:
        region = current_region()
        original = self._original(region)
        settings = original.settings if original else region.settings if region else _NO_REGION
        recipe = runnable(settings, device)
        self.ran_in_fp8 = recipe is not None
        gemms = (GemmPlan() if recipe is None else gemm_plan(recipe),) * self._gemms
        if isinstance(recipe, DelayedScaling):
            gemms = self._delayed(gemms[0], recipe, settings, device, region, original)
        elif original is None:
            if region is not None and (region.training or region.will_recompute):
                self._log.add(Call(region.span, settings, _NO_SLOTS, None))
            if "scaling_fwd" in self.meta and torch.is_grad_enabled():
                self.meta["scaling_fwd"].stale = self.meta["scaling_bwd"].stale = True
        if recipe is not None:
            self.meta["recipe"] = recipe
            if is_first_microbatch is not None:
                if is_first_microbatch or not self._caches:
                    self._caches = [WeightCache() for _ in gemms]
                gemms = tuple(gemm._replace(cache=cache) for gemm, cache in zip(gemms, self._caches, strict=True))
        return Plan(gemms, settings.lean, settings.emulate)

    def both_scales(self) -> tuple[Scales, ...]:
        return (self.meta["scaling_fwd"], self.meta["scaling_bwd"]) if "scaling_fwd" in self.meta else ()

    def save(self) -> SavedScales | None:
        tensors = [tensor for scales in self.both_scales() for tensor in (scales.scale, scales.amax_history)]
        return SavedScales(*tensors) if tensors else None

    def load(self, saved: SavedScales | None, device: torch.device) -> None:
        """New weights come with this, so the old scales go even if there are no new ones."""
        self._caches = []
        if saved is None:
            for scales in self.both_scales():
                scales.load(torch.ones_like(scales.scale), torch.zeros_like(scales.amax_history))
            return
        found, expected = (len(saved.scale_fwd), len(saved.scale_bwd)), self._slot_counts()
        if found != expected:
            raise ValueError(f"_extra_state has {found} forward and backward scales, and this module has {expected}")
        forward, backward = self.both_scales() or self._create(len(saved.amax_history_fwd), device)
        forward.load(saved.scale_fwd, saved.amax_history_fwd)
        backward.load(saved.scale_bwd, saved.amax_history_bwd)

    def move(self, device: torch.device) -> None:
        self._caches = []
        for scales in self.both_scales():
            if device not in (scales.device, torch.device("meta")):
                scales.fit(scales.length, device)
                self._forget()

    def _original(self, region: Region | None) -> Call | None:
        """The call that this one recomputes, if it does."""
        node = _torch_internals.running_node_number()
        if node is None:
            return None
        original = self._log.around(node) if region is None else self._log.beside(node, region.settings)
        if original is not None and _torch_internals.inside_autograd_function():
            raise NotImplementedError("Nested reentrant checkpoints are not supported; pass use_reentrant=False")
        return original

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
        training = region is not None and region.training and (original is None or original.unrecorded is not None)
        for scales in (forward, backward):
            scales.fit(recipe.amax_history_len if training else scales.length, device)
        forward_max, backward_max = recipe.fp8_format.value
        self.meta["fp8_max_fwd"], self.meta["fp8_max_bwd"] = forward_max, backward_max
        slots = [_FORWARD_SLOTS * gemm + operand for gemm in range(self._gemms) for operand in (0, 1)]

        if original is not None:
            in_hand, values = original.in_hand, original.unrecorded or original.span.scales_used(forward)
        else:
            in_hand, values = frozenset(filter(forward.in_hand, slots)), forward.slot_scales
            if region is not None and (training or region.will_recompute):
                self._log.add(
                    Call(region.span, settings, in_hand, None if training else forward.scale.clone().unbind())
                )
        if region is not None and training:
            region.span.due[forward] = Due(recipe, forward_max, settings.emulate)
            forward.touched.update(slots)

        def forward_cast(slot: int) -> Cast:
            amax = forward.slot_amaxes[slot] if training else None
            return _attached(casts.input, None if slot in in_hand else values[slot], amax)

        def one_gemm(gemm: int) -> GemmPlan:
            first, slot = _FORWARD_SLOTS * gemm, _BACKWARD_SLOTS * gemm
            scale = None if backward.in_hand(slot) else backward.slot_scales[slot]
            on_grad = partial(_note_gradient, backward, slot, Due(recipe, backward_max, settings.emulate))
            grad = _attached(casts.grad, scale, backward.slot_amaxes[slot])
            return GemmPlan(forward_cast(first), forward_cast(first + 1), grad, casts.accumulation, on_grad)

        return tuple(map(one_gemm, range(self._gemms)))

    def _slot_counts(self) -> tuple[int, int]:
        return _FORWARD_SLOTS * self._gemms, _BACKWARD_SLOTS * self._gemms

    def _create(self, length: int, device: torch.device) -> tuple[Scales, ...]:
        device = torch.device("cpu") if device.type == "meta" else device
        self.meta["scaling_fwd"], self.meta["scaling_bwd"] = (Scales(n, length, device) for n in self._slot_counts())
        return self.both_scales()

    def _forget(self) -> None:
        self._log = CallLog()
        self._caches: list[WeightCache] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_log": CallLog(), "_caches": []}


def _attached(cast: Cast | None, scale: Tensor | None, amax: Tensor | None) -> Cast:
    assert cast is not None
    return Cast(cast.dtype, cast.limit, scale=scale, amax=amax)


class _BackwardPass:
    """The callback that ends a backward pass. Autograd alone owns it, so a pass that fails leaves nothing behind."""

    def __init__(self) -> None:
        self.due: dict[Scales, Due] = {}

    def __call__(self) -> None:
        update(self.due)


_backward_passes: weakref.WeakValueDictionary[int, _BackwardPass] = weakref.WeakValueDictionary()


def _note_gradient(scales: Scales, slot: int, due: Due) -> None:
    identity = _torch_internals.backward_pass_id()
    running = _backward_passes.get(identity)
    if running is None:
        running = _backward_passes[identity] = _BackwardPass()
        _torch_internals.after_backward_pass(running)
    running.due[scales] = due
    scales.touched.add(slot)
