"""GroupedLinear, and the modules that pad its groups."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ottava._blocks import grouped, routing
from ottava._blocks.gemm import Affine
from ottava._blocks.routing import Route
from ottava._core import torch_internals
from ottava._core.groups import Runs
from ottava._core.sizes import ALIGNMENT, ceil_div
from ottava._core.tensors import require_dense
from ottava._nn import checks
from ottava._nn.gemm_module import GemmModule
from ottava._nn.module import Device, Initializer
from ottava._nn.moe.arguments import Counts, checked_counts, positive
from ottava._nn.moe.permutation import require_rows
from ottava._weights.stacked import stack_of
from ottava.recipe import DelayedScaling


class GroupedLinear(GemmModule):
    """`num_gemms` linear layers, each of which takes its own run of the input's rows, in one grouped GEMM."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__(1, name, fuse_wgrad_accumulation, groups=positive("num_gemms", num_gemms))
        checks.one_of("parallel_mode", parallel_mode, (None, "column", "row"))
        checks.unsupported(single_grouped_weight=single_grouped_weight, single_grouped_bias=single_grouped_bias)
        parallel = self._shard(parallel_mode is not None, tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        if parallel.size > 1 and bias:
            raise ValueError("GroupedLinear leaves the collectives to its caller, so with tp_size > 1 it has no bias")
        sizes = {"in_features": in_features, "out_features": out_features}
        sharded = "in_features" if parallel_mode == "row" else "out_features"
        sizes[sharded] = parallel.share(sharded, sizes[sharded])
        self.in_features, self.out_features = itertools.starmap(positive, sizes.items())
        self.num_gemms, self.parallel_mode, self.rng_tracker_name = int(num_gemms), parallel_mode, rng_tracker_name
        self.use_bias, self.return_bias, self.save_original_input = bias, return_bias, bool(save_original_input)
        self.weight_names = [f"weight{index}" for index in range(num_gemms)]
        self.bias_names = [f"bias{index}" for index in range(num_gemms)]
        for weight_name, bias_name in zip(self.weight_names, self.bias_names, strict=True):
            self._add_weight(weight_name, (self.out_features, self.in_features), init_method, params_dtype, device)
            self._add_bias(bias_name, self.out_features, bias, params_dtype, device)
        self._mark_sharded(int(parallel_mode == "row"), *self.weight_names)  # A caller may have divided the sizes.
        if parallel_mode == "column":
            self._mark_sharded(0, *self.bias_names)
        self._delay_wgrad(delay_wgrad_compute, self.weight_names)

    @torch_internals.not_compiled
    def forward(
        self,
        inp: Tensor,
        m_splits: Counts,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """Returns the result, followed by a list of the biases under `return_bias`.

        `m_splits` has the number of rows of each layer. As a tensor on the GPU it is never read by the host, and any
        rows after the last layer's give zeros.
        """
        checks.unsupported(out=out, dgrad_out=dgrad_out)
        require_dense("inp", inp)
        weights = [getattr(self, name) for name in self.weight_names]
        biases = [getattr(self, name) for name in self.bias_names] if self.use_bias else []
        for name, weight in zip(self.weight_names, weights, strict=True):
            checks.shaped(name, weight, self.out_features, self.in_features)
        for name, bias in zip(self.bias_names, biases, strict=False):
            checks.shaped(name, bias, self.out_features)
        x = checks.block_input(self, inp, self.in_features, *weights, *biases)
        tokens = x.shape[:-1].numel()
        runs = Runs.of_counts(checked_counts("m_splits", m_splits, self.num_gemms, tokens, x.device), tokens)

        plan = self._plan(x, weights[0], is_first_microbatch)
        groups = routing.lay_out(runs, plan.emulate)
        self._scaling.group_rows = groups.counts
        overwrite = self._overwrites_main_grad(is_first_microbatch)
        stack = stack_of(weights, plan.gemms[0].casts.weight, overwrite_main_grad=overwrite)
        affine = Affine(stack, () if self.return_bias else tuple(biases))
        y = grouped.grouped_linear(plan, grouped.Inputs(x, groups, affine, self.save_original_input and x is inp))
        if not self.return_bias:
            return y
        # They are copies, because FSDP frees the parameters.
        return y, list(torch.stack(biases).to(y.dtype) if biases else y.new_empty(self.num_gemms, 0))

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Does nothing, because scales are made when they are first used or loaded. Megatron calls it before a load."""

    def get_extra_state(self) -> Tensor:
        """Returns the scales. Megatron's subclass splits them by expert, so it gets the form that it can open."""
        saved, meta, encode = self._scaling.save(), self.fp8_meta, getattr(self, "_encode_extra_state", None)
        if encode is None:
            return super().get_extra_state()
        state: dict[str, Any] = {"recipe": None, "extra_fp8_variables": {}}
        if saved is not None and isinstance(meta.setdefault("recipe", DelayedScaling()), DelayedScaling):
            meta["recipe"] = state["recipe"] = DelayedScaling(amax_history_len=len(saved.amax_history_fwd))
            state |= {name: x.cpu() for name, x in saved._asdict().items()}
        meta["fp8_checkpoint"] = True
        meta.setdefault("recipe", None)
        return encode(state)

    def _check_saved(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        if f"{prefix}_extra_state1" not in state_dict:  # Megatron's hook has yet to join those of the experts.
            super()._check_saved(state_dict, prefix)

    def extra_repr(self) -> str:
        sizes = f"num_gemms={self.num_gemms}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.use_bias}"


class _Padding(nn.Module):
    """What `Fp8Padding` and `Fp8Unpadding` share. Ottava's own GEMMs need neither."""

    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms = positive("num_gemms", num_gemms)
        self.align_size = ALIGNMENT if align_size is None else positive("align_size", align_size)

    def _splits(self, m_splits: Sequence[int]) -> tuple[list[int], list[int]]:
        """Returns the rows of each group without its padding, and with it."""
        splits = list(map(operator.index, m_splits))
        checked_counts("m_splits", splits, self.num_gemms, None, torch.device("cpu"))
        return splits, [ceil_div(rows, self.align_size) * self.align_size for rows in splits]

    def _rows(self, inp: Tensor, count: int) -> Tensor:
        """Returns `inp` as a matrix, which must have this many rows."""
        require_dense("inp", inp)
        require_rows(rows := inp.flatten(0, -2) if inp.ndim > 2 else inp, count)
        return rows

    def _route(self, inp: Tensor, splits: list[int], padded: list[int]) -> Route:
        """Returns the route from the real rows to the padded ones."""
        counts = checked_counts("m_splits", splits, None, None, inp.device)
        groups = routing.lay_out(Runs(counts, None, (sum(splits), 1), sum(padded), self.align_size))
        return Route(groups.places, groups.sources)


class Fp8Padding(_Padding):
    """Pads each group of rows with zeros to a multiple of `align_size`, as Transformer Engine's GEMMs need."""

    @torch_internals.not_compiled
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Returns the padded rows, and the number of them in each group."""
        splits, padded = self._splits(m_splits)
        rows = self._rows(inp, sum(splits))
        if padded == splits:
            return inp, padded
        return routing.dispatch(rows, self._route(inp, splits, padded)), padded


class Fp8Unpadding(_Padding):
    """Removes the rows that `Fp8Padding` added."""

    @torch_internals.not_compiled
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> Tensor:
        """Returns the real rows. `m_splits` has the number of them in each group, without its padding."""
        splits, padded = self._splits(m_splits)
        rows = self._rows(inp, sum(padded))
        return inp if padded == splits else routing.combine(rows, self._route(inp, splits, padded))
