"""Layers under `torch.compile(fullgraph=True)` beside eager: `compiled.py [--kernels] PRESET...`"""

import sys

import torch
from timing import BF16, print_kernels, race, training_step

import ottava

# Width, heads, batch, sequence, layers.
PRESETS = {"tutorial": (4096, 32, 8, 2048, 1), "gpt2048": (2048, 16, 32, 256, 12), "gpt768": (768, 12, 32, 256, 4)}
OPTIONS = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "fuse_qkv_params": True, "attn_input_format": "bshd"}
RECIPE = ottava.recipe.DelayedScaling(amax_history_len=16)


class Stack(torch.nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def step_for(preset, how):
    width, heads, batch, sequence, count = PRESETS[preset]
    layers = [ottava.TransformerLayer(width, 4 * width, heads, params_dtype=BF16, **OPTIONS) for _ in range(count)]
    model = Stack(layers)
    for module in {"eager": [], "each layer": layers, "all layers": [model]}[how]:
        module.compile(fullgraph=True, dynamic=True)
    x = torch.randn(batch, sequence, width, device="cuda", dtype=BF16, requires_grad=True)
    return training_step(ottava.autocast(recipe=RECIPE)(lambda: model(x)), [x, *model.parameters()])


if __name__ == "__main__":
    for preset in [word for word in sys.argv[1:] if word in PRESETS] or PRESETS:
        torch.compiler.reset()
        steps = {how: step_for(preset, how) for how in ("eager", "each layer", "all layers")}
        print(preset, {how: round(ms, 2) for how, ms in race(steps, rounds=7).items()}, flush=True)
    if "--kernels" in sys.argv:
        print_kernels(steps)
