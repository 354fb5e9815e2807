"""Run a module and the explicit reference on the same inputs, and compare them."""

import inspect

import torch

import ottava
from harness import exact_attention as explicit
from harness.compare import distance
from harness.modules import noise_like


def moved(option, device, dtype=None):
    """A copy on `device`. With `dtype`, a tensor of floats takes that type and needs a gradient."""
    if isinstance(option, tuple):
        return tuple(moved(part, device, dtype) for part in option)
    if not torch.is_tensor(option):
        return option
    option = option.detach().to(device)
    return option.to(dtype).requires_grad_() if dtype and option.is_floating_point() else option


def placed(options, device, dtype):
    learned = ("core_attention_bias", "encoder_output")
    return {name: moved(option, device, dtype if name in learned else None) for name, option in options.items()}


def split(kind, options):
    """The constructor's options, and those that only `forward` takes."""
    at_init = inspect.signature(kind).parameters
    return {k: v for k, v in options.items() if k in at_init}, {k: v for k, v in options.items() if k not in at_init}


def results(y, tensors):
    """The output, and the gradient of each of the named `tensors` that has one."""
    tensors = {name: t for name, t in tensors.items() if torch.is_tensor(t) and t.requires_grad}
    grads = torch.autograd.grad(y, list(tensors.values()), noise_like(y))
    return {"output": y.detach(), **dict(zip(tensors, grads, strict=True))}


def inputs_for(options, batch, queries, keys, heads, groups, dims):
    shapes = {"query": (queries, heads, dims[0]), "key": (keys, groups, dims[0]), "value": (keys, groups, dims[1])}
    qkv_format = options.get("qkv_format", "sbhd")
    return {
        name: explicit.from_batch_first(torch.randn(batch, *shape), qkv_format).contiguous().bfloat16()
        for name, shape in shapes.items()
    }


def check_attention(
    device, dtype=torch.float32, batch=2, queries=7, keys=None, heads=4, groups=2, dims=(8, 8), **options
):
    """Our error is at most twice that of the reference in the same dtype. Returns both sets of results."""
    inputs = inputs_for(options, batch, queries, keys or queries, heads, groups, dims)
    if "core_attention_bias" in options:
        options["core_attention_bias"] = options["core_attention_bias"].bfloat16()
    module = ottava.DotProductAttention(heads, dims, groups, **split(ottava.DotProductAttention, options)[0])
    offset = None if module.to(device).softmax_offset is None else module.softmax_offset.detach().normal_()

    def reference(dtype):
        given, tensors = placed(options, device, dtype), {name: moved(x, device, dtype) for name, x in inputs.items()}
        learned = moved(offset, device, dtype)
        y = explicit.attention(*tensors.values(), given, learned)
        return results(y, tensors | given | {"softmax_offset": learned})

    given, tensors = placed(options, device, dtype), {name: moved(x, device, dtype) for name, x in inputs.items()}
    y = module(*tensors.values(), **split(ottava.DotProductAttention, given)[1])
    ours = results(y, tensors | given | dict(module.named_parameters()))
    exact, rounded = reference(torch.float64), reference(dtype)
    assert y.dtype == dtype
    assert ours.keys() == exact.keys()
    for name in exact:
        allowed = 2 * distance(rounded[name], exact[name]) + max(torch.finfo(dtype).eps / 2, 2e-6)
        assert distance(ours[name], exact[name]) <= allowed, name
    return ours, exact
