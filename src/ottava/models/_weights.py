"""One set of names for the parameters of both kinds of layer."""

import torch
from torch import nn

from ottava._nn.multihead import MultiheadAttention

# From the end of a parameter's name in `TransformerLayer` to the end of its name in `BaselineLayer`.
_BASELINE_NAMES = {
    theirs + kind: ours + kind
    for theirs, ours in (
        ("self_attention.layernorm_qkv.layer_norm_", "norm1."),
        ("self_attention.layernorm_qkv.", "qkv."),
        ("self_attention.proj.", "proj."),
        ("layernorm_mlp.layer_norm_", "norm2."),
        ("layernorm_mlp.fc1_", "fc1."),
        ("layernorm_mlp.fc2_", "fc2."),
    )
    for kind in ("weight", "bias")
}


def _baseline_name(name: str) -> str:
    for theirs, ours in _BASELINE_NAMES.items():
        if name.endswith(theirs):
            return name.removesuffix(theirs) + ours
    return name


def parameters_by_baseline_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters, with names and an order that do not depend on the kind of layer."""
    named = {_baseline_name(name): parameter for name, parameter in model.named_parameters()}
    return {name: named[name] for name in sorted(named)}


def _other_layout(module: nn.Module) -> str | None:
    """Returns the option, if any, under which the weights have the baseline's shapes but another meaning."""
    if isinstance(module, MultiheadAttention) and module._heads.interleaved:
        return "qkv_weight_interleaved"
    return "zero_centered_gamma" if getattr(module, "zero_centered_gamma", False) else None


def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """Copies every parameter between two GPTs, or two layers, of the same size and of either kind.

    A `TransformerLayer` must be built with `fuse_qkv_params=True, qkv_weight_interleaved=False`, as `GPT` builds it.
    Devices and dtypes may differ. FP8 scales are not copied. If the two do not match, `target` is left as it was.
    """
    sources, targets = parameters_by_baseline_name(source), parameters_by_baseline_name(target)
    if unmatched := sorted(sources.keys() ^ targets.keys()):
        raise ValueError(
            f"only one of the models has {unmatched[0]}: they need the same number of layers, "
            "and a TransformerLayer needs fuse_qkv_params=True"
        )
    for module in (*source.modules(), *target.modules()):
        if option := _other_layout(module):
            raise ValueError(f"{option} changes what the weights mean: build TransformerLayer with {option}=False")
    for name, parameter in sources.items():
        if parameter.shape != targets[name].shape:
            raise ValueError(f"{name} is {list(parameter.shape)} in source but {list(targets[name].shape)} in target")
    with torch.no_grad():
        for name, parameter in sources.items():
            targets[name].copy_(parameter)
