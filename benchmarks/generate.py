"""Milliseconds for each token of `model.generate`, on a Hugging Face Llama with the sizes of Llama-3.2-1B."""

import copy
import statistics

import torch
from timing import BF16, milliseconds
from transformers import AutoModelForCausalLM, LlamaConfig

import ottava

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIG, TOKENS = LlamaConfig(num_hidden_layers=16, vocab_size=128256, tie_word_embeddings=True, **SIZES), 32
RIVALS = {"original": None, "converted": {}, "converted, FP8 weights": {"fp8_weights": True}}


def step_for(options):
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(CONFIG), dtype=BF16).eval()
    if options is not None:
        ottava.convert(model, **options)
    prompt = torch.randint(3, 1000, (1, 128), device="cuda")
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each length, in the original too.
    steps = {name: step_for(options) for name, options in RIVALS.items()}
    rounds = [{name: milliseconds(step, 1) / TOKENS for name, step in steps.items()} for _ in range(9)][2:]
    for name in steps:
        print(f"{name:24} {statistics.median(times[name] for times in rounds):5.2f} ms a token")
