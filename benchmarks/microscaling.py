"""Forward and backward through a layer of Llama-3-8B's sizes, in BF16, MXFP8 and NVFP4."""

import torch
from timing import BF16, race, training_step

import ottava
from ottava.recipe import MXFP8BlockScaling, NVFP4BlockScaling

RECIPES = {"BF16": None, "MXFP8": MXFP8BlockScaling(), "NVFP4": NVFP4BlockScaling()}
LLAMA = {"num_gqa_groups": 8, "normalization": "RMSNorm", "activation": "swiglu", "bias": False}
OPTIONS = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "fuse_qkv_params": True, "attn_input_format": "bshd"}


def step_for(recipe):
    layer = ottava.TransformerLayer(4096, 14336, 32, params_dtype=BF16, **LLAMA, **OPTIONS)
    x = torch.randn(4, 4096, 4096, device="cuda", dtype=BF16, requires_grad=True)
    angles = ottava.RotaryPositionEmbedding(128)(4096).cuda()
    region = ottava.autocast(recipe is not None, recipe=recipe)
    return training_step(region(lambda: layer(x, rotary_pos_emb=angles)), [x, *layer.parameters()])


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    times = race({name: step_for(recipe) for name, recipe in RECIPES.items()})
    for name, time in times.items():
        print(f"{name}: {time:.1f} ms, {time / times['BF16']:.2f} times BF16's")
