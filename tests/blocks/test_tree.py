"""Records of tensors are taken apart, put together, and matched by name."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ottava._blocks.tree import Saved, flatten, matching, unflatten


class Pair(NamedTuple):
    first: object
    second: object


class Second(NamedTuple):
    second: object


@dataclass
class Kept(Saved):
    pair: Pair
    shape: torch.Size


A, B, C = torch.zeros(3, 1)


def test_a_record_comes_back_with_other_tensors():
    structure, tensors = flatten(Kept(Pair((A, None, B), "text"), torch.Size([2, 3])))
    assert [id(x) for x in tensors] == [id(A), id(B)]
    again = unflatten(structure, [1, 2])
    assert again == Kept(Pair((1, None, 2), "text"), torch.Size([2, 3]))
    assert type(again.shape) is torch.Size


def test_the_structure_holds_every_plain_value_and_no_tensor():
    keys = [flatten(record).structure for record in (Pair(A, 1), Pair(B, 1), Pair(A, 2), Pair(A, None), (A, 1))]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3, 4]
    assert flatten(Pair(flatten(Pair(A, 1)), B)).structure == flatten(Pair(Pair(A, 1), B)).structure


def test_gradients_are_matched_to_inputs_by_name():
    structure = flatten(Pair(A, Pair(B, (C, A)))).structure
    assert list(matching(structure, Second(Second(("c", "a"))))) == [None, None, "c", "a"]
    assert list(matching(structure, Pair("a", None))) == ["a", None, None, None]
