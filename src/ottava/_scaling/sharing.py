"""Give every rank the same delayed scales, with one collective at the end of each training region.

Ranks may have run different modules, so the buffer has one size everywhere and a place for every module, which follows
from the order in which they are made. Gradient amaxes wait in row 0 until the next region ends, which is still before
they are needed.
"""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ottava import _device
from ottava._scaling.scales import ANY_GROUP, Due, Scales
from ottava._torch_internals import maximum_in_place
from ottava.recipe import DelayedScaling, Recipe

# Modules that are this far apart share a place, and so may get each other's amax. That costs range, never overflow.
_PLACES = 4096
_SLOTS = 6  # The most that a module has in one direction.
_MOST_EXACT = 2**23  # FP32 holds every integer up to here.


class Member(Protocol):
    def scales_to_share(self, length: int, device: torch.device) -> tuple[Scales, ...]: ...


_numbers = itertools.count()
_members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
_compared: set[int] = set()  # The groups in which this rank has compared its count of modules with the others'.


def enroll(member: Member) -> None:
    _members[next(_numbers)] = member


class Sharing(NamedTuple):
    group: Any
    recipe: DelayedScaling
    emulate: bool

    @staticmethod
    def asked_for(recipe: Recipe | None, group: Any, emulate: bool) -> "Sharing | None":
        """With one rank nothing is shared, unless a group is given."""
        if not (isinstance(recipe, DelayedScaling) and recipe.reduce_amax and dist.is_available()):
            return None
        several = dist.is_initialized() and dist.get_world_size(group) > (group is None)
        return Sharing(group, recipe, emulate) if several else None

    def exchange(self, ran: dict[Scales, Due]) -> dict[Scales, Due]:
        """Take the largest amax of all ranks in each slot. Returns the updates that are then due."""
        device, due = self._home(ran), dict(ran)
        buffer, rows, places = torch.zeros(_PLACES + 1, 2, _SLOTS, dtype=torch.float32, device=device), [], []
        for number, member in list(_members.items()):
            for direction, scales in enumerate(member.scales_to_share(self.recipe.amax_history_len, device)):
                if scales.group is not self.group and scales.group != ANY_GROUP:
                    continue
                rows.append(scales.newest)
                places.append(buffer[number % _PLACES, direction, : len(scales.slot_amaxes)])
                usual = Due(self.recipe, self.recipe.fp8_format.value[direction], self.emulate)
                due.setdefault(scales, scales.waiting or usual)
        _maximum(places, rows)
        is_first = id(self.group) not in _compared and not _device.is_capturing(device)
        with self._comparing_counts(buffer[_PLACES, 0, :2]) if is_first else nullcontext():
            dist.all_reduce(buffer, dist.ReduceOp.MAX, self.group)
        _maximum(rows, places)
        return due

    @contextmanager
    def _comparing_counts(self, room: Tensor) -> Iterator[None]:
        """Taking the maximum over ranks of this `room` gives the largest count, and the complement of the smallest."""
        count = max(_members, default=0) % _MOST_EXACT
        room.copy_(torch.tensor([count, _MOST_EXACT - count], device="cpu"))
        yield
        _compared.add(id(self.group))
        if sum(room.tolist()) > _MOST_EXACT:
            _device.warn_once(
                "The ranks have built different numbers of FP8 modules, and amaxes are matched by the order of "
                "building. Build a module that only some ranks have last, or the others will get wrong scales."
            )

    def _home(self, ran: dict[Scales, Due]) -> torch.device:
        """It must be the same kind on every rank, or they would call different backends."""
        if "nccl" not in dist.get_backend_config(self.group):
            return torch.device("cpu")
        used = (scales.device for scales in ran if scales.device.type == "cuda")
        return next(used, torch.device("cuda", torch.cuda.current_device()))


def _maximum(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        maximum_in_place(targets, [source.to(target.device) for target, source in zip(targets, sources, strict=True)])
