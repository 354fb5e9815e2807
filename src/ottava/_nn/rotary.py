"""The rotary position embedding: its angles, and the functions that apply them."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ottava._blocks.attention import rotate
from ottava._core.specs import Rotary
from ottava._core.tensors import require_dense
from ottava._core.torch_internals import not_compiled
from ottava._nn.context_parallel import token_indices
from ottava._nn.layouts import batch_and_tokens, check_tensor, checked_format, heads_first, tokens_first
from ottava._nn.masks import FLOATS, checked_side
from ottava._ops.layouts import angles_at, locate
from ottava._ops.pattern import Side
from ottava._runtime import hardware


class RotaryPositionEmbedding(nn.Module):
    """Makes the FP32 angles `[sequence, 1, 1, channels]` that a layer takes as `rotary_pos_emb`."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base, self.interleaved = rotary_base, interleaved
        channels = int(dim * min(rotary_percent, 1.0))
        exponents = torch.arange(0, channels, 2, dtype=torch.float32, device=hardware.default_device()) / channels
        self.register_buffer("inv_freq", 1.0 / rotary_base**exponents)

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        factor, pretrained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and pretrained is not None:
            positions /= max(factor, max_seq_len / pretrained)
        angles = positions[:, None] * self.inv_freq.float()
        return (angles.repeat_interleave(2, 1) if self.interleaved else angles.repeat(1, 2))[:, None, None, :]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the frequencies, and keeps them in FP32. In BF16, late positions would be off by whole radians."""
        exact = self.inv_freq
        super()._apply(fn, recurse)
        if self.inv_freq.dtype != exact.dtype:
            self.inv_freq = exact.to(self.inv_freq.device)
        return self


@not_compiled
def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotates the leading channels of each head of `t`, in FP32. Sequence `i` starts at `start_positions[i]`, or 0.

    Under context parallelism `t` is one rank's share, while `freqs` and `cu_seqlens` are those of whole sequences.
    """
    if not 0 <= cp_rank < cp_size:
        raise ValueError(f"cp_rank must be from 0 to cp_size - 1, but they are {cp_rank} and {cp_size}")
    batch, tokens = batch_and_tokens("t", t, checked_format("tensor_format", tensor_format), 2)
    tokens *= cp_size
    check_tensor("t", t, t.device, *FLOATS[:3])
    packed = tensor_format == "thd"
    side = checked_side("cu_seqlens", cu_seqlens, None, None, tokens, t.device) if packed else Side()
    if start_positions is not None:
        check_tensor("start_positions", start_positions, t.device, torch.int32, torch.int64)
        sequences = batch if side.cu_seqlens is None else len(side.cu_seqlens) - 1
        if start_positions.ndim != 1 or len(start_positions) < sequences:
            raise ValueError(f"start_positions must be [{sequences} or more], not {list(start_positions.shape)}")
    angles = _table("freqs", freqs, 1 if packed else tokens, t.shape[-1], t.device)
    angles = own_angles(token_angles("freqs", angles, side, batch, tokens, start_positions), side, cp_size, cp_rank)
    return tokens_first(rotate(heads_first(t, tensor_format), angles, bool(interleaved)), tensor_format).contiguous()


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits the last dimension of `qkv` into a group's queries, key and value, and rotates the first two."""
    sizes = list(qkv_split_arg_list)
    if len(sizes) != 3 or min(sizes) < 1 or sum(sizes) != qkv.shape[-1] or sizes[0] % sizes[1]:
        raise ValueError(f"qkv_split_arg_list must share {qkv.shape[-1]} channels among whole heads, not {sizes}")
    query, key, value = qkv.split(sizes, -1)
    query = query.unflatten(-1, (-1, sizes[1])).flatten(-3, -2)
    shared = tensor_format, start_positions, interleaved, True, cu_seqlens, cp_size, cp_rank
    query, key = apply_rotary_pos_emb(query, q_freqs, *shared), apply_rotary_pos_emb(key, k_freqs, *shared)
    return query, key, value.contiguous()


Angles = Tensor | tuple[Tensor, Tensor] | None


def checked_rotary(
    angles: Tensor | tuple[Tensor, Tensor], interleaved: bool, queries: int, keys: int, dim: int, device: torch.device
) -> Rotary:
    """Returns `rotary_pos_emb` as whole tables, which have at least so many positions for `queries` and for `keys`."""
    if isinstance(angles, Tensor):
        table = _table("rotary_pos_emb", angles, max(queries, keys), dim, device)
        return Rotary(table, table, bool(interleaved))
    if not (isinstance(angles, tuple | list) and len(angles) == 2):
        raise TypeError(f"rotary_pos_emb must be a tensor, or one for queries and one for keys, not {angles!r:.80}")
    query, key = (_table("rotary_pos_emb", *pair, dim, device) for pair in zip(angles, (queries, keys), strict=True))
    if query.shape[1] != key.shape[1]:
        raise ValueError("The angles for queries and for keys must rotate the same number of channels")
    return Rotary(query, key, bool(interleaved))


def token_angles(name: str, table: Tensor, side: Side, batch: int, tokens: int, past: Tensor | None) -> Tensor:
    """Returns each token's row of `table`: `[tokens, channels]`, or with a batch dimension if the rows differ."""
    if side.cu_seqlens_padded is None and past is None:
        return table if len(table) == tokens else table[:tokens]
    angles = angles_at(table, locate(side, batch, tokens, table.device), past)
    if angles.is_cpu and angles.isnan().any():
        raise ValueError(f"{name} has angles for {len(table)} positions, and a token lies outside them")
    return angles.squeeze(0)


def own_angles(angles: Tensor, side: Side, cp_size: int, cp_rank: int) -> Tensor:
    """Returns the angles of one context-parallel rank's tokens, given those that `token_angles` gives for all."""
    if cp_size == 1:
        return angles
    return angles[..., token_indices(side.cu_seqlens_padded, angles.shape[-2], cp_size, angles.device)[cp_rank], :]


def _table(name: str, given: Tensor, positions: int, dim: int, device: torch.device) -> Tensor:
    require_dense(name, given)
    shape = list(given.shape)
    if len(shape) != 4 or shape[0] < positions or shape[1:3] != [1, 1] or shape[3] % 2 or not 0 < shape[3] <= dim:
        raise ValueError(f"{name} must be [{positions} or more, 1, 1, an even number up to {dim}], not {shape}")
    if given.device != device:
        raise RuntimeError(f"The input is on {device}, but {name} is on {given.device}")
    return given.flatten(1).float().contiguous()
