"""The layout in which the rows of many groups, such as the tokens of each expert, share one matrix.

Rows are sorted by group, and each group is padded with rows of zeros to a multiple of `GROUP_ROWS`. So a tile, or a
scaling block, belongs to one group, and a sum over a group's rows takes whole steps of a GEMM. The matrix is sized for
the worst case, and the counts stay on the device. The rows after the last group are never written, and reach no result.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core.formats import BLOCK
from ottava._core.sizes import ceil_div

GROUP_ROWS = BLOCK


class Groups(NamedTuple):
    """Where each choice of a group by a token lies in a grouped matrix. All tensors are int32."""

    counts: Tensor  # `[groups]`: the rows of each group, without its padding.
    starts: Tensor  # `[groups + 1]`: the first row of each group, and the end of the last.
    owners: Tensor  # The group of each `GROUP_ROWS` rows. After the last group, it is the number of groups.
    sources: Tensor  # For each row, the index of its choice in the flattened `places`, or -1 if it has none.
    places: Tensor  # `[tokens, choices]`: the row of each choice, or -1 if it names no group.

    @staticmethod
    def of_choices(chosen: Tensor, count: int) -> "Groups":
        """Returns the layout for the groups `[tokens, choices]` that tokens have chosen. The host does not wait."""
        keys, order = group_or_none(chosen.flatten(), count).int().sort(stable=True)
        firsts = torch.searchsorted(keys, torch.arange(count + 1, dtype=keys.dtype, device=keys.device))
        return _laid_out(keys, firsts, lambda rows: rows.scatter(0, order, rows).view(chosen.shape))

    @staticmethod
    def of_counts(counts: Tensor, tokens: int) -> "Groups":
        """Returns the layout for tokens that are sorted by group already. Any after the last group belong to none."""
        firsts = F.pad(counts.clamp(0, tokens).cumsum(0).clamp(max=tokens), (1, 0))
        return _laid_out(_span_of_each(firsts, tokens), firsts, lambda rows: rows[:, None])

    @property
    def num_groups(self) -> int:
        return len(self.counts)

    @property
    def height(self) -> int:
        """The rows of the grouped matrix."""
        return len(self.sources)

    def row_owners(self) -> Tensor:
        """Returns the group of each row in int64. After the last group, that is the number of groups."""
        return self.owners.long().repeat_interleave(GROUP_ROWS)

    def totals(self, partials: Tensor) -> Tensor:
        """Returns the sums `[groups, width]` of each group's rows, given those of equal runs of rows."""
        offsets = self.starts // (self.height // len(partials))
        return torch.segment_reduce(partials, "sum", offsets=offsets, unsafe=True, initial=0.0)


def _laid_out(keys: Tensor, firsts: Tensor, unsorted: Callable[[Tensor], Tensor]) -> Groups:
    """Returns the layout for choices whose groups are the sorted `keys`, among which each group begins at its `firsts`.

    `unsorted` takes a value for each of the keys to the place of its choice.
    """
    counts, choices = firsts.diff(), len(keys)
    height = max(1, (choices + min(len(counts), choices) * (GROUP_ROWS - 1)) // GROUP_ROWS) * GROUP_ROWS
    starts = F.pad(((counts + (GROUP_ROWS - 1)) & -GROUP_ROWS).cumsum(0), (1, 0))
    rows = (torch.arange(choices, device=keys.device) + (starts - firsts)[keys]).where(keys < len(counts), -1)
    places = unsorted(rows).int()
    owners = _span_of_each(starts, height, GROUP_ROWS)
    return Groups(counts.int(), starts.int(), owners.int(), inverted(places, height), places)


def _span_of_each(bounds: Tensor, rows: int, step: int = 1) -> Tensor:
    """Returns between which two of the `bounds` every `step`-th row lies. The first bound is zero."""
    return torch.searchsorted(bounds[1:], torch.arange(0, rows, step, device=bounds.device), right=True)


def group_or_none(chosen: Tensor, count: int) -> Tensor:
    """Returns the chosen groups in int64, with `count` in place of any index that is out of range."""
    return chosen.long().where(chosen >= 0, count).clamp(max=count)


def padded_height(rows: int) -> int:
    """Returns the rows that a group of this many takes, with its padding."""
    return ceil_div(rows, GROUP_ROWS) * GROUP_ROWS


def run_of_each(lengths: Tensor, rows: int) -> Tensor:
    """Returns the run that each row is in, for runs of these lengths. After the last, that is the number of runs."""
    return _span_of_each(F.pad(lengths.clamp(min=0).cumsum(0), (1, 0)), rows)


def inverted(places: Tensor, height: int) -> Tensor:
    """Returns, for each of `height` rows, the index in the flattened `places` that names it, or -1 if none does."""
    flat = places.flatten().long()
    indices = torch.arange(len(flat), dtype=torch.int32, device=flat.device)
    targets = flat.where((flat >= 0) & (flat < height), height)
    return indices.new_full((height + 1,), -1).scatter(0, targets, indices)[:height]


def taken(values: Tensor, indices: Tensor) -> Tensor:
    """Returns `values[indices]`, with zeros where an index is out of range."""
    is_valid = (indices >= 0) & (indices < len(values))
    return F.pad(values, (0, 0) * (values.ndim - 1) + (0, 1))[indices.long().where(is_valid, len(values))]
