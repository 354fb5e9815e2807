"""Causal attention alone at 8,192 tokens, forward and backward, in TE and Ottava: `attention.py`"""

import importlib
import itertools

import torch
from timing import BF16, peak_mib, race, training_step

LIBRARIES = {"TE": "transformer_engine.pytorch", "Ottava": "ottava"}
TOKENS, HEADS = 8192, 32
GROUPS = {128: 8, 64: 32}  # For each size of head.


def padded(*lengths):
    hidden = torch.arange(TOKENS, device="cuda") >= torch.tensor(lengths, device="cuda")[:, None, None, None]
    return (len(lengths), TOKENS), {"qkv_format": "bshd", "attn_mask_type": "padding_causal", "attention_mask": hidden}


def packed(*lengths):
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
    sizes = {"cu_seqlens_q": ends, "cu_seqlens_kv": ends, "max_seqlen_q": max(lengths), "max_seqlen_kv": max(lengths)}
    return (sum(lengths),), {"qkv_format": "thd", "attn_mask_type": "padding_causal"} | sizes


def windowed(left):
    return (1, TOKENS), {"qkv_format": "bshd", "attn_mask_type": "causal", "window_size": (left, 0)}


def measure(name, dim, shape, options):
    inputs = [
        torch.randn(*shape, heads, dim, device="cuda", dtype=BF16, requires_grad=True)
        for heads in (HEADS, GROUPS[dim], GROUPS[dim])
    ]
    steps, peaks = {}, {}
    for rival, library in LIBRARIES.items():
        module = importlib.import_module(library).DotProductAttention(HEADS, dim, GROUPS[dim])
        steps[rival] = training_step(lambda module=module: module(*inputs, **options), inputs)
        steps[rival]()
        peaks[rival] = peak_mib(steps[rival], torch.cuda.memory_allocated())
    cells = (f"{rival} {ms:.2f} ms ({peaks[rival]} MiB)" for rival, ms in race(steps, rounds=3, round_ms=100).items())
    print(f"{name}, heads of {dim}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    cases = {
        "Padded": padded(TOKENS, 5120),
        "Packed": packed(3072, 2048, 1536, 768, 512, 256),
        "Window": windowed(1024),
        "Dense": windowed(-1),
    }
    for (name, case), dim in itertools.product(cases.items(), GROUPS):
        measure(name, dim, *case)
