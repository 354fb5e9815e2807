"""Lets a forward pass that is recomputed during backward find the settings and scales of its original.

Activation checkpointing says nothing when it recomputes. But the autograd node that is running has a number, and
each outermost region knows the numbers of the nodes that were made in it.
"""

from collections import deque
from typing import NamedTuple

from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._scaling.region import OuterRegion, Settings

_REMEMBERED = 128


class LoggedCall(NamedTuple):
    """What a recompute must know of the original call."""

    outer: OuterRegion
    settings: Settings
    current_amax_slots: frozenset[int]  # The forward slots that took their scale from the tensor.
    scales_if_unrecorded: tuple[Tensor, ...] | None  # Given if the call left its amaxes for its recompute to record.
    reentrant: bool = False  # Whether it ran in an autograd function, where a `no_grad` around it did not show.


class CallLog:
    """A module's latest calls. One entry stands for all those in a row with the same region and settings."""

    def __init__(self) -> None:
        self._calls: deque[LoggedCall] = deque()
        self._forgotten_until = 0
        self._displaced: deque[LoggedCall] = deque(maxlen=_REMEMBERED)  # Another thread's, which may yet be recomputed.

    def add(self, call: LoggedCall) -> None:
        calls = self._calls
        if calls and calls[-1].outer is call.outer:
            if calls[-1].settings == call.settings:
                return
        elif calls and call.outer.start < (calls[-1].outer.end or 0):  # Each thread numbers its nodes from zero.
            self._displaced.extend(earlier for earlier in calls if not earlier.outer.was_recomputed)
            calls.clear()
            self._forgotten_until = 0
        if len(calls) == _REMEMBERED:
            self._forgotten_until = calls.popleft().outer.end or 0
        calls.append(call)

    def original_without_region(self, node: int) -> LoggedCall | None:
        """Returns the original of a recompute that enters no region, or None if that ran outside every region."""
        found = self._with_node(node)
        if any(call.settings != found[0].settings for call in found):
            raise RuntimeError(
                "A checkpointed module ran with different precisions inside one outermost autocast, so its recompute "
                "cannot tell which to use. Enter autocast inside the checkpointed function."
            )
        if not found and node < self._forgotten_until:
            raise RuntimeError(f"A checkpointed module has run in more than {_REMEMBERED} regions since this forward.")
        return found[0] if found else None

    def original_in_region(self, node: int, settings: Settings) -> LoggedCall | None:
        """Returns the original of a recompute that enters its region again."""
        if found := [call for call in self._with_node(node) if call.settings == settings]:
            return found[-1]
        calls = [call for call in self._calls if call.settings == settings]
        later = [call for call in calls if call.outer.start > node]
        earlier = calls[: len(calls) - len(later)]
        # A reentrant checkpoint makes its node before its function runs, so the original call follows the node.
        # With a non-reentrant one, the node that triggers the recompute follows the original call.
        if later and later[0].scales_if_unrecorded is not None:
            return later[0]
        return earlier[-1] if earlier else None

    def _with_node(self, node: int) -> list[LoggedCall]:
        """Returns the calls in the region that made this node."""
        found, others = ([call for call in calls if call.outer.made(node)] for calls in (self._calls, self._displaced))
        if found and any(call.settings != found[0].settings or _has_scales(call) for call in others):
            warn_once(
                "A checkpointed module has run with gradients in several threads, and its recompute cannot tell their "
                "calls apart. It takes the precision and scales of the latest. Run its forward passes in one thread."
            )
        return found or [call for call in others if call.outer is others[-1].outer]


def _has_scales(call: LoggedCall) -> bool:
    return call.settings.recipe is not None and call.settings.recipe.delayed()
