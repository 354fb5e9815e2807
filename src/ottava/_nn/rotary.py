"""The rotary position embedding's angles."""

import torch
from torch import Tensor, nn

from ottava import _device
from ottava._records import Rotary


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
        exponents = torch.arange(0, channels, 2, dtype=torch.float32, device=_device.default_device()) / channels
        self.register_buffer("inv_freq", 1.0 / rotary_base**exponents)

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        factor, pretrained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and pretrained is not None:
            positions /= max(factor, max_seq_len / pretrained)
        angles = positions[:, None] * self.inv_freq.float()
        return (angles.repeat_interleave(2, 1) if self.interleaved else angles.repeat(1, 2))[:, None, None, :]


Angles = Tensor | tuple[Tensor, Tensor] | None


def checked_rotary(angles: Angles, interleaved: bool, sequence: int, dim: int, device: torch.device) -> Rotary | None:
    """`rotary_pos_emb`, cut to this sequence."""

    def table(given: Tensor) -> Tensor:
        shape = list(given.shape)
        if len(shape) != 4 or shape[0] < sequence or shape[1:3] != [1, 1] or shape[3] % 2 or not 0 < shape[3] <= dim:
            raise ValueError(
                f"rotary_pos_emb must be [{sequence} or more, 1, 1, an even number up to {dim}], not {shape}"
            )
        if given.device != device:
            raise RuntimeError(f"The input is on {device}, but rotary_pos_emb is on {given.device}")
        return given[:sequence, 0, 0].float().contiguous()

    if angles is None:
        return None
    query, key = (table(angles),) * 2 if isinstance(angles, Tensor) else map(table, angles)
    if query.shape != key.shape:
        raise ValueError("The angles for queries and for keys must rotate the same number of channels")
    return Rotary(query, key, bool(interleaved))
