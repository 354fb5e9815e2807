"""Four layers of Hugging Face's Llama with 8B's widths, converted and otherwise: `converted.py [--kernels] RIVAL...`"""

import sys

import torch
from timing import BF16, peak_mib, print_kernels, race, training_step
from transformers import LlamaConfig, LlamaModel

import ottava

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIG = LlamaConfig(num_hidden_layers=4, vocab_size=256, use_cache=False, **SIZES)


def compiled(model):
    for layer in model.layers:
        layer.compile(fullgraph=True)
    return model


def converted(model, **options):
    ottava.convert(model, **options)
    return model


def accelerate_with_te(model):
    from accelerate import Accelerator
    from accelerate.utils import TERecipeKwargs

    accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=[TERecipeKwargs(amax_history_len=16)])
    return accelerator.prepare(model, torch.optim.SGD(model.parameters()))[0]


def torchao(model):
    from torchao.float8 import convert_to_float8_training

    return compiled(convert_to_float8_training(model))


RIVALS = {
    "bf16": lambda model: model,
    "accelerate-te": accelerate_with_te,
    "torchao": torchao,
    "convert": converted,
    "convert-delayed": lambda model: converted(model, recipe=ottava.recipe.DelayedScaling(amax_history_len=16)),
    "convert-compiled": lambda model: compiled(converted(model)),
}


def step_for(rival):
    with torch.device("cuda"):
        model = RIVALS[rival](LlamaModel(CONFIG).to(BF16))
    x = torch.randn(2, 4096, CONFIG.hidden_size, device="cuda", dtype=BF16, requires_grad=True)
    return training_step(lambda: model(inputs_embeds=x).last_hidden_state, [x, *model.parameters()])


if __name__ == "__main__":
    steps, peaks = {}, {}
    for rival in [word for word in sys.argv[1:] if word in RIVALS] or RIVALS:
        floor, step = torch.cuda.memory_allocated(), step_for(rival)
        steps[rival], peaks[rival] = step, [peak_mib(step, floor) for _ in range(3)][-1]
    times = race(steps, rounds=5, round_ms=400)
    for rival, ms in times.items():
        print(f"{rival:18} {ms:7.1f} ms {next(iter(times.values())) / ms:5.2f} {peaks[rival]:6} MiB", flush=True)
    if "--kernels" in sys.argv:
        print_kernels(steps, most=24)
