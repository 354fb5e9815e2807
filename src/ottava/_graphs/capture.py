"""Warms a callable up and captures it, leaving no trace in its state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ottava._core import torch_internals
from ottava._core.tensors import is_under_megatron_fsdp
from ottava._nn.gemm_module import GemmModule
from ottava._nn.scaled import Scaled
from ottava._runtime import hardware
from ottava._scaling.scales import PendingUpdate, Scales
from ottava._scaling.state import ModuleScaling
from ottava.recipe import DelayedScaling


def parameters_of(function: Callable[..., Any]) -> list[nn.Parameter]:
    return list(function.parameters()) if isinstance(function, nn.Module) else []


def modules_of(function: Callable[..., Any]) -> list[nn.Module]:
    return list(function.modules()) if isinstance(function, nn.Module) else []


def scalings_of(function: Callable[..., Any]) -> list[ModuleScaling]:
    return [module._scaling for module in modules_of(function) if isinstance(module, Scaled)]


def scales_in(function: Callable[..., Any]) -> list[Scales]:
    return [scales for scaling in scalings_of(function) for scales in scaling.both_scales()]


def accumulating_weights(modules: list[nn.Module]) -> list[Any]:
    """Returns the weights whose gradient goes into their `main_grad`."""
    owners = (m for m in modules if isinstance(m, GemmModule) and m.fuse_wgrad_accumulation)
    weights = [p for owner in owners for p in owner.parameters(recurse=False) if p.ndim == 2 and p.requires_grad]
    if any(map(is_under_megatron_fsdp, weights)):
        raise NotImplementedError("A CUDA graph cannot add to main_grad under Megatron-FSDP, which moves that buffer")
    return [weight for weight in weights if isinstance(getattr(weight, "main_grad", None), Tensor)]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


@contextmanager
def restoring(functions: Sequence[Callable[..., Any]]) -> Iterator[None]:
    """Puts back the scales, the buffers, each `main_grad` and the random generator, in place."""
    buffers = [(b, b.clone()) for f in functions if isinstance(f, nn.Module) for b in f.buffers()]
    weights = [weight for function in functions for weight in accumulating_weights(modules_of(function))]
    buffers += [(weight.main_grad, _copy(weight.main_grad)) for weight in weights]
    marks = [(w, w.grad_added_to_main_grad) for w in weights if hasattr(w, "grad_added_to_main_grad")]
    snapshots = {scales: scales.snapshot() for function in functions for scales in scales_in(function)}
    try:
        with torch.random.fork_rng([torch.cuda.current_device()]):
            yield
    finally:
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)
        for weight, mark in marks:
            weight.grad_added_to_main_grad = mark
        for scales in (scales for function in functions for scales in scales_in(function)):
            snapshots.get(scales, scales.reset)()


@contextmanager
def _keeping_no_weights(scalings: Sequence[ModuleScaling]) -> Iterator[None]:
    """Keeps a graph from reading the FP8 weights that `is_first_microbatch` kept, and from leaving its own there."""
    for scaling in scalings:
        scaling.clear_caches()
    try:
        yield
    finally:
        for scaling in scalings:
            scaling.clear_caches()


def _require_on_gpu(leaves: list[Any]) -> None:
    if any(isinstance(leaf, Tensor) and not leaf.is_cuda for leaf in leaves):
        raise ValueError("Every tensor among the sample arguments must be on the GPU")


class Capture:
    """The two graphs of one callable, and the tensors that they read and write."""

    def __init__(
        self,
        function: Callable[..., Any],
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        region: Callable[[], AbstractContextManager[Any]],
        allow_unused: bool,
    ) -> None:
        self.function, self.forward, self._region = function, forward, region
        # Autograd gets no gradient for a weight that accumulates.
        self._allow_unused = allow_unused or bool(accumulating_weights(modules_of(function)))
        leaves, self.input_structure = torch_internals.flatten((tuple(args), dict(sorted(kwargs.items()))))
        _require_on_gpu(leaves)
        self.leaves = [
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in leaves
        ]
        self.inputs = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.parameters = parameters_of(function)
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    def warm_up(self) -> None:
        """Runs the callable with random gradients, so that every scale has a history and capture takes one-pass
        kernels.
        """
        self._run_forward()
        self._run_backward([torch.randn_like(y) if y.requires_grad else None for y in self.outputs], False)

    def capture_forward(self, pool: Any, stream: torch.cuda.Stream) -> None:
        self.delayed_slots = list(self._warm_slots())
        with hardware.capture(self.forward_graph, stream, pool):
            self._run_forward()
        called = dict(self.calls)
        # Training ends a calibration, so those that have outlasted the warm-up run under `no_grad`.
        self.calibrated = {
            scaling for scaling in called if any(scales.is_calibrated for scales in scaling.both_scales())
        }
        modules = (module for module in modules_of(self.function) if isinstance(module, Scaled))
        self.accumulating = accumulating_weights([module for module in modules if module._scaling in called])

    def capture_backward(self, pool: Any, stream: torch.cuda.Stream, retain: bool) -> None:
        self.output_grads = [torch.empty_like(y) if y.requires_grad else None for y in self.outputs]
        if any(y.requires_grad for y in self.outputs):
            with hardware.capture(self.backward_graph, stream, pool):
                self.grads = self._run_backward(self.output_grads, retain)

    def release(self) -> None:
        """Frees the graphs, and the tensors that they read and write."""
        self.forward_graph.reset()
        self.backward_graph.reset()
        self.outputs: list[Any] = []
        self.leaves, self.inputs, self.output_grads, self.grads = [], [], [], []

    def _warm_slots(self) -> Iterator[tuple[Scales, set[int], PendingUpdate]]:
        """Returns the delayed scales that the graph assumes to have a history."""
        for scaling, call in self.calls:
            if isinstance(call.recipe, DelayedScaling):
                for scales, fp8_max in zip(scaling.both_scales(), call.recipe.fp8_format.value, strict=True):
                    warm, update = scales.warm_slots, PendingUpdate(call.recipe, fp8_max, emulate=False)
                    if warm and not scales.is_stale and scales.were_made_for(update):
                        yield scales, warm, update

    def _run_forward(self) -> None:
        args, kwargs = torch_internals.unflatten(self.leaves, self.input_structure)
        earlier = {scaling: scaling.latest for scaling in scalings_of(self.function)}
        with _keeping_no_weights(list(earlier)), self._region():
            result = self.forward(*args, **kwargs)
        self.calls = [(s, s.latest) for s, latest in earlier.items() if s.latest is not None and s.latest is not latest]
        leaves, self.output_structure = torch_internals.flatten(result)
        self.outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.constants = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def _run_backward(self, output_grads: Sequence[Tensor | None], retain: bool) -> list[Tensor | None]:
        """Returns the gradients of the inputs and then of the parameters. The outputs lose their history."""
        outputs, self.outputs = [y for y in self.outputs if y.requires_grad], [y.detach() for y in self.outputs]
        sources = [*self.inputs, *self.parameters]
        if not outputs:
            return [None] * len(sources)
        wanted, given = [x for x in sources if x.requires_grad], [grad for grad in output_grads if grad is not None]
        grads = iter(torch.autograd.grad(outputs, wanted, given, retain, allow_unused=self._allow_unused))
        return [next(grads) if x.requires_grad else None for x in sources]
