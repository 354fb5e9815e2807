"""Run the passes of a block: from tapes where the host could hold the GPU up, and otherwise directly.

A pass takes a spec, the plans of the block's GEMMs, and a list of tensors. It may have no effect but on tensors. The
spec is plain data, with the fields `ops`, `small` and `casts_gradients`. A forward pass returns its results and then
what it keeps. The backward pass is given the results' gradients and then what was kept.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ottava import _torch_internals
from ottava._autograd import saving
from ottava._autograd.steps import admitted, begin_backward
from ottava._ops import twins
from ottava._records import Cast
from ottava._scaling.plan import GemmPlan

# In multiply-adds of the block's first GEMM: a third of a millisecond on an H100. A larger block has a tape only for
# its forward, where the GPU may be waiting. In backward the host keeps up, and a direct run frees each tensor sooner.
_SMALL = 2e11

Pass = Callable[[Any, tuple[GemmPlan, ...], list[Any]], Sequence[Any]]


class Call(NamedTuple):
    """A block that is ready to run: its autograd function, and that function's plain arguments and tensors."""

    function: Any
    options: tuple[Any, ...]
    tensors: Sequence[Any]

    def apply(self) -> Any:
        return self.function.apply(*self.options, *self.tensors)


def is_small(tokens: int, weights: int) -> bool:
    return tokens * weights < _SMALL


def is_small_layer(tokens: int, weights: int) -> bool:
    """`weights` counts all of a layer's. It is small up to 8 ms for both passes: what its blocks can cost the host."""
    return is_small(tokens, weights // 7)


def run_forward(
    ctx: Any, forward: Pass, spec: Any, gemms: tuple[GemmPlan, ...], tensors: list[Any], results: int = 1
) -> Sequence[Any]:
    """Its results. What it keeps goes into `ctx`."""
    tensors = admitted(spec.ops, tensors)
    key: list[Any] = [spec]
    casts: list[Cast | None] = []
    has_side_effects = False
    for gemm in gemms:
        has_side_effects = has_side_effects or gemm.has_side_effects
        key += gemm.accumulation, gemm.input and gemm.input.rule, gemm.weight and gemm.weight.rule, gemm.grad
        casts += gemm.input, gemm.weight
    ctx.spec, ctx.gemms, ctx.key, views = spec, gemms, tuple(key), None
    if spec.ops is twins or has_side_effects:
        made = forward(spec, gemms, tensors)
    else:
        # A checkpoint wants the same tensors from a recompute as from the original, which may not have had a tape.
        loose = results if spec.small and not _torch_internals.saved_tensors_are_hooked() else None
        run = partial(forward, spec, gemms, tensors)
        made, views = spec.ops.repeat(run, (forward, ctx.key), tensors, _scalars(casts), loose)
    ctx.views = views
    saving.save(ctx, made[results:])
    return made[:results]


def run_backward(ctx: Any, backward: Pass, grads: Sequence[Tensor]) -> Sequence[Any]:
    spec, gemms, views = ctx.spec, ctx.gemms, ctx.views
    tensors = begin_backward(ctx, spec.ops, grads)
    casts = [
        gemm.live_grad() if casts_gradient and gemm.live_grad else gemm.grad
        for gemm, casts_gradient in zip(gemms, spec.casts_gradients, strict=True)
    ]

    def run() -> Sequence[Any]:
        plans = (
            GemmPlan(gemm.input, gemm.weight, cast, gemm.accumulation, watch=gemm.watch)
            for gemm, cast in zip(gemms, casts, strict=True)
        )
        count = len(grads)
        return backward(spec, tuple(plans), tensors if views is None else tensors[:count] + views.of(tensors[count:]))

    if views is None and (not spec.small or spec.ops is twins or any(gemm.watch for gemm in gemms)):
        return run()
    key = views or (backward, ctx.key)  # Only one forward tape gives these views, so they stand for its key.
    return spec.ops.repeat(run, key, tensors, _scalars(casts))[0]


def _scalars(casts: list[Cast | None]) -> list[Tensor | None]:
    return [scalar for cast in casts if cast for scalar in (cast.scale, cast.amax)]
