"""What a monitor has seen of one tensor. It adds up on the device, and the host reads it only for a report."""

import itertools
import math

import torch
from torch import Tensor

from ottava._report.measure import Measured
from ottava._report.records import Rounding
from ottava.recipe import Recipe

KEPT_CALLS = 1024
CLIPPED = -0.5  # A call with less headroom has lost more than its largest few values' last digits.
_NEVER = 2**63 - 1
_PLACES = 2**24  # A moment is `time * _PLACES + the place of the tally before`, so that one minimum keeps both.
_clock = itertools.count()


class Trail:
    """The tallies of one monitor, each known by a place from 1, and the one that was given a tensor last."""

    def __init__(self) -> None:
        self.places, self.last = itertools.count(1), 0


class Tally:
    def __init__(self, trail: Trail, device: torch.device) -> None:
        self.trail, self.place, self.born = trail, next(trail.places), next(_clock)
        self.half = False
        self._calls = self._rounded_values = 0
        self._how: tuple[Recipe, torch.dtype] | None = None
        with torch.inference_mode(False):
            self._integers = torch.zeros(5, dtype=torch.int64, device=device)
            self._floats = torch.zeros(5 + KEPT_CALLS, dtype=torch.float32, device=device)
            self._integers[:1].fill_(_NEVER)
            self._name_parts()

    def _name_parts(self) -> None:
        self._moment, self._finite_calls, self._clipped_calls = self._integers[:3]
        self._counts = self._integers[3:]
        self._shares, self._amaxes = self._floats[:2], self._floats[5:]
        self._scale, self._fullest, self._roomiest = self._floats[2:5]

    def add(self, found: Measured, values: int, recipe: Recipe | None) -> None:
        self.check(found.finite)
        self.trail.last = self.place
        self._amaxes[self._calls % KEPT_CALLS].copy_(found.amax)
        self._calls += 1
        if found.counts is None or found.dtype is None or recipe is None:
            return
        self._how, self._rounded_values = (recipe, found.dtype), self._rounded_values + values
        saturated, flushed, present = found.counts
        self._counts += found.counts[:2]
        _raise(self._shares, torch.stack((saturated / values, flushed / present.clamp(min=1))))
        if found.scale is None:
            self._scale.zero_()
            return
        self._scale.copy_(found.scale)
        filled = found.amax * (found.scale / torch.finfo(found.dtype).max)
        self._clipped_calls += filled > 2**-CLIPPED
        _raise(self._fullest, filled)
        _raise(self._roomiest, torch.where(filled > 0, 1 / filled, 0.0))

    def check(self, finite: Tensor) -> None:
        if finite.device != self._floats.device:
            with torch.inference_mode(False):
                self._integers, self._floats = self._integers.to(finite.device), self._floats.to(finite.device)
                self._name_parts()
        now = next(_clock) * _PLACES + self.trail.last
        self._moment.copy_(torch.where(finite, self._moment, self._moment.clamp(max=now)))
        self._finite_calls += self._moment == _NEVER

    def first_not_finite(self) -> tuple[int, int, int] | None:
        """Returns when infinity or NaN first came: the time, the place of the tally before, and the call's number."""
        moment, finite_calls = self._integers[:2].tolist()
        return None if moment == _NEVER else (*divmod(moment, _PLACES), finite_calls + 1)

    def amax_history(self) -> tuple[float, ...]:
        ring, oldest = self._amaxes[: self._calls].tolist(), self._calls % KEPT_CALLS
        return (*ring[oldest:], *ring[:oldest])

    def rounding(self) -> Rounding | None:
        if self._how is None:
            return None
        clipped_calls, saturated, flushed = self._integers[2:].tolist()
        most_saturated, most_flushed, scale, fullest, roomiest = self._floats[:5].nan_to_num().tolist()
        recipe, dtype = self._how
        return Rounding(
            recipe,
            dtype,
            saturated=saturated / self._rounded_values,
            flushed=flushed / self._rounded_values,
            most_saturated=most_saturated,
            most_flushed=most_flushed,
            clipped_calls=clipped_calls,
            scale=scale or None,
            least_headroom=math.log2(1 / fullest) if fullest else None,
            most_headroom=math.log2(roomiest) if roomiest else None,
        )


def _raise(record: Tensor, value: Tensor) -> None:
    record.copy_(torch.maximum(record, value))
