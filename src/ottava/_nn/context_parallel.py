"""Context parallelism: each rank holds a share of every sequence, and attention trades that for a share of the heads.

A sequence is cut into twice as many equal chunks as there are ranks. Rank `r` holds chunk `r`, and then the `r`-th from
the end, as in Transformer Engine. One all-to-all gives each rank whole sequences for some heads, and another brings the
results back. So attention itself runs unchanged, with every mask and option, and each rank keeps only its own share.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.tensors import require_group
from ottava._ops.pattern import Pattern, Side

COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")
_UNEVEN = "Each packed length must be a multiple of twice the number of context-parallel ranks"


class ContextParallel(NamedTuple):
    """The ranks that share each sequence. With several `groups`, a rank's place in the first varies fastest."""

    groups: tuple[Any, ...] = ()
    size: int = 1

    @staticmethod
    def of(group: Any) -> "ContextParallel":
        """Returns the ranks of a `cp_group`, which is None, a process group, or a list of those."""
        groups = () if group is None else tuple(group) if isinstance(group, list | tuple) else (group,)
        for each in groups:
            require_group("cp_group", each)
        sizes = [dist.get_world_size(each) for each in groups]
        if min(sizes, default=1) < 1:
            raise ValueError("This rank must be in cp_group")
        return ContextParallel(groups, math.prod(sizes))

    @property
    def rank(self) -> int:
        """This rank's place among those that share a sequence."""
        return _mixed_radix(self._checked_groups()[::-1])

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Sequence[Tensor]:
        """Returns all tokens of this rank's heads, given `[batch, heads, tokens, dim]` of its own tokens."""
        heads, groups = query.shape[1], key.shape[1]
        copies = self.size // math.gcd(self.size, groups)  # Ranks that share a group's queries each need its keys.
        copies = copies if heads // groups % copies == 0 else heads // groups
        if copies > 1:
            key, value = (x.repeat_interleave(copies, 1) for x in (key, value))
        pairs = (query, pattern.queries), (key, pattern.keys), (value, pattern.keys)
        return [self._whole(self._padded(x, 1), side) for x, side in pairs]

    def to_tokens(self, x: Tensor, side: Side, heads: int) -> Tensor:
        """Returns all `heads` of this rank's tokens, which undoes `to_heads`."""
        x = x.index_select(2, self._order(side, x.shape[2], x.device).argsort())
        for group in self.groups[::-1]:
            x = _Exchange.apply(x.unflatten(2, (dist.get_world_size(group), -1)).movedim(2, 0), group)
            x = x.movedim(0, 1).flatten(1, 2)
        return x[:, :heads]

    def own_heads(self, x: Tensor | None, dim: int) -> Tensor | None:
        """Returns this rank's part of a tensor that has an entry for each head, or one for all, along `dim`."""
        if x is None or self.size == 1 or x.shape[dim] == 1:
            return x
        return self._padded(x, dim).chunk(self.size, dim)[_mixed_radix(self.groups)]

    def own_pattern(self, pattern: Pattern) -> Pattern:
        """Returns the pattern of this rank's heads."""
        by_head = {name: getattr(pattern, name) for name in ("mask", "bias", "slopes")}
        own: dict[str, Any] = {name: self.own_heads(x, 1) for name, x in by_head.items() if x is not None}
        return pattern._replace(**own) if own else pattern

    def all_rows(self, x: Any, queries: int) -> Any:
        """Returns a mask or a bias for all queries, if `x` is one that has a row for each of this rank's `queries`."""
        if not (isinstance(x, Tensor) and x.ndim == 4 and x.shape[2] == queries):
            return x
        copies = x.flatten(0, 1)[:, None].expand(-1, self.size, -1, -1)
        whole = self._whole(copies.view(torch.uint8) if x.dtype == torch.bool else copies, Side())
        return whole.view(*x.shape[:2], -1, x.shape[3]).to(x.dtype)

    def _whole(self, x: Tensor, side: Side) -> Tensor:
        for group in self._checked_groups():
            x = _Exchange.apply(x.unflatten(1, (dist.get_world_size(group), -1)).movedim(1, 0), group)
            x = x.movedim(0, 2).flatten(2, 3)
        return x.index_select(2, self._order(side, x.shape[2], x.device))

    def _order(self, side: Side, tokens: int, device: torch.device) -> Tensor:
        """Returns where each token of the whole sequences lies among those of all ranks, taken rank by rank."""
        return token_indices(side.cu_seqlens_padded, tokens, self.size, device).flatten().argsort()

    def _padded(self, x: Tensor, dim: int) -> Tensor:
        """Returns `x` with heads of zeros along `dim`, so that each rank gets as many."""
        missing = -x.shape[dim] % self.size
        return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing)) if missing else x

    def _checked_groups(self) -> tuple[Any, ...]:
        if self.size > 1 and not self.groups:
            raise RuntimeError("This module was pickled without its cp_group. Call set_context_parallel_group first")
        return self.groups

    def __deepcopy__(self, memo: dict[int, Any]) -> "ContextParallel":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ContextParallel, ((), self.size)  # A group does not outlive its processes.


def token_indices(bounds: Tensor | None, tokens: int, size: int, device: torch.device) -> Tensor:
    """Returns `[ranks, tokens / ranks]`: the index that each token of each rank has among all `tokens`.

    The tokens are one sequence, or packed sequences between these `bounds`. Tokens after the last bound are shared
    out as one more sequence.
    """
    ends = torch.arange(2, device=device) * tokens
    bounds = ends if bounds is None else torch.cat((bounds.long(), ends[1:]))
    lengths = bounds.diff()
    if tokens % (2 * size) or (bounds.is_cpu and (bounds[0] != 0 or (lengths % (2 * size)).any())):
        found = lengths[lengths > 0].tolist() if bounds.is_cpu else [tokens]
        raise ValueError(
            f"With {size} context-parallel ranks, each length must be a multiple of {2 * size}, not {found}"
        )
    if not bounds.is_cpu:
        torch_internals.assert_on_device((bounds[0] == 0) & ~(lengths % (2 * size)).any(), _UNEVEN)
    index, ranks = torch.arange(tokens // size, device=device), torch.arange(size, device=device)[:, None]
    sequence = torch.bucketize(index, bounds[1:-1] // size, right=True)
    start, chunk = bounds[sequence], lengths[sequence] // (2 * size)
    offset = index - start // size
    return (start + offset + chunk * torch.where(offset < chunk, ranks, 2 * size - 2 - ranks)).clamp(0, tokens - 1)


def thd_get_partitioned_indices(cu_seqlens: Tensor, total_tokens: int, world_size: int, rank: int) -> Tensor:
    """Returns the indices of a rank's tokens among packed sequences."""
    return token_indices(cu_seqlens, total_tokens, world_size, cu_seqlens.device)[rank].int()


def _mixed_radix(groups: Sequence[Any]) -> int:
    """Returns the number whose digits are this rank's places in these groups, most significant first."""
    number = 0
    for group in groups:
        number = number * dist.get_world_size(group) + dist.get_rank(group)
    return number


class _Exchange(torch.autograd.Function):
    """Sends `x[i]` to rank `i`, and returns what each rank has sent. It is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, x = group, x.contiguous()
        dist.all_to_all_single(result := torch.empty_like(x), x, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grad, ctx.group), None
