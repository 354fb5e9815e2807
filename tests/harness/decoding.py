"""Decoding with a KV cache, checked against one pass over each whole sequence."""

import torch

from harness import exact_attention as explicit
from ottava._nn.inference import InferenceParams

# Ragged prompts; a decode step; one leaves and one joins; they change places, and one waits; two tokens at once.
STEPS = [{"a": 3, "b": 5}, {"a": 1, "b": 1}, {"b": 1, "c": 2}, {"c": 1, "b": 0, "d": 1}, {"c": 2, "d": 1}]


def batch_of(parts, qkv_format):
    """Padding is NaN, and must stay out of the cache."""
    if qkv_format == "thd":
        return torch.cat(parts)
    return torch.nn.utils.rnn.pad_sequence(parts, qkv_format == "bshd", torch.nan)


def parts_of(y, counts, qkv_format):
    if qkv_format == "thd":
        return y.split(counts)
    return [row[:count] for row, count in zip(explicit.batch_first(y, qkv_format), counts, strict=True)]


def check_decoding(model, qkv_format, device, steps=STEPS, dtype=torch.float32):
    """`model(x, **options)` takes 64 channels, and has two KV heads of 16."""
    cache, inputs, outputs = InferenceParams(3, 8, 2, 16, dtype), {}, {}
    for step in steps:
        cache.pre_step(step)
        new = [torch.randn(count, 64, device=device) for count in step.values()]
        y = model(batch_of(new, qkv_format), inference_params=cache)
        for name, x, part in zip(step, new, parts_of(y, list(step.values()), qkv_format), strict=True):
            inputs.setdefault(name, []).append(x)
            outputs.setdefault(name, []).append(part)
    whole = [torch.cat(parts) for parts in inputs.values()]
    lengths = [len(x) for x in whole]
    y = model(batch_of(whole, qkv_format), cu_seqlens_q=explicit.totals(*lengths).to(device))
    torch.testing.assert_close([torch.cat(parts) for parts in outputs.values()], list(parts_of(y, lengths, qkv_format)))
