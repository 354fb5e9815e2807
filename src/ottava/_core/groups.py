"""The layout in which the rows of many groups, such as the tokens of each expert, share one matrix.

Rows are sorted by group, and each group is padded with rows of zeros to a multiple of `GROUP_ROWS`. So a tile, or a
scaling block, belongs to one group, and a sum over a group's rows takes whole steps of a GEMM. The matrix is sized for
the worst case, and the counts stay on the device. The rows after the last group are never written, and reach no result.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core.formats import BLOCK
from ottava._core.sizes import ceil_div

GROUP_ROWS = BLOCK


class Runs(NamedTuple):
    """The choices that tokens have made, sorted into a run for each group. Any after the last run name no group."""

    counts: Tensor  # The length of each run. Those that are negative, or that overrun the choices, are clamped.
    order: Tensor | None  # The permutation that sorts the flattened choices, or None if they came sorted.
    shape: tuple[int, int]  # The number of tokens, and of choices for each token.
    height: int  # The rows of the grouped matrix.
    alignment: int = GROUP_ROWS  # Each group is padded to a multiple of this. The GEMMs take only the default.

    @staticmethod
    def of_choices(chosen: Tensor, count: int) -> "Runs":
        """Returns the runs for the groups `[tokens, choices]` that tokens have chosen. The host does not wait."""
        key_type = torch.int16 if count < 2**15 - 1 else torch.int32  # A radix sort takes a pass for each byte.
        keys, order = group_or_none(chosen, count).to(key_type).flatten().sort(stable=True)
        firsts = torch.searchsorted(keys, torch.arange(count + 1, dtype=key_type, device=keys.device))
        return Runs(firsts.diff(), order, (len(chosen), chosen.shape[1]), _most_rows(len(keys), count))

    @staticmethod
    def of_counts(counts: Tensor, tokens: int) -> "Runs":
        """Returns the runs of tokens that are sorted by group already."""
        return Runs(counts, None, (tokens, 1), _most_rows(tokens, len(counts)))


class Groups(NamedTuple):
    """Where each choice of a group by a token lies in a grouped matrix. All tensors are int32."""

    counts: Tensor  # `[groups]`: the rows of each group, without its padding.
    largest_first: Tensor  # `[groups]`: the groups, from the one with the most rows to the one with the fewest.
    starts: Tensor  # `[groups + 1]`: the first row of each group, and the end of the last.
    firsts: Tensor  # `[groups + 1]`: where each group's run starts in the sorted choices, and where the last ends.
    owners: Tensor  # The group of each `Runs.alignment` rows. After the last group, it is the number of groups.
    sources: Tensor  # For each row, the index of its choice in the flattened `places`, or -1 if it has none.
    places: Tensor  # `[tokens, choices]`: the row of each choice, or -1 if it names no group.

    @property
    def num_groups(self) -> int:
        return self.counts.shape[0]

    @property
    def height(self) -> int:
        """The rows of the grouped matrix."""
        return self.sources.shape[0]

    def row_owners(self) -> Tensor:
        """Returns the group of each row in int64. After the last group, that is the number of groups."""
        return self.owners.long().repeat_interleave(GROUP_ROWS)

    def totals(self, partials: Tensor) -> Tensor:
        """Returns the sums `[groups, width]` of each group's rows, given the partial sums of each tile of rows."""
        offsets = self.starts // (self.height // len(partials))
        return torch.segment_reduce(partials, "sum", offsets=offsets, unsafe=True, initial=0.0)


def _most_rows(choices: int, count: int) -> int:
    """Returns the most rows that this many choices of `count` groups can take, with their padding."""
    return max(1, (choices + min(count, choices) * (GROUP_ROWS - 1)) // GROUP_ROWS) * GROUP_ROWS


def group_or_none(chosen: Tensor, count: int) -> Tensor:
    """Returns the chosen groups in int64, with `count` in place of any index that is out of range."""
    return chosen.long().clamp(-1, count) % (count + 1)


def padded_height(rows: int) -> int:
    """Returns the rows that a group of this many takes, with its padding."""
    return ceil_div(rows, GROUP_ROWS) * GROUP_ROWS


def taken(values: Tensor, indices: Tensor) -> Tensor:
    """Returns `values[indices]`, with zeros where an index is out of range."""
    is_valid = (indices >= 0) & (indices < len(values))
    return F.pad(values, (0, 0) * (values.ndim - 1) + (0, 1))[indices.long().where(is_valid, len(values))]
