"""Times the layers of `gpt768` with each mechanism that saves host time switched off alone.

The batch is an eighth of the preset's, so that the GPU keeps up with any host.
"""

import contextlib
import math
from unittest import mock

import torch
from timing import BF16, race, training_step

import ottava
from ottava._nn import fused_layer
from ottava._ops import cuda
from ottava._runtime.replay import launch_graph, recording
from ottava._scaling import state

WITHOUT = {
    "nothing": contextlib.nullcontext,
    "launch replay": lambda: mock.patch.object(cuda, "replay", lambda run, *_: run()),
    "the one-node layer": lambda: mock.patch.object(fused_layer, "prepare", lambda *_: None),
    "launch graphs": lambda: mock.patch.object(launch_graph, "SHORTEST", math.inf),
    "kept plans": lambda: mock.patch.object(state._KeptPlan, "holds", lambda *_: False),
}


def new_step(switch_off):
    """Each variant has its own model and its own recordings."""
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "fuse_qkv_params": True, "params_dtype": BF16}
    layers = torch.nn.Sequential(*(ottava.TransformerLayer(768, 3072, 12, **options) for _ in range(4)))
    x, recordings = torch.randn(256, 4, 768, device="cuda", dtype=BF16, requires_grad=True), {}
    region = ottava.autocast(recipe=ottava.recipe.DelayedScaling(amax_history_len=16))
    step = training_step(region(lambda: layers(x)), [x, *layers.parameters()])

    def switched():
        with switch_off(), mock.patch.object(recording, "_recordings", recordings):
            for _ in range(5):
                step()

    return switched


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for name, milliseconds in race(
        {name: new_step(off) for name, off in WITHOUT.items()}, rounds=7, round_ms=1
    ).items():
        print(f"Without {name}: {milliseconds / 5:.2f} ms a step")
