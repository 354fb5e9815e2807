"""The `GroupedOps` that lay out and move rows, in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core.groups import Groups, Runs, taken


def lay_out(runs: Runs) -> Groups:
    choices, device = math.prod(runs.shape), runs.counts.device
    firsts = _bounds(runs.counts.long().clamp(0, choices)).clamp(max=choices)
    counts = firsts.diff()
    starts = _bounds(counts + -counts % runs.alignment)
    rows = _shifted(firsts, starts[:-1], choices)
    places = (rows if runs.order is None else rows.scatter(0, runs.order, rows)).view(runs.shape)
    owners = torch.searchsorted(starts[1:], torch.arange(0, runs.height, runs.alignment, device=device), right=True)
    tables = counts, counts.argsort(descending=True, stable=True), starts, firsts, owners
    return Groups._make([*(table.int() for table in tables), invert(places, runs.height), places])


def reorder(sizes: Tensor, order: Tensor, height: int) -> Tensor:
    sizes = sizes.clamp(0, height)
    return _shifted(_bounds(taken(sizes, order)), taken(_bounds(sizes), order), height)


def invert(places: Tensor, height: int) -> Tensor:
    flat = places.flatten().long()
    indices = torch.arange(len(flat), dtype=torch.int32, device=flat.device)
    targets = flat.where((flat >= 0) & (flat < height), height)
    return indices.new_full((height + 1,), -1).scatter(0, targets, indices)[:height]


def take(x: Tensor, sources: Tensor, choices: int = 1, weights: Tensor | None = None) -> Tensor:
    rows = taken(x, sources // choices)
    return rows if weights is None else (rows * taken(weights.flatten(), sources)[:, None]).to(x.dtype)


def combine(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for choice, place in enumerate(places.unbind(1)):
        row = taken(rows, place)
        if weights is not None:
            row = row * weights[:, choice].where((place >= 0) & (place < len(rows)), 0.0)[:, None]
        total = total + row
    return total.to(rows.dtype)


def row_dots(rows: Tensor, x: Tensor, sources: Tensor, choices: int) -> Tensor:
    return (rows.float() * take(x, sources, choices)).sum(1)


def _bounds(lengths: Tensor) -> Tensor:
    """Returns where each run of these lengths begins, and where the last one ends."""
    return F.pad(lengths.cumsum(0), (1, 0))


def _shifted(bounds: Tensor, starts: Tensor, rows: int) -> Tensor:
    """Returns where each row goes if the runs between `bounds` move to `starts`. After the last run, that is -1."""
    index = torch.arange(rows, device=bounds.device)
    runs = torch.searchsorted(bounds[1:], index, right=True)
    return (index + taken(starts - bounds[:-1], runs)).where(runs < len(starts), -1).clamp(max=2**31 - 1).int()
