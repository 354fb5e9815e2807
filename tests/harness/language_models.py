"""Batches for small Hugging Face models, and comparisons of their training steps."""

import torch

import ottava
from harness.modules import gap

WINDOW = {"sliding_window": 5}
HALF_WINDOWED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "qwen2": HALF_WINDOWED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "phi3": WINDOW | {"partial_rotary_factor": 0.5},
    "gemma": {"num_key_value_heads": 1},
    "gemma3_text": HALF_WINDOWED,
    "smollm3": {"no_rope_layers": [1, 0]},
}


def convert(model, **options):
    return ottava.convert(model, **{"min_features": 16} | options)


def batch(kind="dense", device="cpu", length=14):
    """Padding is on both sides and has a hole. Its labels count too, so that its results are compared."""
    tokens = torch.randint(1, 96, (3, length), generator=torch.Generator().manual_seed(0))
    inputs, index = {"input_ids": tokens, "labels": tokens}, torch.arange(length)
    if kind == "padded":
        inputs["attention_mask"] = torch.stack((index < length - 4, index >= 3, index != 6)).long()
    if kind == "packed":
        inputs["position_ids"] = torch.stack((index % 9, index, torch.where(index < 1, index, index - 1)))
    return {name: x.to(device) for name, x in inputs.items()} | {"use_cache": kind == "cached"}


def step(model, inputs, logits=True):
    """The loss, the logits and every gradient. That of the keys' bias, which may be mere rounding, is left out."""
    model.zero_grad()
    output = model(**inputs)
    found = {"loss": output.loss.detach()} | ({"logits": output.logits.detach()} if logits else {})
    output.loss.backward()
    return found | {n: p.grad for n, p in model.named_parameters() if p.grad is not None and "k_proj.bias" not in n}


def worst(ours, expected):
    assert ours.keys() == expected.keys()
    return max(gap(ours[name], value) / value.float().norm().item() for name, value in expected.items())


def paths(model):
    """How each decoder layer ran, and why."""
    return {(x.path, x.why) for x in ottava.report(model).paths if x.layer.rpartition(".")[2].isdigit()}


def is_fused(model):
    return {path for path, _ in paths(model)} in ({"blocks"}, {"one node"}, {"blocks", "one node"})
