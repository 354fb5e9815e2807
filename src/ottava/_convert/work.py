"""Counts a model's matrix work: the multiply-adds by its weights for one token."""

import math
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from ottava._convert import adapters, recognize
from ottava._convert.modules import ConvertedLinear, WithGemms
from ottava._nn.scaled import Scaled

# Parameters with such names are looked up or added, and are no operands of a GEMM.
_TABLES = re.compile(r"emb|pos(?!t)|token|bias|table|latent|A_log")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "num_selected_experts")


def other_work(module: nn.Module) -> str | None:
    """Returns why `convert` leaves the matrices of a module that is no linear layer, or None if it has none."""
    if not (matrices := _matrices(module)):
        return None
    if isinstance(module, _CONVOLUTIONS):
        return "a convolution"
    names = ", ".join(name if name.isprintable() else ascii(name) for name in matrices)
    if any(len(shape) == 3 for shape in matrices.values()):
        return f"3-D weights, as of experts, which are not linear layers: {names}"
    return f"it multiplies by weights of its own, outside a linear layer: {names}"


def fp8_share(model: nn.Module) -> float:
    """Returns the share of the work that is in converted layers or in Ottava's own modules."""
    work = dict(_work(model, (), 1.0))
    total = sum(work.values())
    return sum(amount for module, amount in work.items() if _is_fp8(module)) / total if total else 0.0


def _is_fp8(module: nn.Module) -> bool:
    if isinstance(module, WithGemms) and module._has_adapter_in_weights:
        return False
    return isinstance(module, ConvertedLinear if recognize.is_linear(module) else Scaled)


def _work(module: nn.Module, parents: tuple[nn.Module, ...], tokens: float) -> Iterator[tuple[nn.Module, float]]:
    """Yields each module with its own work. `tokens` is the share of all tokens that pass through `module`."""
    yield module, tokens * _multiply_adds(module)
    for name, child in module.named_children():
        if not (name == "parametrizations" and parametrize.is_parametrized(module)):
            is_routed = "expert" in name and "shared" not in name
            routed = _routed_share(adapters.unwrapped(child), (module, *parents)) if is_routed else 1.0
            yield from _work(child, (module, *parents), tokens * routed)


def _multiply_adds(module: nn.Module) -> int:
    weight = module._parameters.get("weight")
    if isinstance(module, nn.Linear) and (weight is None or not weight.is_floating_point() or not _matrices(module)):
        return module.in_features * module.out_features  # Its weight is computed, packed or flattened.
    return sum(map(math.prod, _matrices(module).values()))


def _matrices(module: nn.Module) -> dict[str, tuple[int, ...]]:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | parametrize.ParametrizationList):
        return {}
    parameters = {} if recognize.is_norm(module) else dict(module.named_parameters(recurse=False))
    shapes = {name: recognize.shape_of(p) for name, p in parameters.items() if not nn.parameter.is_lazy(p)}
    return {name: shape for name, shape in shapes.items() if sum(n > 1 for n in shape) > 1 and not _TABLES.search(name)}


def _routed_share(experts: nn.Module, parents: tuple[nn.Module, ...]) -> float:
    """Returns the share of the experts that one token visits, or 1 if the model does not say."""
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        count = len(experts)
    else:
        count = next((shape[0] for shape in _matrices(experts).values() if len(shape) == 3), 0)
    configs: list[Any] = [getattr(owner, "config", None) for owner in (experts, *parents)]
    owners = (experts, parents[0], *parents[0].children())
    # In a configuration, `top_k` may be that of sampling.
    found = [getattr(owner, name, None) for owner in owners for name in _TOP_K]
    found += [getattr(config, name, None) for config in configs for name in _TOP_K[1:]]
    return next((top_k / count for top_k in found if isinstance(top_k, int) and 0 < top_k <= count), 1.0)
