"""Compile attention's kernels for a chip, with no GPU: `python -m harness.attention_instances 90 padded packed`.

It prints a line of JSON for each instance. It needs a process of its own, in which Triton is not interpreting.
"""

import json
import sys

import torch

import ottava
from harness.exact_attention import padding, totals
from harness.instances import describe, record
from ottava._nn.inference import InferenceParams
from ottava._nn.rotary import apply_rotary_pos_emb

PADDED = {"attn_mask_type": "padding_causal", "attention_mask": padding("x" * 32, "." * 32)}


def train(dim, dtype=torch.bfloat16, shape=(32, 2), at_init=(), **options):
    query, key = (torch.zeros(*shape, heads, dim, dtype=dtype, requires_grad=True) for heads in (4, 2))
    y = ottava.DotProductAttention(4, dim, 2, **dict(at_init), device="cpu")(query, key, key, **options)
    y.backward(torch.zeros_like(y))


def everything(dim, dtype=torch.bfloat16):
    """The most shared memory that the kernels take for this size of head."""
    train(
        *(dim, dtype),
        at_init={"attention_dropout": 0.1, "softmax_type": "learnable", "softcap": 30.0},
        attention_mask=torch.zeros(32, 32, dtype=torch.bool),
        core_attention_bias_type="post_scale_bias",
        core_attention_bias=torch.zeros(4, 32, 32, requires_grad=True),
    )


@torch.no_grad()
def decode(dim, dtype=torch.bfloat16, stored=None, steps=(1,)):
    module = ottava.MultiheadAttention(64, 8, dim, 0.0, num_gqa_groups=2, params_dtype=dtype, device="cpu")
    cache, angles = InferenceParams(1, 1024, 2, dim, stored or dtype), torch.zeros(1024, 1, 1, dim)
    options = {"attn_mask_type": "padding_causal", "inference_params": cache, "rotary_pos_emb": angles}
    for tokens in steps:
        cache.pre_step({0: tokens})
        module(torch.zeros(tokens, 1, 64, dtype=dtype), **options)
    apply_rotary_pos_emb(torch.zeros(32, 2, 4, dim, dtype=dtype), angles)


WORKLOADS = {
    "window": lambda dim, dtype: train(dim, dtype, window_size=(8, 0)),
    "padded": lambda dim, dtype: train(dim, dtype, **PADDED),
    "dropout": lambda dim, dtype: train(dim, dtype, at_init={"attention_dropout": 0.1}, **PADDED),
    "packed": lambda dim, dtype: train(
        dim, dtype, (32,), qkv_format="thd", attn_mask_type="padding_causal", cu_seqlens_q=totals(9, 7)
    ),
    "everything": everything,
    "decode": decode,
    "fp8": lambda dim, dtype: decode(dim, dtype, torch.float8_e4m3fn, (32, 1)),
}


def launches(capability, workload):
    """`workload` is a name, a head size and perhaps a dtype, such as "padded-64-float32"."""
    name, dim, dtype = (*workload.split("-"), "bfloat16")[:3]
    found = record(capability, lambda: WORKLOADS[name](int(dim), getattr(torch, dtype)), num_sms=100)
    return [launch for launch in found if ".attention." in launch[0].jit.fn.__module__]


if __name__ == "__main__":
    chip = int(sys.argv[1])
    for workload in sys.argv[2:]:
        for kernel, options, arguments in launches(chip, workload):
            compiled = kernel.compile(chip, options, arguments)
            facts = {"workload": workload, "tensor_memory": getattr(compiled.metadata, "tmem_size", 0) or 0}
            print(json.dumps(describe(compiled, arguments) | facts), flush=True)
