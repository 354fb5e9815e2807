"""Tells what a module computes.

Each model in a library such as Hugging Face's has norm and MLP classes of its own, which look alike and sometimes
differ. So a name only suggests a candidate. Its code is then run on small stand-in weights, and must give our result.
"""

import inspect
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from ottava._convert import published
from ottava._convert.adapters import base_of
from ottava._convert.modules import original_class
from ottava._convert.subclasses import ReplacedLinear
from ottava._core import torch_internals
from ottava._core.operands import OutputSpec
from ottava._core.specs import Activation, Norm
from ottava._core.tensors import COMPUTE_DTYPES, is_dtensor, is_partitioned
from ottava._nn.mlp import ACTIVATIONS
from ottava._ops import reference
from ottava._ops.reference import activations

REPLACED_FORWARD = "its forward has been replaced"
_GATES = [ACTIVATIONS[name] for name in ("swiglu", "geglu", "qgeglu", "reglu", "sreglu")]
_MLP_LAYOUTS = (("gate_proj", "up_proj"), "act_fn"), (("gate_up_proj",), "activation_fn")
_EPS_NAMES = ("eps", "variance_epsilon")


def is_conv1d(module: nn.Module) -> bool:
    """Returns whether this is Hugging Face's linear layer with a weight `[in, out]`."""
    kind = original_class(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_split(module: nn.Module, parameter: Any) -> bool:
    """Returns whether a parameter is a DTensor that its module may see as one. FSDP gathers its own for each call."""
    return is_dtensor(parameter) and not torch_internals.is_fully_sharded(module)


def shape_of(parameter: Tensor) -> tuple[int, ...]:
    """Returns the shape that a parameter has while it is in use."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def features(layer: Any) -> tuple[int, int]:
    """Returns a linear layer's input features and output features."""
    *heights, width = shape_of(layer.weight)
    return (heights[0], width) if is_conv1d(layer) else (width, math.prod(heights))


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm | nn.RMSNorm) or type(module).__name__.endswith(("RMSNorm", "LayerNorm"))


def mlp_names(module: nn.Module) -> tuple[tuple[str, ...], str] | None:
    """Returns the names of a gated MLP's first layers and of its activation, or None if it does not look like one."""
    for first, act_name in _MLP_LAYOUTS:
        if module._modules.keys() >= {*first, "down_proj"} and hasattr(module, act_name):
            return first, act_name
    return None


def is_mlp(module: nn.Module) -> bool:
    return mlp_names(module) is not None


def expert_weight_names(module: nn.Module) -> tuple[str, str]:
    """Returns the names that the two 3-D weights have, if this is a module of stacked experts."""
    return "gate_up_proj" if "gate_up_proj" in module._parameters else "up_proj", "down_proj"


def is_experts(module: nn.Module) -> bool:
    weights = map(module._parameters.get, expert_weight_names(module))
    return all(weight is not None and len(shape_of(weight)) == 3 for weight in weights)


def has_experts(module: nn.Module) -> bool:
    return any(map(is_experts, module.modules()))


def matrices(module: Any) -> list[Any]:
    """Returns the weights of a linear layer, or of experts."""
    return [module._parameters[name] for name in expert_weight_names(module)] if is_experts(module) else [module.weight]


def obstacle(module: nn.Module) -> str | None:
    """Returns why this linear layer, norm, MLP or module of experts cannot be taken over, or None if it can."""
    if "forward" in module.__dict__:
        return REPLACED_FORWARD
    if parametrize.is_parametrized(module):
        return "it has a parametrization"
    if published.is_foreign(module):
        return "transformers holds it in FP8. Ottava takes that over only for a whole model, in 128x128 blocks"
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return "its parent reads its weight and never calls it"
    if has_own_forward(module) and not _is_plain_linear(module):
        return "its class has a forward of its own, which is more than one linear map that autograd can see"
    if is_mlp(module):
        return None
    weight = module._parameters.get("down_proj" if is_experts(module) else "weight")
    if is_experts(module) and (is_partitioned(weight) or is_split(module, weight)):
        return "its weights are split among ranks, by ZeRO-3 or as a DTensor"
    if weight is None or nn.parameter.is_lazy(weight):
        return "it has no weight"
    if weight.dtype not in COMPUTE_DTYPES:
        return f"its weight is {weight.dtype}"
    if is_linear(module) and len(shape_of(weight)) != 2 and not has_own_forward(module):
        return "its weight has been flattened"
    return None


def has_own_forward(module: nn.Module) -> bool:
    """Returns whether this is an `nn.Linear` whose class has overridden `forward`."""
    return isinstance(module, nn.Linear) and original_class(module).forward is not nn.Linear.forward


def _is_plain_linear(layer: Any) -> bool:
    """Returns whether a subclass computes one linear map, in the type of its weight. Its weight may be a stack."""
    if layer._parameters.keys() != {"weight", "bias"} or layer.weight is None or layer._modules or layer._buffers:
        return False
    if len(shape := shape_of(layer.weight)) < 2:
        return False
    draw, outputs, seen = drawer(), (*shape[:-2], 5), []
    x, weight, bias = (y.requires_grad_() for y in (draw(3, 8) * 100, draw(*outputs, 8), draw(*outputs)))
    parameters = {"weight": weight, "bias": None if layer.bias is None else bias}
    run = stand_in(layer, _parameters=parameters, in_features=8, out_features=5)

    def linear(*arguments: Any) -> Tensor:
        seen.append(torch.is_grad_enabled())  # Inside an autograd function, backward would stay in high precision.
        return nn.functional.linear(*arguments)

    with ReplacedLinear(weight, linear):
        y = tried(torch.enable_grad()(lambda: run(x)))
    if seen != [True] or not isinstance(y, Tensor) or y.shape != (3, *outputs):
        return False
    expected = nn.functional.linear(x, weight.flatten(0, -2), None if layer.bias is None else bias.flatten())
    return agree(y.flatten(1), expected) and tried(lambda: run(x.bfloat16())) is None


class NormKind(NamedTuple):
    eps_name: str
    centered: bool
    zero_centered_gamma: bool


def norm_kind(module: nn.Module) -> NormKind | None:
    """Returns which norm a module computes, or None if it is none of ours."""
    weight: Any = module.weight
    shape = shape_of(weight)
    eps_name = next((name for name in _EPS_NAMES if hasattr(module, name)), None)
    if eps_name is None or len(shape) != 1 or module._modules or module._parameters.keys() - {"weight", "bias"}:
        return None
    if getattr(module, "bias", None) is not module._parameters.get("bias"):  # A flag, perhaps.
        return None
    eps, draw = getattr(module, eps_name), drawer()
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    parameters = {name: None if given is None else draw(*shape) for name, given in module._parameters.items()}
    # The smallest row shows where eps goes.
    x = (draw(3, *shape) + 1) * torch.tensor([[1.0], [30.0], [eps**0.5]], device="cpu")
    result = _run(module, x, _parameters=parameters)
    for kind in (NormKind(eps_name, centered, shifted) for centered in (False, True) for shifted in (False, True)):
        gain: Any = parameters["weight"]
        rows: Any = reference.normalize(x, Norm(gain, parameters.get("bias"), eps, *kind[1:]), OutputSpec())[0].rowwise
        if agree(result, rows.data):
            return kind
    return None


def has_mlp_layout(module: nn.Module, first: tuple[str, ...]) -> bool:
    """Returns whether a gated MLP's weights have the shapes that the fused block takes."""
    *gated, down = layers = [base_of(module._modules[name]) for name in (*first, "down_proj")]
    ffn, hidden = features(down)
    return not any(map(is_conv1d, layers)) and all(features(x) == (hidden, 2 * ffn // len(gated)) for x in gated)


def mlp_activation(module: nn.Module, first: tuple[str, ...], act_name: str) -> Activation | None:
    """Returns the activation of a gated MLP, or None if the module computes something else."""
    act = getattr(module, act_name)
    if module._parameters or module._buffers or (isinstance(act, nn.Module) and list(act.parameters())):
        return None
    draw = drawer()
    up, down = draw(8, 16), draw(8, 8)
    weights = zip((*first, "down_proj"), (*up.chunk(len(first), 1), down), strict=True)
    layers = {name: lambda x, w=w: x @ w for name, w in weights}
    x = draw(5, 8) * torch.tensor([[0.03], [0.3], [1.0], [30.0], [3000.0]], device="cpu")  # Large rows show clamps.
    result = _run(module, x, _modules=module._modules | layers)
    return next((f for f in _GATES if agree(result, activations.apply(f, x @ up) @ down)), None)


def drawer() -> Callable[..., Tensor]:
    """Returns a function that draws the same normal numbers on the CPU each time, from a generator of its own."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def stand_in(module: nn.Module, **replaced: Any) -> Callable[..., Any]:
    """Returns the original forward of a copy of `module` that is in training mode and has these attributes."""
    kind = original_class(module)
    copy = object.__new__(kind)
    copy.__dict__.update(module.__dict__ | replaced | {"training": True})
    return partial(kind.forward, copy)


def tried(run: Callable[[], Any]) -> Any:
    """Returns the result of foreign code, or None if it raises or draws random numbers, which are then put back."""
    before = torch.get_rng_state(), random.getstate()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = run()
        return result if torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate() else None
    except Exception:  # The account says that the module was not recognized.
        return None
    finally:
        torch.set_rng_state(before[0])
        random.setstate(before[1])


def has_dropout(module: nn.Module) -> bool:
    """Returns whether a child drops values. In eval mode it would do nothing on a stand-in."""
    return any(isinstance(child, nn.Dropout) and child.p for child in module.children())


def _run(module: nn.Module, x: Tensor, **replaced: Any) -> Tensor | None:
    """Returns what the original forward of a stand-in gives, in training mode, for the rows of `x`.

    The result is None if it takes other arguments, cannot run so, or treats inputs of some rank in another way, as
    images often are.
    """
    kind = original_class(module)
    if len(inspect.signature(kind.forward).parameters) != 2:
        return None
    forward, inputs = stand_in(module, **replaced), [x[(None,) * extra] for extra in range(4)]
    results = tried(lambda: [forward(given.clone()) for given in inputs])
    if results is None or has_dropout(module):
        return None
    if not all(isinstance(y, Tensor) and y.shape == given.shape for y, given in zip(results, inputs, strict=True)):
        return None
    return results[0] if all(agree(y.reshape(x.shape), results[0]) for y in results) else None


def agree(result: Tensor | None, expected: Tensor) -> bool:
    """Returns whether each row agrees, closely enough to tell GELU from its tanh form."""
    return result is not None and bool(((result - expected).norm(dim=1) <= 1e-5 * expected.norm(dim=1)).all())
