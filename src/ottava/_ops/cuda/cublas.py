"""GEMMs through PyTorch's cuBLAS bindings."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core import tensors
from ottava._core.formats import BLOCK, BLOCK_1D, E4M3
from ottava._core.operands import Operand
from ottava._core.sizes import aligned
from ottava._core.torch_internals import no_autocast, scaled_mm
from ottava._ops import admission
from ottava._runtime import hardware, trials
from ottava._runtime.replay.recording import one_step


def takes_bias(a: Operand, dtype: torch.dtype) -> bool:
    """Returns whether cuBLAS can add a bias to a product of `a` in this `dtype`."""
    return a.scales is None or dtype != torch.float32


def product(a: Operand, b: Operand, dtype: torch.dtype, promote: bool, bias: Tensor | None = None) -> Tensor:
    """Returns `a @ b.T + bias`. With `promote`, partial sums of FP8 products are promoted to FP32."""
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
    if not a.per_row:
        return scaled_mm(a.data, b.data.t(), a.scales[:1], b.scales[:1], bias, dtype, not promote)
    if dtype == torch.bfloat16:  # The only type in which every chip has a product with a scale per row.
        b_scales = b.scales[:1].expand(1, len(b.data)).clone(memory_format=torch.contiguous_format)
        return scaled_mm(a.data, b.data.t(), a.scales[:, None], b_scales, bias, dtype, not promote)
    y = scaled_mm(a.data, b.data.t(), torch.ones_like(b.scales[:1]), b.scales[:1], None, torch.float32, not promote)
    return (y * a.scales[:, None] if bias is None else torch.addcmul(bias, y, a.scales[:, None])).to(dtype)


def _block_scaled(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    assert a.scales is not None
    assert b.scales is not None
    tokens, depth = a.data.shape
    width = len(b.data)
    if b.block == BLOCK_1D:
        b_scales = b.scales
    elif b.scales.shape[1] % 4 == 0:
        b_scales = b.scales.t()
    else:  # cuBLAS pads each row of 128x128 scales to a multiple of 4, which PyTorch forbids. 1x128 needs none.
        b_scales = b.scales.t().repeat_interleave(BLOCK, 1)[:, :width].contiguous()
    data = a.data.as_strided((aligned(tokens), depth), (depth, 1))
    return scaled_mm(data, b.data.t(), a.scales.t(), b_scales, bias, dtype, False)[:tokens]


def can_add_product(a: Operand, b: Operand, total: Tensor) -> bool:
    """Returns whether `add_product` takes these operands and this contiguous matrix."""
    if a.format is None or b.format is None:
        return a.data.dtype == b.data.dtype and total.dtype in (a.data.dtype, torch.float32)
    by_block = all(x.block == BLOCK_1D and x.data.dtype == E4M3 for x in (a, b))  # PyTorch refuses blocks of E5M2.
    has_scales = by_block or (a.format.per_tensor and b.format.per_tensor)
    is_writable = total.itemsize in (2, 4) and admission.is_aligned(total)
    fits = has_scales and is_writable and not a.is_microscaled
    return fits and trials.may_run("main_grad") and hardware.adds_fp8_products(total.device)


def add_product(a: Operand, b: Operand, total: Tensor, overwrite: bool, promote: bool) -> None:
    """Adds `a @ b.T` to `total`, or writes it over that, in the GEMM's own epilogue."""
    beta, matrices = 0 if overwrite else 1, (total, a.data, b.data.t())
    if a.scales is None or b.scales is None:
        with no_autocast():
            one_step(partial(tensors.add_product, beta=beta), *matrices)
    elif a.block:
        step = partial(_scaled_addmm, F.ScalingType.BlockWise1x128, beta, False)
        one_step(step, *matrices, a.scales.t(), b.scales.t())
    else:
        step = partial(_scaled_addmm, F.ScalingType.TensorWise, beta, not promote)
        one_step(step, *matrices, a.scales[:1], b.scales[:1])


def _scaled_addmm(
    kind: F.ScalingType, beta: int, fast: bool, total: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor
) -> None:
    F.scaled_addmm_(total, a, b, a_scales, kind, b_scales, kind, use_fast_accum=fast, beta=beta)
