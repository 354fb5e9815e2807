"""The perplexity of Hugging Face models whose attention reads an FP8 KV cache: `cache_error.py MODEL...`"""

import sys
from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import ottava


def attend(dtype, module, query, key, value, attention_mask, scaling=None, **_):
    """One whole passage, through a cache of its own."""
    (_, heads, tokens, dim), groups = query.shape, key.shape[1]
    attention = ottava.DotProductAttention(heads, dim, groups, 0.0, "bshd", "padding_causal", softmax_scale=scaling)
    cache = ottava.InferenceParams(1, tokens, groups, dim, dtype)
    cache.pre_step({0: tokens})
    y = attention(*(x.transpose(1, 2) for x in (query, key, value)), inference_params=cache)
    return y.unflatten(2, (heads, dim)), None


@torch.no_grad()
def main():
    for name in sys.argv[1:]:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), return_tensors="pt", verbose=False)
        passages = tokens.input_ids[0].unfold(0, 1024, 1024)
        rows = passages[:: len(passages) // 8][:8, None]
        for label, dtype in (("FP32", torch.float32), ("FP8", torch.float8_e4m3fn)):
            AttentionInterface.register("cached", partial(attend, dtype))
            model.set_attn_implementation("cached")
            loss = torch.stack([model(row, labels=row).loss for row in rows]).mean()
            print(f"{name}, {label} cache: {loss.exp():.3f}", flush=True)


if __name__ == "__main__":
    main()
