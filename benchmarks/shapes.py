"""One GPT layer at other shapes, in PyTorch's BF16 and under delayed scaling in TE and Ottava: `shapes.py [ROW...]`"""

import contextlib
import gc
import importlib
import sys
from functools import partial
from typing import NamedTuple

import torch
from timing import BF16, peak_mib, race, training_step

from ottava.models import BaselineLayer

LIBRARIES = {
    "TE": ("transformer_engine.pytorch", "transformer_engine.common.recipe"),
    "Ottava": ("ottava", "ottava.recipe"),
}


class Shape(NamedTuple):
    width: int
    batch: int
    sequence: int
    dropout: float = 0.0
    parameters: torch.dtype = BF16  # Under `torch.autocast`, if they are FP32.
    microbatches: int = 1


SHAPES = [
    *(Shape(512, 64, 1024), Shape(1024, 4, 1024), Shape(1024, 16, 1024), Shape(2048, 8, 2048), Shape(8192, 4, 2048)),
    *(Shape(4096, 1, 1000), Shape(4096, 2, 2048), Shape(4096, 7, 1999), Shape(4096, 32, 2048), Shape(4096, 80, 2048)),
    *(Shape(4096, 8, 2048, dropout=0.1), Shape(4096, 8, 2048, parameters=torch.float32)),
    Shape(4096, 2, 2048, microbatches=4),
]


def step_for(rival, shape):
    sizes = shape.width, 4 * shape.width, shape.width // 128
    options = {"hidden_dropout": shape.dropout, "attention_dropout": shape.dropout, "device": "cuda"}
    if rival == "PyTorch":
        layer, region = BaselineLayer(*sizes, dtype=shape.parameters, **options), contextlib.nullcontext
    else:
        library, recipes = map(importlib.import_module, LIBRARIES[rival])
        options |= {"params_dtype": shape.parameters, "fuse_qkv_params": True, "attn_input_format": "bshd"}
        layer, recipe = library.TransformerLayer(*sizes, **options), recipes.DelayedScaling(amax_history_len=16)
        region = partial(library.autocast, recipe=recipe)
    x = torch.randn(shape.batch, shape.sequence, shape.width, device="cuda", dtype=BF16, requires_grad=True)

    def microbatch(index):
        caching = {"is_first_microbatch": index == 0} if shape.microbatches > 1 and rival != "PyTorch" else {}

        def forward():
            with torch.autocast("cuda", BF16, enabled=shape.parameters != BF16), region():
                return layer(x, **caching)

        return training_step(forward, [x, *layer.parameters()] if index == shape.microbatches - 1 else [x])

    steps = list(map(microbatch, range(shape.microbatches)))
    return lambda: [step() for step in steps]


def measure(shape):
    torch.compiler.reset()  # TE compiles a helper for each shape, and would reach the limit.
    gc.collect()
    floor, steps = torch.cuda.memory_allocated(), {"Ottava": step_for("Ottava", shape)}
    peak, tokens = [peak_mib(steps["Ottava"], floor) for _ in range(8)][-1], shape.batch * shape.sequence
    if tokens <= 2**16:  # TE refuses a count that is not a multiple of 16.
        steps |= {rival: step_for(rival, shape) for rival in ["PyTorch", *["TE"] * (tokens % 16 == 0)]}
    times = {rival: round(ms, 1) for rival, ms in race(steps, rounds=3, round_ms=200).items()}
    print(tuple(shape), times, f"Ottava's peak: {peak} MiB", flush=True)


if __name__ == "__main__":
    for row in sys.argv[1:] or range(len(SHAPES)):
        measure(SHAPES[int(row)])
