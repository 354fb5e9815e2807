"""One token for each sequence through eight layers of width 4096, in a CUDA graph: `decode.py [--kernels]`"""

import itertools
import sys

import torch
from timing import BF16, print_kernels, race

import ottava

LAYERS, WIDTH, HEADS = 8, 4096, 32
LLAMA = {"num_gqa_groups": 8, "activation": "swiglu", "normalization": "RMSNorm", "bias": False}
STYLES = {"Llama": {"ffn_hidden_size": 14336} | LLAMA, "GPT": {"ffn_hidden_size": 16384}}
OPTIONS = {"fuse_qkv_params": True, "attn_input_format": "bshd", "self_attn_mask_type": "padding_causal"}


def built(style, fp8):
    """The layers, and their bytes."""
    floor, options = torch.cuda.memory_allocated(), OPTIONS | STYLES[style] | {"params_dtype": BF16}
    with ottava.quantized_model_init(fp8):
        layers = [
            ottava.TransformerLayer(WIDTH, num_attention_heads=HEADS, layer_number=n + 1, **options).eval()
            for n in range(LAYERS)
        ]
    return layers, torch.cuda.memory_allocated() - floor


def step_for(style, layers, batch, cached):
    cache = ottava.InferenceParams(batch, cached + 1, STYLES[style].get("num_gqa_groups", HEADS), WIDTH // HEADS, BF16)
    angles = torch.rand(cached + 1, 1, 1, WIDTH // HEADS, device="cuda") if style == "Llama" else None

    def forward(x):
        for layer in layers:
            x = layer(x, inference_params=cache, rotary_pos_emb=angles)
        return x

    for tokens in (cached, 1):
        cache.pre_step(dict.fromkeys(range(batch), tokens))
        forward(x := torch.randn(batch, tokens, WIDTH, device="cuda", dtype=BF16))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward(x)
    return lambda alive=(forward, x): graph.replay()


@torch.no_grad()
def main():
    for style in STYLES:
        (plain, plain_bytes), (stored, stored_bytes) = built(style, False), built(style, True)
        print(f"{style}: FP8 weights take {stored_bytes / plain_bytes:.3f} of the memory")
        for cached, batch in itertools.product((128, 1024), (1, 4, 16)):
            steps = {"BF16": step_for(style, plain, batch, cached), "FP8": step_for(style, stored, batch, cached)}
            slow, fast = (1e3 * ms / LAYERS for ms in race(steps, rounds=3, round_ms=100).values())
            print(f"  {cached:5} cached, batch {batch:2}: {slow:6.1f} / {fast:6.1f} us ({slow / fast:.2f})", flush=True)
    if "--kernels" in sys.argv:
        print_kernels(steps)


if __name__ == "__main__":
    main()
