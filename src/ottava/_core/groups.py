"""The layout in which the rows of many groups, such as the tokens of each expert, share one matrix.

Rows are sorted by group, and each group is padded with rows of zeros to a multiple of `GROUP_ROWS`. So a tile, or a
scaling block, belongs to one group, and a sum over a group's rows takes whole steps of a GEMM. The matrix is sized for
the worst case, and the counts stay on the device. The rows after the last group are never written or read.
"""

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
        flat, device = chosen.flatten(), chosen.device
        height = max(1, (len(flat) + min(count, len(flat)) * (GROUP_ROWS - 1)) // GROUP_ROWS) * GROUP_ROWS
        keys, order = flat.long().where(flat >= 0, count).clamp(max=count).int().sort(stable=True)
        firsts = torch.searchsorted(keys, torch.arange(count + 1, dtype=keys.dtype, device=device))
        counts = firsts.diff()
        starts = F.pad((-(-counts // GROUP_ROWS) * GROUP_ROWS).cumsum(0), (1, 0))
        rows = (torch.arange(len(flat), device=device) + (starts - firsts)[keys]).where(keys < count, -1)
        owners = torch.searchsorted(starts, torch.arange(0, height, GROUP_ROWS, device=device), right=True) - 1
        places = rows.scatter(0, order, rows).view(chosen.shape).int()
        return Groups(counts.int(), starts.int(), owners.int(), inverted(places, height), places)

    @staticmethod
    def of_counts(counts: Tensor, tokens: int) -> "Groups":
        """Returns the layout for tokens that are sorted by group already. Any after the last group belong to none."""
        return Groups.of_choices(run_of_each(counts, tokens)[:, None], len(counts))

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


def padded_height(rows: int) -> int:
    """Returns the rows that a group of this many takes, with its padding."""
    return ceil_div(rows, GROUP_ROWS) * GROUP_ROWS


def run_of_each(lengths: Tensor, rows: int) -> Tensor:
    """Returns the run that each row is in, for runs of these lengths. After the last, that is the number of runs."""
    ends = lengths.clamp(min=0).cumsum(0)
    return torch.searchsorted(ends, torch.arange(rows, device=lengths.device), right=True)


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
