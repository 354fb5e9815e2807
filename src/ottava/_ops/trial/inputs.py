"""The inputs of a trial's cases, which are the same on every device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava._core.formats import E4M3, Cast, QuantFormat
from ottava._core.operands import Operand, OutputSpec
from ottava._core.specs import Dropout, Rotary
from ottava._ops import reference

BF16, FP32 = torch.bfloat16, torch.float32
TOKENS, WIDTH, INNER = 131, 272, 256  # The first two leave the last tile part empty.
CURRENT = Cast.to(QuantFormat(E4M3))


class Inputs:
    """A source of inputs on one device. Every instance gives the same numbers, from a generator of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator().manual_seed(0)

    def noise(self, *shape: int, dtype: torch.dtype = BF16) -> Tensor:
        return self._normal(*shape).to(dtype).to(self.device)

    def operand(self, height: int, depth: int, fp8: bool, deviation: float = 1.0) -> Operand:
        values = (self._normal(height, depth) * deviation).to(BF16)
        rows = reference.cast(values, BF16, OutputSpec(CURRENT if fp8 else None)).rowwise
        assert rows is not None
        scales = None if rows.scales is None else rows.scales.to(self.device)
        return rows._replace(data=rows.data.to(self.device), scales=scales)

    def weight(self, height: int, depth: int, fp8: bool) -> Operand:
        return self.operand(height, depth, fp8, depth**-0.5)

    def rotary(self, positions: int, channels: int) -> Rotary:
        query, key = self.noise(2, positions, channels, dtype=FP32)
        return Rotary(query, key, interleaved=False)

    def totals(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def dropout(self) -> Dropout:
        return Dropout(torch.tensor(2**40 + 5, device=self.device), 0.25)

    def delayed(self, fp8: bool) -> Cast | None:
        """Returns a cast with a given scale and an amax slot, or None for high precision."""
        scale, amax = (torch.tensor(value, device=self.device) for value in (13.7, 0.0))
        return CURRENT._replace(scale=scale, amax=amax) if fp8 else None

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)


Case = Callable[[Any, Inputs], Any]
