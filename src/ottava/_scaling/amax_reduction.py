"""Gives every rank the same delayed scales, with one all-reduce of amaxes at the end of each training region.

Ranks may have run different modules, so the buffer has one size everywhere and a place for every module, which follows
from the order in which they are made. Gradient amaxes wait in row 0 until the next region ends, which is still before
they are needed.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.torch_internals import maximum_in_place
from ottava._runtime import hardware
from ottava._scaling.scales import PendingUpdate, Scales
from ottava.recipe import DelayedScaling, Recipe

# The slots of all modules lie end to end, and wrap round at this many. Modules that then share a place may get each
# other's amax, which costs range but never overflows.
_PLACES = 2**15
_MOST_EXACT = 2**23  # FP32 holds every integer up to here.


class Member(Protocol):
    def scales_to_share(self, length: int, device: torch.device) -> Sequence[Scales]: ...


_members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()  # By their first slot's number.
_next_slot, _lock = 0, threading.Lock()
_compared: set[int] = set()  # The groups in which this rank has compared its count of slots with the others'.


def enroll(member: Member, slots: int) -> None:
    """Gives a module a place for this many slots, forward and backward together."""
    global _next_slot
    if slots > _PLACES:
        raise ValueError(f"A module may have at most {_PLACES} delayed scales, not {slots}")
    with _lock:
        if _next_slot % _PLACES + slots > _PLACES:
            _next_slot += -_next_slot % _PLACES
        _members[_next_slot], _next_slot = member, _next_slot + slots


class AmaxReduction(NamedTuple):
    """The reduction of amaxes over one process group."""

    group: Any
    recipe: DelayedScaling
    emulate: bool

    @staticmethod
    def asked_for(recipe: Recipe | None, group: Any, emulate: bool) -> "AmaxReduction | None":
        """Returns the reduction that a region with these arguments needs.

        One rank needs none, unless a group is given.
        """
        if not (isinstance(recipe, DelayedScaling) and recipe.reduce_amax and dist.is_available()):
            return None
        several = dist.is_initialized() and dist.get_world_size(group) > (group is None)
        return AmaxReduction(group, recipe, emulate) if several else None

    def reduce(self, ran: dict[Scales, PendingUpdate]) -> dict[Scales, PendingUpdate]:
        """Takes the largest amax of all ranks in each slot, and returns the updates that are then pending."""
        device, pending = self._buffer_device(ran), dict(ran)
        buffer, rows, places = torch.zeros(_PLACES + 2, dtype=torch.float32, device=device), [], []
        for number, member in list(_members.items()):
            end = number % _PLACES
            for direction, scales in enumerate(member.scales_to_share(self.recipe.amax_history_len, device)):
                start, end = end, end + len(scales.slot_amaxes)
                if scales.shares_with(self.group):
                    rows.append(scales.step_amaxes)
                    places.append(buffer[start:end])
                    usual = PendingUpdate(self.recipe, self.recipe.fp8_format.value[direction], self.emulate)
                    pending.setdefault(scales, scales.deferred or usual)
        _maximum(places, rows)
        is_first = id(self.group) not in _compared and not hardware.is_capturing(device)
        with self._comparing_counts(buffer[_PLACES:]) if is_first else nullcontext():
            dist.all_reduce(buffer, dist.ReduceOp.MAX, self.group)
        _maximum(rows, places)
        return pending

    @contextmanager
    def _comparing_counts(self, room: Tensor) -> Iterator[None]:
        """Warns if the ranks have built different numbers of modules.

        The maximum of `room` over the ranks gives the largest count, and the complement of the smallest.
        """
        count = max(_members, default=0) % _MOST_EXACT
        room.copy_(torch.tensor([count, _MOST_EXACT - count], device="cpu"))
        yield
        _compared.add(id(self.group))
        if sum(room.tolist()) > _MOST_EXACT:
            warn_once(
                "The ranks have built different numbers of FP8 modules, and amaxes are matched by the order of "
                "building. Build a module that only some ranks have last, or the others will get wrong scales."
            )

    def _buffer_device(self, ran: dict[Scales, PendingUpdate]) -> torch.device:
        """Returns the device of the buffer.

        It must be of one kind on every rank, or they would call different backends.
        """
        if "nccl" not in dist.get_backend_config(self.group):
            return torch.device("cpu")
        used = (scales.device for scales in ran if scales.device.type == "cuda")
        return next(used, torch.device("cuda", torch.cuda.current_device()))


def _maximum(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        maximum_in_place(targets, [source.to(target.device) for target, source in zip(targets, sources, strict=True)])
