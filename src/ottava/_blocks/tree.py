"""Takes nested records of tensors apart, and puts them together again.

A block's inputs, saved tensors and gradients are records with named fields, while autograd and launch replay need flat
lists of tensors. What remains of a record without its tensors is its *structure*. That is hashable, and so it is also
the key under which the block's launches are recorded: no option can be left out of the key by mistake.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

Structure = tuple[Any, ...]  # A record's class, and for each field: `_TENSOR`, a structure, or the field's plain value.
_TENSOR = object()
_PLAIN = frozenset((type(None), bool, int, float, str))


class Saved:
    """The base of the dataclasses that a forward pass saves. Backward may delete a field to free it early."""


class Flat(NamedTuple):
    """A record that has been taken apart. It may stand for that record inside another, which saves doing so again."""

    structure: Structure
    tensors: list[Tensor]


def flatten(record: Any) -> Flat:
    """Returns the structure and the tensors of nested tuples, named tuples and `Saved` dataclasses."""
    tensors: list[Tensor] = []
    return Flat(_structure(record, tensors), tensors)


def _structure(record: Any, tensors: list[Tensor]) -> Structure:
    if type(record) is Flat:
        tensors += record.tensors
        return record.structure
    structure = [type(record)]
    for value in record if isinstance(record, tuple) else vars(record).values():
        if type(value) not in _PLAIN:
            if isinstance(value, tuple | Saved):
                value = _structure(value, tensors)
            elif isinstance(value, Tensor):
                tensors.append(value)
                value = _TENSOR
        structure.append(value)
    return tuple(structure)


def unflatten(structure: Structure, tensors: Iterable[Tensor]) -> Any:
    """Returns the record that has this structure and these tensors."""
    return _record(structure, iter(tensors))


def _record(structure: Structure, tensors: Iterator[Tensor]) -> Any:
    kind, *fields = structure
    values = [next(tensors) if x is _TENSOR else _record(x, tensors) if type(x) is tuple else x for x in fields]
    return kind(*values) if hasattr(kind, "_fields") or issubclass(kind, Saved) else kind(values)


def matching(structure: Structure, other: Any) -> Iterator[Tensor | None]:
    """Yields, for each tensor in a structure, what `other` has under the same names, or None if it has nothing there.

    This takes a block's gradients, which need only the fields that have one, to the order of its inputs.
    """
    kind, *fields = structure
    for index, field in enumerate(fields):
        if field is _TENSOR or type(field) is tuple:
            if hasattr(kind, "_fields"):
                value = getattr(other, kind._fields[index], None)
            else:
                value = other[index] if other else None
            yield from matching(field, value) if type(field) is tuple else (value,)
