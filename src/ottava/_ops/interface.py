"""The operations that the blocks are built from. `cuda` implements them with kernels, and `reference` in plain PyTorch.

A tensor is a contiguous matrix `[tokens, width]` unless an operation says otherwise. `dtype` is that of a result in
high precision: the block's, or for wgrad the gradient's. "The outputs of" a matrix are its `Outputs`: the rowwise and
columnwise operands and the partial sums that `spec` asks for.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from ottava._core.adam import AdamStep, AdamTensors
from ottava._core.groups import Groups, Runs
from ottava._core.operands import Accumulate, MainGrad, Operand, Outputs, OutputSpec, SavedPreact
from ottava._core.specs import (
    Activation,
    CrossEntropy,
    Dropout,
    Heads,
    Norm,
    QKSteps,
    Rotary,
    ScaleUpdate,
    WeightedActivation,
)
from ottava._ops.pattern import AttentionResult, Cache, Gradients, Pattern
from ottava._runtime.replay import PassResult

SumJobs = Sequence[tuple[Tensor, torch.dtype]]  # Partial sums `[parts, width]`, each with the dtype of its total.
SavePreact = Literal["nothing", "plain", "compressed"]


class Replaying(Protocol):
    def replay(
        self,
        run: Callable[[], PassResult],
        key: Hashable,
        inputs: Sequence[Tensor],
        fixed: Sequence[Tensor | None],
        bundle: bool,
        small: bool = True,
    ) -> PassResult:
        """Returns the result of `run()`, perhaps by repeating its recorded launches. See `_runtime/replay`."""


class Ops(Replaying, Protocol):
    def cast(self, x: Tensor, dtype: torch.dtype, spec: OutputSpec, dropout: Dropout | None = None) -> Outputs:
        """Returns the outputs of `x`, after dropout if there is any."""

    def cast_stacked(self, parts: Sequence[Tensor], dtype: torch.dtype, spec: OutputSpec) -> Outputs:
        """Returns the outputs of the matrix that has these parts one below another."""

    def widen(self, weight: Operand, dtype: torch.dtype) -> Tensor:
        """Returns the values of a stored weight in high precision."""

    def transpose(self, operand: Operand) -> Operand:
        """Returns the columnwise copy of a stored weight or of all-gathered tokens, with the same FP8 values."""

    def join_stored(self, parts: Sequence[Operand]) -> Operand:
        """Returns stored weights one below another, with the smallest of their scales.

        Each has one scale, which is a power of two. So no value changes unless it becomes subnormal.
        """

    def gemm(
        self,
        a: Operand,
        b: Operand,
        dtype: torch.dtype,
        accumulate: Accumulate,
        bias: Tensor | None = None,
        dropout: Dropout | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns `residual + dropout(a @ b.T + bias)`.

        If `a` is in high precision, `b` may still be a stored weight.
        """

    def gemm_into(self, a: Operand, b: Operand, accumulate: Accumulate, into: MainGrad) -> None:
        """Adds `a @ b.T` to the parts of `into`, or writes it over them."""

    def gemm_activate(
        self,
        a: Operand,
        b: Operand,
        dtype: torch.dtype,
        accumulate: Accumulate,
        bias: Tensor | None,
        f: Activation,
        spec: OutputSpec,
        save: SavePreact,
        addend: Tensor | None = None,
    ) -> tuple[Outputs, SavedPreact | None]:
        """Returns the outputs of `f(a @ b.T + bias + addend)`, and the input of `f` as `save` asks."""

    def activate(self, preact: SavedPreact, dtype: torch.dtype, f: Activation, spec: OutputSpec) -> Outputs:
        """Returns the outputs of `f(preact)`."""

    def activate_backward(self, grad: Tensor, f: Activation, preact: SavedPreact) -> Tensor:
        """Returns the gradient of the input of `f`, given that of its result."""

    def gemm_activate_backward(
        self,
        a: Operand,
        b: Operand,
        dtype: torch.dtype,
        accumulate: Accumulate,
        f: Activation,
        preact: SavedPreact,
        spec: OutputSpec,
        addend: Tensor | None = None,
    ) -> Outputs:
        """Returns the outputs of the gradient of the input of `f`, given `a @ b.T + addend` as that of its result."""

    def normalize(self, x: Tensor, norm: Norm, spec: OutputSpec) -> tuple[Outputs, Tensor]:
        """Returns the outputs of `norm(x)`, and statistics `[2, aligned(tokens)]`: reciprocal deviations, then means.

        In FP8 it makes the rowwise output only.
        """

    def renormalize_and_sum(
        self, x: Tensor, norm: Norm, stats: Tensor, spec: OutputSpec, jobs: SumJobs
    ) -> tuple[Outputs, list[Tensor]]:
        """Returns any outputs of `norm(x)` from its statistics, and in the same launch what `sum_partials` returns."""

    def normalize_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, stats: Tensor, residual_grad: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the gradient of `x` plus `residual_grad`, and partial sums of the parameters' gradients."""

    def sum_partials(self, jobs: SumJobs) -> list[Tensor]:
        """Returns the total of each matrix of partial sums."""

    def split_heads(self, packed: Tensor, heads: Heads, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values `[batch, heads, sequence, dim]` from a packed projection of 3 dimensions."""

    def merge_heads(
        self, query: Tensor, key: Tensor, value: Tensor, heads: Heads, rotary: Rotary | None, spec: OutputSpec
    ) -> Outputs:
        """Returns the outputs of the gradient of the packed projection, from those of `split_heads`' results."""

    def prepare_qk(self, packed: Tensor, heads: Heads, steps: QKSteps) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what `split_heads` does, after these steps. `packed` is batch first, and not interleaved."""

    def prepare_qk_backward(
        self, grads: Sequence[Tensor], packed: Tensor | None, heads: Heads, steps: QKSteps, spec: OutputSpec
    ) -> tuple[Outputs, Tensor | None, Tensor | None]:
        """Returns the outputs of the gradient of `packed`, and partial sums of those of the norm's two weights.

        `grads` are those of the queries, keys and values. Only a norm needs `packed` itself.
        """

    def cross_entropy(
        self, logits: Tensor, target: Tensor, loss: CrossEntropy, grad: Tensor | None, upstream: Tensor | None
    ) -> Tensor:
        """Returns each row's loss in FP32, which is NaN if its target is out of range.

        It writes the gradient of the logits to `grad`, which may be `logits` itself. `upstream` has the gradient of
        each row's loss, or is None for ones.
        """

    def update_scales(self, states: Sequence[tuple[Tensor, Tensor]], update: ScaleUpdate) -> Tensor:
        """Advances each `(scale [slots], history [length, slots])` in place, and returns the old scales end to end.

        A slot whose row 0 is zero stays as it is.
        """

    def one_step(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Returns `function(x)`, which a replay calls again as a whole. This is how a pass runs a collective."""


class GroupedOps(Replaying, Protocol):
    """The operations on grouped matrices, whose layout `_core/groups.py` describes.

    Where a format has one scale for a tensor, each group has its own. An operand's `scales` are then `[groups, 2]`, and
    the tensors of a `Cast` are vectors. A group whose delayed scale is 1 takes its scale from its current amax.
    """

    def gather(self, x: Tensor, groups: Groups, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
        """Returns the outputs of the grouped matrix in which each row is its token's row of `x`."""

    def cast_groups(self, parts: Sequence[Tensor], count: int, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
        """Returns the outputs of the grouped matrix of `count` equal weights, given one by one or one below another."""

    def activate(
        self,
        preact: SavedPreact,
        f: WeightedActivation,
        groups: Groups,
        dtype: torch.dtype,
        spec: OutputSpec,
        save: bool,
    ) -> tuple[Outputs, SavedPreact | None]:
        """Returns the outputs of `f(preact)`, and if it is to `save`, `preact` compressed."""

    def activate_backward(
        self, grad: Tensor, preact: SavedPreact, f: WeightedActivation, groups: Groups, spec: OutputSpec
    ) -> tuple[Outputs, Tensor]:
        """Returns the outputs of the gradient of `preact`, and the gradient of the weights of `f`."""

    def gemm(
        self,
        a: Operand,
        b: Operand,
        groups: Groups,
        width: int,
        along_depth: bool,
        dtype: torch.dtype,
        accumulate: Accumulate,
        bias: Tensor | None = None,
        by_token: bool = False,
    ) -> Tensor:
        """Returns the grouped matrix `a @ b.T + bias` of this width, where each group has its own `b` and `bias`.

        The groups' parts of `b` are equal, and may be padded. They lie one below another, or with `along_depth` side by
        side along K. If the tokens were sorted by group already, the result can be `by_token`: it then has a row for
        each token, with zeros for those in no group.
        """

    def wgrad(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> Tensor:
        """Returns `a @ b.T` for each group, one below another. Both are columnwise, and FP8 sums are promoted."""

    def wgrad_into(self, a: Operand, b: Operand, groups: Groups, into: MainGrad) -> None:
        """Adds the result of `wgrad` to the parts of `into`, of which each group has one, or writes it over them."""

    def lay_out(self, runs: Runs) -> Groups:
        """Returns where each choice lies in the grouped matrix."""

    def reorder(self, sizes: Tensor, order: Tensor, height: int) -> Tensor:
        """Returns in int32 where each of `height` rows comes from, when chunks of these sizes are put in this order."""

    def invert(self, places: Tensor, height: int) -> Tensor:
        """Returns, for each of `height` rows, the index in the flattened `places` that names it, or -1 if none does."""

    def take(self, x: Tensor, sources: Tensor, choices: int = 1, weights: Tensor | None = None) -> Tensor:
        """Returns `x[sources // choices]`, times the flattened FP32 `weights[sources]`.

        `x` is a matrix or a vector. A source that is out of range gives zeros.
        """

    def combine(self, rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
        """Returns each token's sum of the rows that its int32 `places` name, times its FP32 `weights`.

        A place that is out of range adds nothing.
        """

    def row_dots(self, rows: Tensor, x: Tensor, sources: Tensor, choices: int) -> Tensor:
        """Returns in FP32 the dot product of each row with the same row of `take(x, sources, choices)`."""


class AttentionOps(Protocol):
    """An attention backend, over tensors `[batch, heads, tokens, dim]`."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None
    ) -> AttentionResult:
        """Returns the result of attention, with its log-sum-exp."""

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pattern: Pattern,
        dropout: Dropout | None,
        result: AttentionResult,
        for_bias: bool,
    ) -> Gradients:
        """Returns the gradients of the inputs. That of the pattern's bias is computed only `for_bias`."""


class FullAttentionOps(AttentionOps, Protocol):
    """An attention backend that serves every pattern, and also the steps around attention."""

    def rotate(self, x: Tensor, angles: Tensor, interleaved: bool, backward: bool) -> Tensor:
        """Returns the rotary embedding of `x` or its adjoint, by FP32 `angles` `[batch or 1, tokens, channels]`."""

    def append(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Cache, pattern: Pattern, rotary: Rotary | None
    ) -> Tensor:
        """Writes new keys and values at the end of each sequence in `cache`, and returns the rotated queries."""

    def attend_to_cache(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Cache,
        pattern: Pattern,
        rotary: Rotary | None,
        dropout: Dropout | None,
    ) -> Tensor:
        """Appends the new keys and values to `cache`, and returns attention to all that it then holds.

        Queries come as `[batch, groups, group_size, tokens, dim]`. They and the keys are rotated by their place in the
        cache.
        """


class OptimizerOps(Protocol):
    def adam(self, parameters: Sequence[AdamTensors], step: AdamStep) -> None:
        """Takes one step of Adam in place, for parameters that are on one device."""
