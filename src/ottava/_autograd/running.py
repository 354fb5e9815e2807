"""Run the passes of a block: from tapes where the host could hold the GPU up, and otherwise directly.

A pass takes a spec, the plans of the block's GEMMs, and a list of tensors. It may have no effect but on tensors. The
spec is plain data, with the fields `ops`, `small` and `casts_gradients`. A forward pass returns its results and then
what it keeps. The backward pass is given the results' gradients and then what was kept.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ottava import _torch_internals
from ottava._autograd.steps import begin_backward
from ottava._ops import twins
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
    ctx.spec, ctx.gemms, ctx.views = spec, gemms, None
    if (split := _split(spec, gemms)) is None:
        made = forward(spec, gemms, tensors)
    else:
        # A checkpoint wants the same tensors from a recompute as from the original, which may not have had a tape.
        loose = results if spec.small and not _torch_internals.saved_tensors_are_hooked() else None
        key = forward, spec, split[0]
        made, ctx.views = spec.ops.repeat(lambda: forward(spec, gemms, tensors), key, tensors, split[1], loose)
    ctx.save_for_backward(*made[results:])
    return made[:results]


def run_backward(ctx: Any, backward: Pass, grads: Sequence[Tensor]) -> Sequence[Any]:
    spec, views, tensors = ctx.spec, ctx.views, [*grads, *begin_backward(ctx)]
    gemms = tuple(map(_for_backward, ctx.gemms, spec.casts_gradients))
    split = _split(spec, gemms) if spec.small else None
    if split is None and views is None:
        return backward(spec, gemms, tensors)

    def run() -> Sequence[Any]:
        return backward(spec, gemms, tensors if views is None else [*grads, *views.of(tensors[len(grads) :])])

    return run() if split is None else spec.ops.repeat(run, (backward, spec, views, split[0]), tensors, split[1])[0]


def _split(spec: Any, gemms: tuple[GemmPlan, ...]) -> tuple[tuple[Any, ...], list[Any]] | None:
    """The plans as plain data, and their scales and amaxes. None means that the pass cannot be taped."""
    if spec.ops is twins:
        return None
    key: list[Any] = []
    scalars: list[Any] = []
    for gemm in gemms:
        if gemm.has_side_effects:
            return None
        key.append(gemm.accumulation)
        for cast in gemm[:3]:
            key.append(cast and cast[:5])
            if cast:
                scalars += cast[5:]
    return tuple(key), scalars


def _for_backward(gemm: GemmPlan, casts_gradient: bool) -> GemmPlan:
    if gemm.live_grad is None and gemm.cache is None and gemm.shared is None:
        return gemm
    grad = gemm.live_grad() if casts_gradient and gemm.live_grad is not None else gemm.grad
    return GemmPlan(gemm.input, gemm.weight, grad, gemm.accumulation, watch=gemm.watch)
