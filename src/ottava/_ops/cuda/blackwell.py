"""The microscaled GEMM on Blackwell's tensor cores, through PyTorch. This is all that no other chip can run."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core.formats import E2M1, E5M2
from ottava._core.operands import Operand
from ottava._runtime import hardware, trials


def serves(a: Operand, b: Operand) -> bool:
    """Returns whether it can multiply these microscaled operands. PyTorch has no such GEMM for E5M2."""
    has_e5m2 = any(x.format is not None and x.format.dtype == E5M2 for x in (a, b))
    return trials.may_run("Blackwell") and not has_e5m2 and not hardware.microscaled_gemm_problem(a.data.device)


def product(a: Operand, b: Operand, dtype: torch.dtype) -> Tensor:
    """Returns `a @ b.T`."""
    format = a.format
    assert format is not None
    kinds, swizzles = [F.ScalingType.BlockWise1x32], [F.SwizzleType.SWIZZLE_32_4_4]
    if format.dtype == E2M1:
        kinds = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
        swizzles.append(F.SwizzleType.NO_SWIZZLE)

    def scales(x: Operand) -> list[Tensor]:
        assert x.scales is not None
        return [x.scales.view(format.scale_dtype), *([] if x.tensor_scales is None else [x.tensor_scales[:1]])]

    left, right = a.data.view(format.dtype), b.data.view(format.dtype).t()
    return F.scaled_mm(left, right, scales(a), kinds, scales(b), kinds, swizzles, swizzles, output_dtype=dtype)
