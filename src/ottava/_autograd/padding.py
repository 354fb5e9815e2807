"""FP8 GEMMs need widths that are multiples of 16. Other widths are padded with zeros, outside the fused blocks."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import _device
from ottava._records import ALIGNMENT
from ottava._scaling.plan import Plan
from ottava._torch_internals import no_autocast


def suits_fp8(*widths: int) -> bool:
    return not math.gcd(*widths) % ALIGNMENT


def needs_padding(plan: Plan, x: Tensor, *widths: int) -> bool:
    if plan.gemms[0].input is None or suits_fp8(*widths):
        return False
    if x.is_cuda:
        sizes = " x ".join(map(str, widths))
        _device.warn_once(
            f"A layer of {sizes} is padded to multiples of {ALIGNMENT} on every FP8 call, which is slower."
        )
    return True


def padded(x: Tensor, dims: int = 1) -> Tensor:
    """Pad the last `dims` dimensions."""
    return F.pad(x, [side for size in x.shape[: -dims - 1 : -1] for side in (0, -size % ALIGNMENT)])


def joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    with no_autocast():  # On a CPU it refuses to join tensors of the other 16-bit type.
        return torch.cat(list(parts))
