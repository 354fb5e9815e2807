"""Causal attention alone at 8,192 tokens, forward and backward, in TE and Ottava."""

import itertools

import torch
import transformer_engine.pytorch as te
from timing import BF16, peak_mib, race, training_step

import ottava

TOKENS, HEADS, PACKED = 8192, 32, (3072, 2048, 1536, 768, 512, 256)


def cases():
    """The leading dimensions of the inputs, the options of the module, and those of its call."""
    mask = torch.arange(TOKENS, device="cuda") >= torch.tensor([[TOKENS], [5120]], device="cuda")
    totals = torch.tensor([0, *itertools.accumulate(PACKED)], dtype=torch.int32, device="cuda")
    lengths = {"cu_seqlens_q": totals, "cu_seqlens_kv": totals, "max_seqlen_q": PACKED[0], "max_seqlen_kv": PACKED[0]}
    padding = {"attn_mask_type": "padding_causal"}
    return {
        "padded": ((2, TOKENS), padding, {"attention_mask": mask[:, None, None]}),
        "packed": ((TOKENS,), padding | {"qkv_format": "thd"}, lengths),
        "window": ((1, TOKENS), {"window_size": (1024, 0)}, {}),
        "dense": ((1, TOKENS), {}, {}),
    }


def step_for(library, dim, groups, leading, options, call):
    module = library.DotProductAttention(HEADS, dim, groups, **{"qkv_format": "bshd"} | options)
    inputs = [
        torch.randn(*leading, n, dim, device="cuda", dtype=BF16).requires_grad_() for n in (HEADS, groups, groups)
    ]
    return training_step(lambda: module(*inputs, **call), inputs)


if __name__ == "__main__":
    for (name, case), (dim, groups) in itertools.product(cases().items(), ((128, 8), (64, 32))):
        steps = {"TE": step_for(te, dim, groups, *case), "Ottava": step_for(ottava, dim, groups, *case)}
        times = race(steps, rounds=3, round_ms=150)
        peaks = {rival: peak_mib(step, torch.cuda.memory_allocated()) for rival, step in steps.items()}
        print(name, dim, *(f"{rival} {times[rival]:.2f} ms ({peaks[rival]} MiB)" for rival in steps), flush=True)
