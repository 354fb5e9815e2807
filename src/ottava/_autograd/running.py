"""Run one pass of a block: directly, or from a tape if the block is so small that the host would hold it up."""

from collections.abc import Callable, Sequence
from typing import Any

from ottava._ops import twins
from ottava._scaling.plan import GemmPlan

# In multiply-adds of the block's first GEMM: a third of a millisecond on an H100. Above this the host keeps up anyway,
# and a direct run frees each tensor sooner.
_SMALL = 2e11

Pass = Callable[[Any, tuple[GemmPlan, ...], list[Any]], Sequence[Any]]


def is_small(tokens: int, weights: int) -> bool:
    return tokens * weights < _SMALL


def run(one_pass: Pass, spec: Any, gemms: tuple[GemmPlan, ...], tensors: list[Any]) -> Sequence[Any]:
    """`one_pass` may have no effect but on tensors. `spec` is plain data, with the fields `ops` and `small`."""
    if not spec.small or spec.ops is twins or gemms[0].has_side_effects:
        return one_pass(spec, gemms, tensors)
    key: list[Any] = [one_pass, spec]
    scalars: list[Any] = []
    for gemm in gemms:
        key.append(gemm.accumulation)
        for cast in gemm[:3]:
            key.append(cast and cast[:5])
            if cast:
                scalars += cast[5:]
    return spec.ops.repeat(lambda: one_pass(spec, gemms, tensors), tuple(key), tensors, scalars)


def for_backward(gemm: GemmPlan, casts_gradient: bool) -> GemmPlan:
    if gemm.live_grad is None and gemm.cache is None and gemm.shared is None:
        return gemm
    grad = gemm.live_grad() if casts_gradient and gemm.live_grad is not None else gemm.grad
    return GemmPlan(gemm.input, gemm.weight, grad, gemm.accumulation, watch=gemm.watch)
