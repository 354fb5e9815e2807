"""Plans the memory of a recording. To the host an allocation costs as much as a launch, so most tensors share one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._core.sizes import ceil_div, span

_ALIGNMENT = 512  # As PyTorch's allocator gives.


class TensorRef(NamedTuple):
    """A tensor that a run was given, made or viewed.

    Its number, in order of appearance, is its *slot*, which has nothing to do with a `Slot` of delayed scaling.
    """

    shape: tuple[int, ...]  # Not a `torch.Size`, which PyTorch takes longer to parse.
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int  # From its first element to its last.
    base: int | None = None  # A view lies in this other slot, so many bytes in.
    offset: int = 0

    @staticmethod
    def like(tensor: Tensor) -> "TensorRef":
        return TensorRef(tuple(tensor.shape), tensor.stride(), tensor.dtype, span(tensor) * tensor.itemsize)

    def place(self, number: int, offset: int = 0) -> tuple[int, int]:
        """Returns the slot that has the memory of what lies at `offset` in this one, and the bytes into that."""
        return number if self.base is None else self.base, self.offset + offset


def homes(slots: Sequence[TensorRef], wanted: Sequence[int | None]) -> set[int]:
    """Returns the slots that have the memory of the `wanted` ones."""
    return {slots[number].place(number)[0] for number in wanted if number is not None}


class Views:
    """Rebuilds the `wanted` tensors as views of the allocations that hold them.

    `find` gives an allocation's index in the list that is passed to `of`. An instance is hashed by its identity.
    """

    def __init__(
        self, slots: Sequence[TensorRef], wanted: Sequence[int | None], find: Callable[[int], int] = int
    ) -> None:
        self._wanted: list[Any] = []
        for number in wanted:
            if number is not None and (base := slots[number].base) is not None:
                self._wanted.append(slots[number]._replace(base=find(base)))
            else:
                self._wanted.append(None if number is None else find(number))

    def of(self, tensors: Any) -> list[Any]:
        return [
            item if item is None else _view(item, tensors) if type(item) is TensorRef else tensors[item]
            for item in self._wanted
        ]


def _view(slot: TensorRef, tensors: Any) -> Tensor:
    whole = tensors[slot.base]
    whole = whole if whole.dtype is slot.dtype else whole.view(slot.dtype)
    return whole.as_strided(slot.shape, slot.strides, whole.storage_offset() + slot.offset // slot.dtype.itemsize)


def plan_memory(
    slots: Sequence[Any],
    allocated: Sequence[int],
    uses: Mapping[int, range],
    separate: Sequence[Any],
    bundled: Sequence[int | None],
    zeroed: Sequence[int],
) -> tuple[list[Any], list[int]]:
    """Returns the slots with most allocations turned into views of three new ones, and the slots that are allocated.

    The `separate` slots keep memory of their own. One new slot holds those that are `zeroed`, so that one launch clears
    them all, and one holds those that are `bundled`. The third holds the rest, where two tensors may overlap if the
    steps that use them do not.
    """
    slots, allocated = list(slots), list(allocated)
    for number in separate:  # A view of a whole allocation can be that allocation.
        if number is None or (view := slots[number]).base not in allocated or view.base in separate:
            continue
        whole = slots[view.base]
        if (view.dtype, view.nbytes, math.prod(view.shape)) == (whole.dtype, whole.nbytes, math.prod(whole.shape)):
            _move(slots, view.base, number, 0)
            slots[number], allocated[allocated.index(view.base)] = view._replace(base=None), number
    alone, kept, cleared = homes(slots, separate), homes(slots, bundled), homes(slots, zeroed)
    remaining = [n for n in allocated if n in alone]
    zeros = {n: range(1) for n in allocated if n in cleared - alone}
    bundle = {n: range(1) for n in allocated if n in kept - cleared - alone}
    scratch = {n: uses[n] for n in allocated if n in uses and n not in kept | cleared | alone}
    for lives in filter(None, (zeros, bundle, scratch)):
        rooms = _packed({n: slots[n].nbytes for n in lives}, lives)
        size, home = max(room.stop for room in rooms.values()), len(slots)
        for number, room in rooms.items():
            _move(slots, number, home, room.start)
        slots.append(TensorRef((size,), (1,), torch.uint8, size))
        remaining.append(home)
    return slots, remaining


def _move(slots: list[Any], old: int, new: int, offset: int) -> None:
    """Puts a slot that had memory of its own, and its views, into another."""
    for number, slot in enumerate(slots):
        if slot is not None and slot.place(number)[0] == old:
            slots[number] = slot._replace(base=new, offset=offset + slot.offset)


def _packed(sizes: Mapping[int, int], lives: Mapping[int, range]) -> dict[int, range]:
    """Returns the bytes that each slot takes in one allocation.

    Largest first, each takes the lowest room that is free throughout its life.
    """
    rooms: dict[int, range] = {}
    for number in sorted(sizes, key=lambda number: -sizes[number]):
        life, size, start = lives[number], ceil_div(sizes[number], _ALIGNMENT) * _ALIGNMENT, 0
        taken = [room for other, room in rooms.items() if overlap(lives[other], life)]
        for room in sorted(taken, key=lambda room: room.start):
            if overlap(room, range(start, start + size)):
                start = room.stop
        rooms[number] = range(start, start + size)
    return rooms


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
