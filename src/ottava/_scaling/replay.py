"""Let a forward that is recomputed during backward find the settings and scales of its original.

Activation checkpointing says nothing when it recomputes. But the autograd node that is running has a number, and
each outermost region knows the numbers of the nodes that were made in it.
"""

from collections import deque
from typing import NamedTuple

from torch import Tensor

from ottava import _device
from ottava._scaling.region import Settings, Span

_REMEMBERED = 128


class Call(NamedTuple):
    span: Span
    settings: Settings
    in_hand: frozenset[int]  # The forward slots that took their scale from the tensor.
    unrecorded: tuple[Tensor, ...] | None  # The scales, if the call recorded no amax and leaves that to its recompute.
    reentrant: bool = False  # Whether it ran in an autograd function, where a `no_grad` around it did not show.


class CallLog:
    """A module's latest calls. One entry stands for all those in a row with the same region and settings."""

    def __init__(self) -> None:
        self._calls: deque[Call] = deque()
        self._forgotten_until = 0
        self._displaced: deque[Call] = deque(maxlen=_REMEMBERED)  # Another thread's, which may yet be recomputed.

    def add(self, call: Call) -> None:
        calls = self._calls
        if calls and calls[-1].span is call.span:
            if calls[-1].settings == call.settings:
                return
        elif calls and call.span.start < (calls[-1].span.end or 0):  # Each thread numbers its nodes from zero.
            self._displaced.extend(earlier for earlier in calls if not earlier.span.was_recomputed)
            calls.clear()
            self._forgotten_until = 0
        if len(calls) == _REMEMBERED:
            self._forgotten_until = calls.popleft().span.end or 0
        calls.append(call)

    def around(self, node: int) -> Call | None:
        """The original of a recompute that enters no region itself. None means that it ran outside every region."""
        found = self._with_node(node)
        if any(call.settings != found[0].settings for call in found):
            raise RuntimeError(
                "A checkpointed module ran with different precisions inside one outermost autocast, so its recompute "
                "cannot tell which to use. Enter autocast inside the checkpointed function."
            )
        if not found and node < self._forgotten_until:
            raise RuntimeError(f"A checkpointed module has run in more than {_REMEMBERED} regions since this forward.")
        return found[0] if found else None

    def beside(self, node: int, settings: Settings) -> Call | None:
        """The original of a recompute that enters its region again."""
        if found := [call for call in self._with_node(node) if call.settings == settings]:
            return found[-1]
        calls = [call for call in self._calls if call.settings == settings]
        later = [call for call in calls if call.span.start > node]
        earlier = calls[: len(calls) - len(later)]
        # A reentrant checkpoint's node is made before its function runs. Any other that asks for a recompute, after.
        if later and later[0].unrecorded is not None:
            return later[0]
        return earlier[-1] if earlier else None

    def _with_node(self, node: int) -> list[Call]:
        """The calls in the region that made this node."""
        found, others = ([call for call in calls if call.span.made(node)] for calls in (self._calls, self._displaced))
        if found and any(call.settings != found[0].settings or _has_scales(call) for call in others):
            _device.warn_once(
                "A checkpointed module has run with gradients in several threads, and its recompute cannot tell their "
                "calls apart. It takes the precision and scales of the latest. Run its forward passes in one thread."
            )
        return found or [call for call in others if call.span is others[-1].span]


def _has_scales(call: Call) -> bool:
    return call.settings.recipe is not None and call.settings.recipe.delayed()
