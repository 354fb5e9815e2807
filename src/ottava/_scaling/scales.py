"""The delayed scales of one module in one direction, and their update."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _ops
from ottava._core.fallback import warn_once
from ottava._core.specs import ScaleUpdate
from ottava._ops.reference.scales import next_scale, rolled
from ottava._runtime import hardware
from ottava.recipe import DelayedScaling

# In place of a process group: the scales have not run yet, or they ran without sharing their amaxes.
ANY_GROUP, NO_GROUP = "any", "none"
# Saved scales say that they are calibrated by this value, in the forward slot of the first GEMM's output, which no cast
# uses. No finite amax gives so small a scale. A field of its own would change the size of a saved state, and
# distributed checkpoints load in place.
_CALIBRATED_MARK, _MARKED_SLOT = 2.0**-126, slice(2, 3)

Undo = list[Callable[[], object]]  # What a region calls, last first, if it ends with an exception.
OldScales = tuple[Tensor, int]  # Where an update left a copy of the scales that it replaced: a tensor, and the start.


class PendingUpdate(NamedTuple):
    """How scales that have been given amaxes are to be updated."""

    recipe: DelayedScaling
    fp8_max: float
    emulate: bool

    @property
    def limit(self) -> float:
        """The value that an amax is scaled to: `scale = limit / amax`."""
        return self.fp8_max * 2.0**-self.recipe.margin

    @property
    def has_callbacks(self) -> bool:
        return callable(self.recipe.amax_compute_algo) or self.recipe.scaling_factor_compute_algo is not None


class Scales:
    """`scale [slots]` and `amax_history [length, slots]`, which are updated in place. Row 0 collects this step's amax.

    A cast uses the current amax of its tensor, and not its slot's scale, in two cases. The slot is *cold* until it has
    seen an amax above zero. And all slots are *stale* once training has gone on in another precision.
    """

    slot_scales: tuple[Tensor, ...]  # A scalar view of each scale. The tuple is new whenever the memory is.
    step_amaxes: Tensor  # Row 0 of the history.
    slot_amaxes: tuple[Tensor, ...]  # A scalar view of each of those.
    groups = 0  # See `GroupedScales`.
    scratch_amax: Tensor  # For a cast that must run the kernel which records an amax, but whose amax is not wanted.

    def __init__(self, slots: int, length: int, device: torch.device) -> None:
        self._cold, self._stale = set(range(slots)), False
        self._expected: set[int] = set()  # The slots that have been given an amax since the last update.
        self._collecting = False  # Row 0 holds amaxes from high precision, which must become scales before any use.
        self._calibrated = False  # The scales come from calibration, and no training step has used them since.
        self._process_group: Any = ANY_GROUP  # The ranks that shared these amaxes when the module last ran.
        self._warmed_elsewhere = False  # Other ranks' amaxes may have warmed a slot since `_cold` was read back.
        self._deferred: PendingUpdate | None = None  # An update that waits for the amaxes of the other ranks.
        self._fp8_max: float | None = None  # That of the last update, if it is known.
        # After a load: the largest `scale * amax` over the newest amaxes, and over the whole history.
        self._loaded_peaks = 0.0, 0.0
        self._adopt(torch.ones(slots, device="cpu"), torch.zeros(length, slots, device="cpu"), device)

    @property
    def scale(self) -> Tensor:
        return self._scale

    @scale.setter
    def scale(self, value: Tensor) -> None:
        self._scale.copy_(value)

    @property
    def amax_history(self) -> Tensor:
        return self._history

    @amax_history.setter
    def amax_history(self, value: Tensor) -> None:
        self._history.copy_(value)

    @property
    def is_stale(self) -> bool:
        return self._stale

    @property
    def is_calibrated(self) -> bool:
        """Whether the scales come from calibration, so that inference keeps to them."""
        return self._calibrated

    @property
    def is_collecting(self) -> bool:
        """Whether calibration has left amaxes that have not become scales yet."""
        return self._collecting

    @property
    def deferred(self) -> PendingUpdate | None:
        """The update that waits for the other ranks' amaxes, if one does."""
        return self._deferred

    @property
    def warm_slots(self) -> set[int]:
        return set(range(len(self.slot_scales))) - self._cold

    def uses_current_amax(self, slot: int) -> bool:
        """Returns whether a cast must take its scale from its tensor, because this slot has no usable history."""
        if self._warmed_elsewhere and slot in self._cold and not hardware.is_capturing(self.device):
            self._cold -= {index for index, scale in enumerate(self._scale.tolist()) if scale != 1}
            self._warmed_elsewhere = False
        return self._stale or slot in self._cold

    def are_warm(self, slots: Iterable[int]) -> bool:
        """Returns whether these slots have usable scales, so that their tensors need not be read first."""
        return not (self._stale or self._collecting) and self._cold.isdisjoint(slots)

    def were_made_for(self, update: PendingUpdate) -> bool:
        """Returns whether the scales were made for the format of `update`.

        A checkpoint does not name the format. But scales for E5M2 take their amaxes far beyond the range of E4M3.
        """
        if self._fp8_max is not None:
            return self._fp8_max == update.fp8_max
        newest, largest = self._loaded_peaks
        peak = largest if update.recipe.amax_compute_algo == "max" else newest
        return peak <= 2 * update.limit or update.has_callbacks

    def shares_with(self, group: Any) -> bool:
        """Returns whether the scales take part when the ranks of `group` reduce their amaxes."""
        return self._process_group is group or self._process_group == ANY_GROUP

    @property
    def are_shared(self) -> bool:
        """Whether the amaxes were shared with other ranks when the module last ran."""
        return self._process_group not in (ANY_GROUP, NO_GROUP)

    def set_process_group(self, group: Any) -> None:
        """Notes the ranks with which the amaxes are shared from now on."""
        self._process_group = group

    def expect_amaxes(self, slots: Iterable[int]) -> None:
        """Notes that casts will record amaxes in these slots."""
        self._expected.update(slots)

    def expect_no_amaxes(self, slots: Iterable[int]) -> None:
        """Takes `expect_amaxes` back, for tensors that turned out to be quantized already."""
        self._expected.difference_update(slots)

    def defer(self, update: PendingUpdate) -> None:
        """Keeps an update for the next reduction of amaxes across ranks."""
        self._deferred = update

    def discard_amaxes(self) -> None:
        """Forgets the amaxes of a step that failed."""
        self._expected.clear()
        if not hardware.is_capturing(self.device):
            self.step_amaxes.zero_()

    def make_stale(self, undo: Undo) -> None:
        """Notes that a training step ran without these scales."""
        if self._deferred:  # That update is of an older step, and must not make them fresh.
            self._expected.clear()
        self._set("_stale", True, undo)

    def set_calibrated(self, calibrated: bool, undo: Undo) -> None:
        """Notes that the scales are calibrated, or that a training step has ended that."""
        self._set("_calibrated", calibrated, undo)

    def begin_collecting(self, undo: Undo) -> None:
        """Notes that calibration is about to fold amaxes into row 0."""
        undo.append(partial(self.step_amaxes.copy_, self.step_amaxes.clone()))
        self._set("_collecting", True, undo)
        self._set("_calibrated", True, undo)

    def assume_warm(self, warm: bool) -> None:
        """Takes every slot for warm or for cold. This is for a dry run, in which no amax is computed."""
        self._cold = set() if warm else set(range(len(self.slot_scales)))

    def fit(self, length: int, device: torch.device, undo: Undo | None = None) -> None:
        """Moves the scales to `device`, with the newest amaxes that fit in a history of `length` rows."""
        if length == self.length and device == self.device:
            return
        if undo is not None and length != self.length:
            undo.append(partial(self._adopt, self._scale, self._history, device))
        history = self._history.new_zeros(length, len(self._scale))
        kept = min(length, self.length) - 1
        history[0] = self._history[0]
        history[length - kept :] = self._history[self.length - kept :]
        self._adopt(self._scale, history, device)

    def save(self) -> tuple[Tensor, Tensor]:
        """Returns the scales and the history. Unusable scales are saved as ones, which `load` takes for none."""
        if self._stale or not self.warm_slots:
            return torch.ones_like(self._scale), self._history
        return _with_mark(self._scale, _CALIBRATED_MARK) if self._calibrated else self._scale, self._history

    def load(self, scale: Tensor, history: Tensor) -> None:
        """Takes what `save` returned, in place if the history has the same length, for the sake of CUDA graphs."""
        if marked := _CALIBRATED_MARK in scale[_MARKED_SLOT].tolist():
            scale = _with_mark(scale, 1.0)
        if len(history) == self.length:
            self.scale, self.amax_history = scale, history
        else:
            self._adopt(scale, history, self.device)
        warm = ((history[1:] > 0).any(0) | (scale != 1)) & (scale != 1).any()
        self._cold = {slot for slot, is_warm in enumerate(warm.tolist()) if not is_warm}
        self._stale, self._fp8_max = False, None
        peaks = (scale * history).nan_to_num(0.0, 0.0, 0.0).amax(1).tolist()
        self._loaded_peaks = peaks[-1], max(peaks[1:] or peaks)
        self._collecting = (marked or not warm.any()) and bool((history[0] > 0).any())
        self._calibrated = marked or self._collecting

    def reset(self) -> None:
        """Forgets every scale and amax."""
        self.load(torch.ones_like(self._scale), torch.zeros_like(self._history))

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that puts the present state back in place, at the length that the history has by then."""
        scale, history = (x.to("cpu", copy=True) for x in (self._scale, self._history))
        flags = self._stale, self._collecting, self._calibrated

        def restore() -> None:
            kept = Scales(len(scale), len(history), scale.device)
            kept.load(scale, history)
            kept.fit(self.length, kept.device)
            self.load(kept.scale, kept.amax_history)
            self._stale, self._collecting, self._calibrated = flags

        return restore

    def starts_afresh(self, update: PendingUpdate) -> bool:
        """Returns whether `update` is the first after the scales have gone out of date."""
        return bool(self._expected) and (self._stale or not self.were_made_for(update))

    def begin_update(self, update: PendingUpdate) -> None:
        """Sets the status that the scales have once `update` has run.

        Until all slots in use are warm, the host waits here.
        """
        if self.starts_afresh(update):
            self.assume_warm(False)  # A slot that sees only zeros keeps its outdated scale.
        if not self._cold.isdisjoint(self._expected):
            self._notice_warm_slots()
        if self._expected:  # If not, they are updated for what other ranks have seen.
            self._stale, self._fp8_max = False, update.fp8_max
            self._expected.clear()
        self._warmed_elsewhere, self._collecting, self._deferred = self._fp8_max is None, False, None

    def _notice_warm_slots(self) -> None:
        if hardware.is_capturing(self.device):
            warn_once(
                "This graph was captured before every FP8 scale had a history, so it reads some tensors twice. "
                "Run a few steps before capturing it."
            )
        else:
            self._cold -= {slot for slot, amax in enumerate(self.step_amaxes.tolist()) if amax > 0}

    def _set(self, flag: str, value: bool, undo: Undo) -> None:
        if getattr(self, flag) != value:
            undo.append(partial(setattr, self, flag, not value))
            setattr(self, flag, value)

    def _adopt(self, scale: Tensor, history: Tensor, device: torch.device) -> None:
        """Takes copies of these tensors on `device` as its memory."""
        with torch.inference_mode(False):
            self._scale = scale.to(device, torch.float32, copy=True)
            self._history = history.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
            self.step_amaxes, self.scratch_amax = self._history[0], self._scale.new_zeros(())
            self.slot_scales, self.slot_amaxes = self._scale.unbind(), self.step_amaxes.unbind()
        self.length, self.device = len(history), self._scale.device

    def __getstate__(self) -> tuple[Any, ...]:
        status = self._stale, self._fp8_max, self._collecting, self._loaded_peaks, self._calibrated
        return self._scale, self._history, self._cold, *status

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        state += (False, 0.0, False)[len(state) - 5 :]  # Older pickles lack these, or have one peak for both.
        scale, history, cold, self._stale, self._fp8_max, self._collecting, peaks, calibrated = state
        self._calibrated = calibrated or self._collecting
        self._loaded_peaks = peaks if isinstance(peaks, tuple) else (peaks, peaks)
        self._cold, self._expected, self._deferred = set(cold), set(), None
        self._process_group, self._warmed_elsewhere = ANY_GROUP, False
        self._adopt(scale, history, scale.device)


class GroupedScales(Scales):
    """The scales of a module in which each GEMM has several `groups`, such as experts, with slots of their own.

    The host cannot wait for every expert to have had a token. So it takes them all for warm, and a kernel takes a scale
    of 1 for one that has no history. Other ranks may hold other experts, so these scales share no amaxes.
    """

    def __init__(self, slots: int, length: int, device: torch.device, groups: int) -> None:
        super().__init__(slots, length, device)
        self.groups = groups

    def uses_current_amax(self, slot: int) -> bool:
        return self._stale

    def set_process_group(self, group: Any) -> None:
        self._process_group = NO_GROUP

    def assume_warm(self, warm: bool) -> None:
        super().assume_warm(warm)
        if not warm:
            self._scale.fill_(1.0)

    def _notice_warm_slots(self) -> None:
        self._cold.clear()

    def __getstate__(self) -> tuple[Any, ...]:
        return self.groups, *super().__getstate__()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.groups = state[0]
        super().__setstate__(state[1:])


def _with_mark(scale: Tensor, mark: float) -> Tensor:
    scale = scale.clone()
    scale[_MARKED_SLOT] = mark
    return scale


def run_updates(pending: dict[Scales, PendingUpdate]) -> dict[Scales, OldScales]:
    """Rolls each history and computes the next scales, in one launch for each recipe. Returns the old scales."""
    batches: dict[tuple[Any, ...], list[Scales]] = defaultdict(list)
    old = {}
    for scales, update in pending.items():
        if update.has_callbacks or (scales.groups and scales.starts_afresh(update)):
            old[scales] = scales.scale.clone(), 0  # They change ahead of the kernel that would copy them.
        scales.begin_update(update)
        recipe, fp8_max, emulate = update
        if update.has_callbacks:
            _update_by_callbacks(scales, update)
        else:
            batches[scales.device, emulate, fp8_max, recipe.margin, recipe.amax_compute_algo].append(scales)
    for batch in batches.values():
        update, states, start = pending[batch[0]], [(scales.scale, scales.amax_history) for scales in batch], 0
        rule = ScaleUpdate(update.limit, update.recipe.amax_compute_algo == "most_recent")
        copies = _ops.select(batch[0].scale, update.emulate).update_scales(states, rule)
        for scales in batch:
            old.setdefault(scales, (copies, start))
            start += len(scales.slot_scales)
    return old


_AMAX_ALGORITHMS: dict[object, Callable[[Tensor], Tensor]] = {
    "max": lambda history: history.amax(0),
    "most_recent": lambda history: history[0].clone(),
}


@torch.no_grad()
def _update_by_callbacks(scales: Scales, update: PendingUpdate) -> None:
    """Updates by the recipe's own functions. As in TE, every slot's history then moves on, unless none has an amax."""
    algorithm, custom_scale = update.recipe.amax_compute_algo, update.recipe.scaling_factor_compute_algo
    amax = (algorithm if callable(algorithm) else _AMAX_ALGORITHMS[algorithm])(scales.amax_history)
    if custom_scale is None:
        scale = next_scale(amax.float(), scales.scale, update.limit)
    else:
        scale = custom_scale(amax, scales.scale.clone(), update.fp8_max, update.recipe)
        scale = torch.where(scale.isfinite() & (scale > 0), scale, scales.scale)  # Unused slots divide by zero.
    if scales.groups:  # An idle expert must keep the 1 which says that it has no history.
        scale = scale.where(scales.amax_history.any(0), scales.scale)
    used = scales.step_amaxes.any()
    scales.scale = torch.where(used, scale, scales.scale)
    scales.amax_history = torch.where(used, rolled(scales.amax_history), scales.amax_history)
