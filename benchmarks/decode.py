"""One token for each sequence through eight layers of width 4096, in a CUDA graph: `decode.py [--kernels]`"""

import itertools
import sys

import torch
import torch.nn.functional as F
from timing import BF16, print_kernels, race
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ottava

FP8, LAYERS, WIDTH, HEADS, DIM = torch.float8_e4m3fn, 8, 4096, 32, 128
LLAMA = {"num_gqa_groups": 8, "activation": "swiglu", "normalization": "RMSNorm", "bias": False}
STYLES = {"Llama": {"ffn_hidden_size": 14336} | LLAMA, "GPT": {"ffn_hidden_size": 16384, "num_gqa_groups": HEADS}}
OPTIONS = {"fuse_qkv_params": True, "attn_input_format": "bshd", "self_attn_mask_type": "padding_causal"}
BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


class PlainLayer(nn.Module):
    """The same layer in PyTorch, compiled on both sides of attention. Its cache is full, so it needs no mask."""

    def __init__(self, style):
        super().__init__()
        self.llama, self.groups = style == "Llama", STYLES[style]["num_gqa_groups"]
        hidden, bias = STYLES[style]["ffn_hidden_size"], not self.llama
        self.norm1, self.norm2 = ((nn.RMSNorm if self.llama else nn.LayerNorm)(WIDTH) for _ in range(2))
        self.qkv, self.proj = nn.Linear(WIDTH, WIDTH + 2 * self.groups * DIM, bias), nn.Linear(WIDTH, WIDTH, bias)
        self.fc1, self.fc2 = nn.Linear(WIDTH, hidden * (1 + self.llama), bias), nn.Linear(hidden, WIDTH, bias)

    @torch.compile(dynamic=False, fullgraph=True)
    def before(self, x, angles):
        heads = self.qkv(self.norm1(x)).view(len(x), -1, 1, DIM)
        query, key, value = heads.split([HEADS, self.groups, self.groups], 1)
        if self.llama:
            turned = (torch.cat((-y[..., DIM // 2 :], y[..., : DIM // 2]), 3) for y in (query, key))
            query, key = (y * angles.cos() + z * angles.sin() for y, z in zip((query, key), turned, strict=True))
        return query.to(BF16), torch.stack((key.to(BF16), value))

    @torch.compile(dynamic=False, fullgraph=True)
    def after(self, x, context):
        x = x + self.proj(context)
        hidden = self.fc1(self.norm2(x))
        gate, up = hidden.chunk(2, 2)
        return x + self.fc2(F.silu(gate) * up if self.llama else F.gelu(hidden, approximate="tanh"))

    def forward(self, x, cache, angles):
        query, cache[:, :, :, -1:] = self.before(x, angles)
        return self.after(x, F.scaled_dot_product_attention(query, *cache, enable_gqa=self.llama).reshape(x.shape))


def built(style, fp8):
    """The layers, and their bytes."""
    floor, options = torch.cuda.memory_allocated(), OPTIONS | STYLES[style] | {"params_dtype": BF16}
    with ottava.quantized_model_init(fp8):
        layers = [
            ottava.TransformerLayer(WIDTH, num_attention_heads=HEADS, layer_number=n + 1, **options).eval()
            for n in range(LAYERS)
        ]
    return layers, torch.cuda.memory_allocated() - floor


def graphed(forward, batch):
    forward(x := torch.randn(batch, 1, WIDTH, device="cuda", dtype=BF16))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward(x)
    return lambda alive=(forward, x): graph.replay()


def plain_step(layers, batch, cached, backend):
    caches = [torch.randn(2, batch, layer.groups, cached + 1, DIM, device="cuda", dtype=BF16) for layer in layers]
    angles = torch.rand(DIM, device="cuda")

    def forward(x):
        for layer, cache in zip(layers, caches, strict=True):
            x = layer(x, cache, angles)
        return x

    with sdpa_kernel(backend):
        return graphed(forward, batch)


def own_step(style, layers, batch, cached, dtype):
    cache = ottava.InferenceParams(batch, cached + 1, STYLES[style]["num_gqa_groups"], DIM, dtype)
    angles = torch.rand(cached + 1, 1, 1, DIM, device="cuda") if style == "Llama" else None

    def forward(x):
        for layer in layers:
            x = layer(x, inference_params=cache, rotary_pos_emb=angles)
        return x

    cache.pre_step(dict.fromkeys(range(batch), cached))
    forward(torch.randn(batch, cached, WIDTH, device="cuda", dtype=BF16))
    cache.pre_step(dict.fromkeys(range(batch), 1))
    return graphed(forward, batch)


@torch.no_grad()
def main():
    for style in STYLES:
        (wide, wide_bytes), (stored, stored_bytes) = built(style, False), built(style, True)
        with torch.device("cuda"):
            plain = [PlainLayer(style).to(BF16) for _ in range(LAYERS)]
        print(f"{style}: FP8 weights take {stored_bytes / wide_bytes:.3f} of the memory. Microseconds a layer:")
        for cached, batch in itertools.product((128, 1024), (1, 4, 16)):
            steps = {f"PyTorch, {name}": plain_step(plain, batch, cached, one) for name, one in BACKENDS.items()}
            for suffix, dtype in (("", BF16), (", FP8 cache", FP8)):
                for name, layers in (("BF16", wide), ("FP8", stored)):
                    steps[name + suffix] = own_step(style, layers, batch, cached, dtype)
            times = (f"{name} {1e3 * ms / LAYERS:.1f}" for name, ms in race(steps, rounds=3, round_ms=100).items())
            print(f"  {cached:5} cached, batch {batch:2}:", " | ".join(times), flush=True)
        torch.compiler.reset()
    if "--kernels" in sys.argv:
        print_kernels(steps)


if __name__ == "__main__":
    main()
