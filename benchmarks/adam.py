"""A step of `FusedAdam` beside PyTorch's fused AdamW, over the parameters of eight layers of width 2048."""

import torch
from timing import BF16, race

from ottava.optimizers import FusedAdam

SHAPES = [(2048,), (4096, 2048), (2048, 2048), (2048,), (12288, 2048), (2048, 6144)] * 8
FP32, NARROW = torch.float32, {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
FP8 = {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.uint8}
# The optimizer, the dtype of the parameters and their gradients, and the options.
RIVALS = {
    "PyTorch, FP32": (torch.optim.AdamW, FP32, {"fused": True}),
    "Ottava, FP32": (FusedAdam, FP32, {}),
    "PyTorch, BF16": (torch.optim.AdamW, BF16, {"fused": True}),
    "Ottava, BF16": (FusedAdam, BF16, NARROW),
    "Ottava, master weights": (FusedAdam, BF16, {"master_weights": True}),
    "Ottava, remainders": (FusedAdam, BF16, {"master_weights": True, "store_param_remainders": True}),
    "Ottava, master weights, FP8 moments": (FusedAdam, BF16, {"master_weights": True} | FP8),
}


def step_for(optimizer, dtype, options):
    parameters = [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device="cuda")) for shape in SHAPES]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return optimizer(parameters, lr=1e-4, weight_decay=0.1, **options).step


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for name, time in race({name: step_for(*rival) for name, rival in RIVALS.items()}, round_ms=100).items():
        print(f"{name}: {time:.2f} ms")
