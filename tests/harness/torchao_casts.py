"""Records torchao's MXFP8 and NVFP4 casts of awkward matrices: `python -m harness.torchao_casts`, with torchao 0.18."""

import safetensors.torch
import torch

from harness import DATA

FILE = DATA / "torchao_casts.safetensors"


def matrices():
    """Both have 133 rows and 5 blocks of 32, so their scales need padding both ways."""
    torch.manual_seed(0)
    wide = torch.randn(133, 160) * torch.logspace(-30, 30, 133)[:, None] * torch.logspace(-3, 0, 160)
    wide[0], wide[1, :32], wide[2, 3], wide[3, 40], wide[4, :32] = 0, 448, torch.nan, torch.inf, 2.0**-130
    # Its largest value makes the tensor's scale a power of two, so both orders of the arithmetic are exact.
    narrow = torch.randn(133, 160) * torch.logspace(-1.5, 1, 133)[:, None]
    narrow[0, 0], narrow[1, :16], narrow[2, 3] = 2688 / 32, 0, torch.nan
    narrow[3, :16] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2)
    return wide.bfloat16(), narrow.bfloat16()


if __name__ == "__main__":
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor, utils

    found = dict(zip(("wide", "narrow"), matrices(), strict=True))
    casts = {
        name: mx_tensor.to_mx(found["wide"], dtype, 32, mx_tensor.ScaleCalculationMode.RCEIL)
        for name, dtype in (("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2))
    }
    casts["e2m1"] = nvfp4_tensor.nvfp4_quantize(found["narrow"], 16, torch.tensor(1 / 32))
    for name, (scales, data) in casts.items():
        scales = scales.view(torch.uint8).view(133, -1)
        found |= {name: data.view(torch.uint8), f"{name} scales": scales, f"{name} swizzled": utils.to_blocked(scales)}
    safetensors.torch.save_file({name: x.contiguous().clone() for name, x in found.items()}, FILE)
