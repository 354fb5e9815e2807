"""The one autograd function, which runs the passes of any block.

A forward pass takes a `Context` and a named tuple of inputs, and returns its outputs and a `Saved` dataclass. The
backward pass takes that dataclass and the outputs' gradients, and returns a named tuple in which each gradient has the
name of its input. A replay skips a pass's Python, so a pass with any effect but on tensors must turn replay off, as
`GemmPlan.replays_forward` does.

If a block has GEMMs, its `Saved` has `casts_gradients`: for each GEMM, whether backward casts its output's gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._blocks import saving, second_order
from ottava._blocks.tree import Flat, Structure, flatten, matching, unflatten
from ottava._core import torch_internals
from ottava._core.specs import Dropout
from ottava._core.tensors import new_seed
from ottava._ops import Ops, admission, reference, reference_grouped
from ottava._ops.reference import attention as reference_attention
from ottava._runtime.replay import PassResult
from ottava._scaling.plan import GemmPlan, Plan

# In multiply-adds of the block's first GEMM: a third of a millisecond on an H100. A larger block replays only its
# forward pass, where the GPU may be waiting. In backward the host keeps up, and a direct run frees each tensor sooner.
_SMALL = 2e11


def is_small(tokens: int, weights: int) -> bool:
    """Returns whether the host may take longer than the GPU over a block whose first GEMM has this many weights."""
    return tokens * weights < _SMALL


class Context(NamedTuple):
    """What a pass knows besides its inputs."""

    gemms: tuple[GemmPlan, ...]
    ops: Ops
    lean: bool
    differentiable: bool  # Whether gradients are enabled.

    @staticmethod
    def of(ops: Ops, plan: Plan) -> "Context":
        return Context(plan.gemms, ops, plan.lean, torch.is_grad_enabled())

    @property
    def key(self) -> tuple[Any, ...]:
        """The context's part of the key of a recording. `BlockFunction` adds any cached weights and `main_grad`."""
        return *[gemm.casts for gemm in self.gemms], *self[1:]

    def gradient_dtype(self, x: Tensor | None) -> torch.dtype | None:
        """Returns the dtype of an input's gradient, or None if it needs none."""
        return x.dtype if self.differentiable and x is not None and x.requires_grad else None


class Block(NamedTuple):
    """The passes of a block."""

    forward: Callable[[Context, Any], tuple[Any, Any]]
    backward: Callable[[Context, Any, Sequence[Tensor]], Any]
    formula: second_order.Formula | None = None  # The block in plain PyTorch, for a second derivative.
    replays: bool = True  # Whether its launches may be recorded.


class BlockCall(NamedTuple):
    """A block that is ready to run on its inputs."""

    block: Block
    context: Context
    inputs: Flat
    small: bool = True  # See `is_small`.
    unfinished: list[Callable[[], Tensor]] | None = None  # Where the autograd function leaves a `LastStep`.

    def apply(self, activations: Sequence[Tensor] = (), are_saved: bool = False) -> Any:
        """Runs the block, and returns its one output or a tuple of them.

        Given the `activations` among its inputs, it also has a second derivative. `are_saved` says that the block saves
        those for backward anyway. See `second_order.allow`.
        """
        y = BlockFunction.apply(self, *self.inputs.tensors)
        if activations:
            second_order.allow(y[0] if type(y) is tuple else y, self.inputs.tensors, activations, are_saved)
        return _Finish.apply(y, self.unfinished.pop()) if self.unfinished else y


class LastStep(NamedTuple):
    """What a forward pass returns in place of its one output, to have it made by a second autograd node.

    A checkpoint stops recomputing once the last tensor has been saved. So a step that runs after the block has saved
    its tensors is left out if nothing needs its result, and at the end of a layer nothing does.
    """

    run: Callable[..., Tensor]  # Gives the output from the `ops` and the `arguments`.
    arguments: tuple[Any, ...]
    shape: torch.Size
    dtype: torch.dtype


def may_be_checkpointed() -> bool:
    """Returns whether a `LastStep` may pay, because a checkpoint may have hooks on the tensors that are saved now."""
    return torch.is_grad_enabled() and torch_internals.saved_tensors_are_hooked()


class _Finish(torch_internals.Function):
    """Runs a `LastStep`. The block has returned a stand-in for its result, which gets the gradient."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, step: Callable[[], Tensor]) -> Tensor:
        return step().view(stand_in.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Note(NamedTuple):
    """What backward must know of the forward pass, apart from tensors."""

    saved: Structure
    casts_gradients: tuple[bool, ...]  # For each GEMM, whether backward will cast the gradient of its output.
    last_step: Structure | None  # If there is one, the outputs are its tensors.


@saving.checks_later_hooks
class BlockFunction(torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, call: BlockCall, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        block, context, (structure, _), small, unfinished = call
        inputs = admitted(context.ops, tensors)

        def run() -> PassResult:
            outputs, saved = block.forward(context, unflatten(structure, inputs))
            last_step, outputs = flatten(outputs) if type(outputs) is LastStep else (None, outputs)
            flat = flatten(saved)
            note = _Note(flat.structure, getattr(saved, "casts_gradients", ()), last_step)
            return PassResult(outputs, flat.tensors, note)

        key = block, context.key, structure, tuple([x.requires_grad for x in tensors])
        if not (block.replays and all(gemm.replays_forward for gemm in context.gemms)):
            result = run()
        else:
            # A checkpoint wants the same tensors from a recompute as from the original, which may not have been
            # replayed.
            bundle = small and not torch_internals.saved_tensors_are_hooked()
            state = [x for gemm in context.gemms for x in (*gemm.input_slot, *gemm.weight_slot)]
            read: list[Tensor] = inputs
            replay_key: tuple[Any, ...] = key
            if any(gemm.cache is not None for gemm in context.gemms):  # The pass reads weights that were kept.
                kept = flatten(tuple([gemm.kept_weight for gemm in context.gemms]))
                read, replay_key = inputs + kept.tensors, (*key, kept.structure)
            result = context.ops.replay(run, replay_key, read, state, bundle, small)
        ctx.block, ctx.context, ctx.structure, ctx.small, ctx.key = block, context, structure, small, key
        ctx.note, ctx.views = result.note, result.views
        saving.save(ctx, result.saved)
        if unfinished is not None:
            step = unflatten(result.note.last_step, result.outputs)
            unfinished.append(partial(step.run, context.ops, *step.arguments))
            return tensors[0].new_empty_strided(step.shape, [0] * len(step.shape), dtype=step.dtype)
        # Autograd forbids changing in place a view that a custom function returns.
        outputs = [y if torch_internals.base_of(y) is None else y.detach() for y in result.outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        block, context, note, views, count = ctx.block, ctx.context, ctx.note, ctx.views, len(grads)

        def saved_from(tensors: Sequence[Tensor]) -> Any:
            return unflatten(note.saved, tensors if views is None else views.of(tensors))

        if second_order.is_needed(ctx, grads):
            return None, *second_order.gradients(ctx, saved_from(saving.restore(ctx)), grads)
        if torch.is_grad_enabled():
            raise NotImplementedError("Ottava's modules have no second derivative, so create_graph=True cannot be used")
        inputs = admitted(context.ops, [*grads, *saving.restore(ctx)])
        slots = [
            gemm.claim_grad_slot() if casts_gradient and gemm.claim_grad_slot else gemm.grad_slot
            for gemm, casts_gradient in zip(context.gemms, note.casts_gradients, strict=True)
        ]
        main_grads = tuple([gemm.claim_main_grad() if gemm.claim_main_grad else None for gemm in context.gemms])

        def run() -> PassResult:
            claimed = zip(context.gemms, slots, main_grads, strict=True)
            gemms = tuple(gemm._replace(grad_slot=slot, main_grad=into) for gemm, slot, into in claimed)
            saved = saved_from(inputs[count:])
            del inputs[count:]  # From here on, `saved` alone holds them.
            return PassResult(
                list(matching(ctx.structure, block.backward(context._replace(gemms=gemms), saved, inputs)))
            )

        if views is None and not (ctx.small and all(gemm.replays_backward for gemm in context.gemms)):
            return None, *run().outputs
        key = views or ("backward", ctx.key, note)  # The views belong to one forward recording, and so identify it.
        used, fixed = inputs, [x for slot in slots for x in slot]
        if views is not None and saving.keeps_layouts(ctx):  # The saved tensors' layouts then follow from the key.
            used, fixed = inputs[:count], inputs[count:] + fixed
        if any(main_grads):
            written = flatten(main_grads)
            key, used = (key, written.structure), used + written.tensors
        return None, *context.ops.replay(run, key, used, fixed, False).outputs


def admitted(ops: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors in a form that `ops` can read. Plain PyTorch reads any."""
    if ops is reference or ops is reference_attention or ops is reference_grouped:
        return list(tensors)
    if torch_internals.graph_is_traced():
        raise NotImplementedError(
            "Ottava's kernels cannot be traced: the graph would leave them out. Use torch.compile"
        )
    return admission.admit(tensors)


def new_dropout(rate: float, device: torch.device) -> Dropout | None:
    """Returns dropout with a new seed, or None for a rate of zero."""
    return Dropout(new_seed(device), float(rate)) if rate else None
