"""GEMMs through PyTorch's cuBLAS bindings."""

import torch
from torch import Tensor

from ottava._ops import admission
from ottava._records import BLOCK, Matrix, aligned
from ottava._torch_internals import no_autocast, scaled_mm


def takes_bias(a: Matrix, dtype: torch.dtype) -> bool:
    return a.scales is None or dtype != torch.float32


def product(a: Matrix, b: Matrix, dtype: torch.dtype, promote: bool, bias: Tensor | None = None) -> Tensor:
    if bias is not None:
        bias = admission.aligned(bias.to(dtype))
    if a.scales is None or b.scales is None:
        with no_autocast():
            if bias is not None:
                return torch.addmm(bias, a.data, b.data.t())
            if dtype == torch.float32 != a.data.dtype:
                return torch.mm(a.data, b.data.t(), out_dtype=dtype)
            return torch.mm(a.data, b.data.t()).to(dtype)
    if a.block:
        return _block_scaled(a, b, dtype, bias)
    return scaled_mm(a.data, b.data.t(), a.scales[:1], b.scales[:1], bias, dtype, not promote)


def _block_scaled(a: Matrix, b: Matrix, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    assert a.scales is not None
    assert b.scales is not None
    tokens, depth = a.data.shape
    width = len(b.data)
    if b.block == 1:
        b_scales = b.scales
    elif b.scales.shape[1] % 4 == 0:
        b_scales = b.scales.t()
    else:  # cuBLAS pads each row of square scales to a multiple of 4 and PyTorch forbids that. Strips need no padding.
        b_scales = b.scales.t().repeat_interleave(BLOCK, 1)[:, :width].contiguous()
    data = a.data.as_strided((aligned(tokens), depth), (depth, 1))
    return scaled_mm(data, b.data.t(), a.scales.t(), b_scales, bias, dtype, False)[:tokens]
