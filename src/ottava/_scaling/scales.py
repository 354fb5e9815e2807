"""The delayed scales of one module in one direction, and their update."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _device, _ops
from ottava._ops.twins.scales import next_scale, rolled
from ottava._records import Update
from ottava.recipe import DelayedScaling

ANY_GROUP, NO_GROUP = "any", "none"
# Saved scales say that they are `fixed` by this value, in the forward slot of the first GEMM's output, which no cast
# uses. No finite amax gives so small a scale. A field of its own would change the size of a saved state, and
# distributed checkpoints load in place.
_FIXED_MARK, _MARKED_SLOT = 2.0**-126, slice(2, 3)


class Scales:
    """`scale [slots]` and `amax_history [length, slots]`, which are updated in place. Row 0 collects this step's amax.

    A slot is cold until it has seen an amax above zero. Until then a cast takes its scale from the tensor in hand.
    """

    def __init__(self, slots: int, length: int, device: torch.device) -> None:
        self.cold = set(range(slots))
        self.touched: set[int] = set()  # The slots that have been given an amax since the last update.
        self.stale = False  # Training has gone on in another precision since the last update.
        self.calibrated = False  # Row 0 holds amaxes from high precision, which are to become scales before any use.
        self.fixed = False  # They come from calibration, and no training step has used them. Inference keeps to them.
        self.group: Any = ANY_GROUP  # The ranks that it shared its amaxes with when it last ran.
        self.warmed_elsewhere = False  # Other ranks' amaxes may have warmed it since `cold` was last read back.
        self.waiting: Due | None = None  # An update that waits for the amaxes of the other ranks.
        self.fp8_max: float | None = None  # That of the last update, if it is known.
        self._loaded_tops = 0.0, 0.0  # The most to which loaded scales take their newest amaxes, and any of them.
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

    def in_hand(self, slot: int) -> bool:
        if self.warmed_elsewhere and slot in self.cold and not _device.is_capturing(self.device):
            self.cold -= {index for index, scale in enumerate(self._scale.tolist()) if scale != 1}
            self.warmed_elsewhere = False
        return self.stale or slot in self.cold

    def suit(self, how: "Due") -> bool:
        """Whether they were made for this format. No format is saved, but E5M2's scales overshoot E4M3 by far."""
        if self.fp8_max is not None:
            return self.fp8_max == how.fp8_max
        newest, largest = self._loaded_tops
        return (largest if how.recipe.amax_compute_algo == "max" else newest) <= 2 * how.limit or how.has_callbacks

    def are_warm(self, slots: Iterable[int]) -> bool:
        """Whether these slots can be used with no look at the tensors, in a format that they `suit`."""
        return not (self.stale or self.calibrated) and self.cold.isdisjoint(slots)

    def fit(self, length: int, device: torch.device) -> None:
        """Move to `device`, and keep the newest amaxes that fit in `length` rows."""
        if length != self.length or device != self.device:
            history = self._history.new_zeros(length, len(self._scale))
            kept = min(length, self.length) - 1
            history[0] = self._history[0]
            history[length - kept :] = self._history[self.length - kept :]
            self._adopt(self._scale, history, device)

    def save(self) -> tuple[Tensor, Tensor]:
        """Return the scales and the history. Stale scales are saved as ones, which `load` takes for none."""
        if self.stale or len(self.cold) == len(self.slot_scales):
            return torch.ones_like(self._scale), self._history
        return _with_mark(self._scale, _FIXED_MARK) if self.fixed else self._scale, self._history

    def load(self, scale: Tensor, history: Tensor) -> None:
        if marked := _FIXED_MARK in scale[_MARKED_SLOT].tolist():
            scale = _with_mark(scale, 1.0)
        if len(history) == self.length:  # In place, for the sake of CUDA graphs.
            self.scale, self.amax_history = scale, history
        else:
            self._adopt(scale, history, self.device)
        warm = ((history[1:] > 0).any(0) | (scale != 1)) & (scale != 1).any()
        self.cold = {slot for slot, is_warm in enumerate(warm.tolist()) if not is_warm}
        self.stale, self.fp8_max = False, None
        tops = (scale * history).nan_to_num(0.0, 0.0, 0.0).amax(1).tolist()
        self._loaded_tops = tops[-1], max(tops[1:] or tops)
        self.calibrated = (marked or not warm.any()) and bool((history[0] > 0).any())
        self.fixed = marked or self.calibrated

    def _adopt(self, scale: Tensor, history: Tensor, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._scale = scale.to(device, torch.float32, copy=True)
            self._history = history.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
            self.slot_scales, self.slot_amaxes = self._scale.unbind(), self._history[0].unbind()
            self.newest, self.unread = self._history[0], self._scale.new_zeros(())
        self.length, self.device = len(history), self._scale.device

    def __getstate__(self) -> tuple[Any, ...]:
        flags = self.stale, self.fp8_max, self.calibrated, self._loaded_tops, self.fixed
        return self._scale, self._history, self.cold, *flags

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        state += (False, 0.0, False)[len(state) - 5 :]  # Older pickles lack these, or have one top for both.
        scale, history, cold, self.stale, self.fp8_max, self.calibrated, tops, fixed = state
        self.fixed = fixed or self.calibrated
        self._loaded_tops = tops if isinstance(tops, tuple) else (tops, tops)
        self.cold, self.touched, self.waiting = set(cold), set(), None
        self.group, self.warmed_elsewhere = ANY_GROUP, False
        self._adopt(scale, history, scale.device)


def _with_mark(scale: Tensor, mark: float) -> Tensor:
    scale = scale.clone()
    scale[_MARKED_SLOT] = mark
    return scale


class Due(NamedTuple):
    """How a `Scales` that has been touched is to be updated."""

    recipe: DelayedScaling
    fp8_max: float
    emulate: bool

    @property
    def limit(self) -> float:
        return self.fp8_max * 2.0**-self.recipe.margin

    @property
    def has_callbacks(self) -> bool:
        return callable(self.recipe.amax_compute_algo) or self.recipe.scaling_factor_compute_algo is not None


# Where an update left a copy of the scales that it replaced: a tensor, and the start in it.
Before = tuple[Tensor, int]


def update(due: dict[Scales, Due]) -> dict[Scales, Before]:
    for scales, how in due.items():
        if scales.touched and (scales.stale or not scales.suit(how)):
            scales.cold = set(range(len(scales.slot_scales)))  # One that sees only zeros keeps its outdated scale.
    _notice_warm_slots([scales for scales in due if not scales.cold.isdisjoint(scales.touched)])
    batches: dict[tuple[Any, ...], list[Scales]] = defaultdict(list)
    before = {}
    for scales, how in due.items():
        recipe, fp8_max, emulate = how
        if scales.touched:  # If not, it is here for what other ranks have seen.
            scales.stale, scales.fp8_max = False, fp8_max
            scales.touched.clear()
        scales.warmed_elsewhere, scales.calibrated, scales.waiting = scales.fp8_max is None, False, None
        if how.has_callbacks:
            before[scales] = scales.scale.clone(), 0
            _update_by_callbacks(scales, how)
        else:
            batches[scales.device, emulate, fp8_max, recipe.margin, recipe.amax_compute_algo].append(scales)
    for batch in batches.values():
        how, states, start = due[batch[0]], [(scales._scale, scales._history) for scales in batch], 0
        rule = Update(how.limit, how.recipe.amax_compute_algo == "most_recent")
        copies = _ops.select(states[0][0], how.emulate).update_scales(states, rule)
        for scales in batch:
            before[scales], start = (copies, start), start + len(scales.slot_scales)
    return before


def abandon(due: dict[Scales, Due]) -> None:
    """Forget the amaxes of a step that failed."""
    for scales in due:
        scales.touched.clear()
        if not _device.is_capturing(scales.device):
            scales.amax_history[0].zero_()


def _notice_warm_slots(waiting: list[Scales]) -> None:
    """The host waits for the GPU here. This is not reached once every slot in use is warm."""
    for scales in waiting:
        if _device.is_capturing(scales.device):
            _device.warn_once(
                "This graph was captured before every FP8 scale had a history, so it reads some tensors twice. "
                "Run a few steps before capturing it."
            )
        else:
            scales.cold -= {slot for slot, amax in enumerate(scales.amax_history[0].tolist()) if amax > 0}


_AMAX_ALGORITHMS: dict[object, Callable[[Tensor], Tensor]] = {
    "max": lambda history: history.amax(0),
    "most_recent": lambda history: history[0].clone(),
}


@torch.no_grad()
def _update_by_callbacks(scales: Scales, how: Due) -> None:
    """As in Transformer Engine, every slot's history moves on here, used or not, unless none has an amax."""
    algorithm, custom_scale = how.recipe.amax_compute_algo, how.recipe.scaling_factor_compute_algo
    amax = (algorithm if callable(algorithm) else _AMAX_ALGORITHMS[algorithm])(scales.amax_history)
    if custom_scale is None:
        scale = next_scale(amax.float(), scales.scale, how.limit)
    else:
        scale = custom_scale(amax, scales.scale.clone(), how.fp8_max, how.recipe)
        scale = torch.where(scale.isfinite() & (scale > 0), scale, scales.scale)  # Unused slots divide by zero.
    used = scales.newest.any()
    scales.scale = torch.where(used, scale, scales.scale)
    scales.amax_history = torch.where(used, rolled(scales.amax_history), scales.amax_history)
