"""One layer of experts, built three ways: in plain PyTorch, from `GroupedLinear`s as Megatron does, and as `Experts`.

A token's experts depend only on its position, so that every rung routes alike whatever its rounding.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ottava
from ottava._tools.bench.settings import DTYPE, Work

_ALIGNMENT = 16  # Transformer Engine's GEMMs need each expert's rows padded to this.


def routing(work: Work, device: torch.device) -> dict[str, Tensor]:
    """Returns the experts `[sequence, top_k]` of each position, and their weights."""
    scores = torch.randn(work.sequence, work.experts, generator=torch.Generator().manual_seed(0), device="cpu")
    best, chosen = scores.to(device).topk(work.top_k)
    return {"chosen": chosen, "weights": best.softmax(1)}


def _weighted_swiglu(preact: Tensor, weights: Tensor) -> Tensor:
    gate, up = preact.chunk(2, 1)
    return F.silu(gate) * up * weights[:, None].to(preact.dtype)


class BaselineExperts(nn.Module):
    """Sorts the tokens by expert, and multiplies them with PyTorch's grouped GEMM."""

    def __init__(self, work: Work, device: torch.device) -> None:
        super().__init__()
        self.fc1_weight = nn.Parameter(torch.empty(work.experts, 2 * work.ffn, work.hidden, dtype=DTYPE, device=device))
        self.fc2_weight = nn.Parameter(torch.empty(work.experts, work.hidden, work.ffn, dtype=DTYPE, device=device))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        (experts, order), top_k = chosen.repeat(len(x), 1).flatten().sort(), chosen.shape[1]
        ends = torch.searchsorted(experts, torch.arange(len(self.fc1_weight), device=x.device), right=True).int()
        preact = F.grouped_mm(x.flatten(0, 1)[order // top_k], self.fc1_weight.mT, offs=ends)
        hidden = _weighted_swiglu(preact, weights.repeat(len(x), 1).flatten()[order])
        rows = F.grouped_mm(hidden, self.fc2_weight.mT, offs=ends)
        return x + rows[order.argsort()].view(*x.shape[:2], top_k, -1).sum(2)


class FusedExperts(ottava.Experts):
    def __init__(self, work: Work, device: torch.device) -> None:
        super().__init__(work.experts, work.hidden, work.ffn, params_dtype=DTYPE, device=device)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        return x + super().forward(x, chosen.expand(len(x), -1, -1), weights.expand(len(x), -1, -1))


class GroupedLinears(nn.Module):
    """The permutation and two `GroupedLinear`s of a `library`, which is Ottava or Transformer Engine."""

    def __init__(self, library: Any, work: Work, device: torch.device) -> None:
        super().__init__()
        self.library, options = library, {"bias": False, "params_dtype": DTYPE, "device": device}
        self.fc1 = library.GroupedLinear(work.experts, work.hidden, 2 * work.ffn, **options)
        self.fc2 = library.GroupedLinear(work.experts, work.ffn, work.hidden, **options)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        library, tokens = self.library, x.flatten(0, 1)
        probs = weights.new_zeros(len(chosen), self.fc1.num_gemms).scatter(1, chosen, weights).repeat(len(x), 1)
        mask = (probs > 0).int()
        rows, probs, row_id_map, offsets, counts = library.moe_permute_and_pad_with_probs(
            tokens, probs, mask, mask.sum(0), _ALIGNMENT
        )
        splits = counts.tolist()
        rows = self.fc2(_weighted_swiglu(self.fc1(rows, splits), probs), splits)
        return x + library.moe_unpermute(rows, row_id_map, restore_shape=tokens.shape, pad_offsets=offsets).view(
            x.shape
        )


class Stacked:
    """Stands for the baseline's 3-D weight in a `GroupedLinear`, which has a parameter for each expert."""

    def __init__(self, layer: nn.Module) -> None:
        self._parts = list(layer.parameters())

    def copy_(self, weights: Tensor) -> None:
        for part, weight in zip(self._parts, weights, strict=True):
            part.copy_(weight)

    @property
    def grad(self) -> Tensor:
        return torch.stack([torch.zeros_like(part) if part.grad is None else part.grad for part in self._parts])

    @grad.setter
    def grad(self, _: None) -> None:
        for part in self._parts:
            part.grad = None


def parameters_by_baseline_name(layers: nn.ModuleList) -> dict[str, Any]:
    """Returns the weights of layers of experts, with names that do not depend on the kind of layer."""
    return {
        f"{index}.{gemm}.weight": Stacked(getattr(layer, gemm))
        if hasattr(layer, gemm)
        else getattr(layer, f"{gemm}_weight")
        for index, layer in enumerate(layers)
        for gemm in ("fc1", "fc2")
    }
