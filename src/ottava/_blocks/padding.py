"""FP8 GEMMs need widths that are multiples of 16. Other widths are padded with zeros, outside the fused blocks."""

import math

import torch.nn.functional as F
from torch import Tensor

from ottava._blocks.gemm import Affine
from ottava._core.fallback import warn_once
from ottava._core.sizes import ALIGNMENT
from ottava._core.tensors import joined
from ottava._scaling.plan import Plan
from ottava._weights.weight import PlainWeight, Weight


def suits_fp8(*widths: int) -> bool:
    """Returns whether a GEMM with these widths needs no padding."""
    return not math.gcd(*widths) % ALIGNMENT


def needs_padding(plan: Plan, x: Tensor, weight: Weight) -> bool:
    """Returns whether this call must pad its weight, and on a GPU warns if so."""
    if not plan.is_quantized or suits_fp8(*weight.shape):
        return False
    if x.is_cuda:
        sizes = " x ".join(map(str, weight.shape))
        warn_once(f"A layer of {sizes} is padded to multiples of {ALIGNMENT} on every FP8 call, which is slower.")
    return True


def padded(x: Tensor, dims: int = 1) -> Tensor:
    """Returns `x` with its last `dims` dimensions padded."""
    return F.pad(x, [side for size in x.shape[: -dims - 1 : -1] for side in (0, -size % ALIGNMENT)])


def padded_affine(affine: Affine, sections: int = 1) -> Affine:
    """Returns padded copies of a weight and its bias. Each of the `sections` of their rows is padded on its own."""

    def pad(x: Tensor) -> Tensor:
        return padded(x.unflatten(0, (sections, len(x) // sections)), x.ndim).flatten(0, 1)

    weight, proxy = affine.weight, affine.weight.proxy
    values = weight.values() if proxy is None else weight.values().detach()
    weight = PlainWeight((pad(values),), None if proxy is None else pad(proxy), "temporary")
    return Affine(weight, (pad(joined(affine.bias)),) if affine.bias else ())
