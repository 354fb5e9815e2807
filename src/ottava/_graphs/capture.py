"""Warm a callable up and capture it, leaving no trace in its state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ottava import _device, _torch_internals
from ottava._nn.scaled import Scaled
from ottava._scaling.scales import Scales


def parameters_of(function: Callable[..., Any]) -> list[nn.Parameter]:
    return list(function.parameters()) if isinstance(function, nn.Module) else []


def modules_of(function: Callable[..., Any]) -> list[nn.Module]:
    return list(function.modules()) if isinstance(function, nn.Module) else []


def scales_in(function: Callable[..., Any]) -> list[Scales]:
    modules = modules_of(function)
    return [scales for module in modules if isinstance(module, Scaled) for scales in module._scaling.both_scales()]


@contextmanager
def restoring(functions: Sequence[Callable[..., Any]]) -> Iterator[None]:
    """Put back the scales, the buffers and the random generator, in place."""
    buffers = [(b, b.clone()) for f in functions if isinstance(f, nn.Module) for b in f.buffers()]
    before = {s: (s.scale.cpu(), s.amax_history.cpu(), s.stale) for f in functions for s in scales_in(f)}
    try:
        with torch.random.fork_rng([torch.cuda.current_device()]):
            yield
    finally:
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)
        for scales in (scales for function in functions for scales in scales_in(function)):
            kept = Scales(len(scales.scale), scales.length, torch.device("cpu"))
            if scales in before:  # The recipe may have changed the history's length, and the graph holds the new one.
                kept.load(*before[scales][:2])
                kept.fit(scales.length, kept.device)
            scales.load(kept.scale, kept.amax_history)
            scales.stale = scales in before and before[scales][2]


class Capture:
    """The two graphs of one callable, and the tensors that they read and write."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        region: Callable[[], AbstractContextManager[Any]],
        allow_unused: bool,
    ) -> None:
        self.function, self._region, self._allow_unused = function, region, allow_unused
        self.forward = function.forward if isinstance(function, nn.Module) else function
        leaves, self.input_structure = _torch_internals.flatten((tuple(args), dict(sorted(kwargs.items()))))
        if any(isinstance(leaf, Tensor) and not leaf.is_cuda for leaf in leaves):
            raise ValueError("Every tensor among the sample arguments must be on the GPU")
        self.leaves = [
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in leaves
        ]
        self.inputs = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.parameters = parameters_of(function)
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    def warm_up(self) -> None:
        """Random gradients give every scale a history, so that the capture takes the one-pass kernels."""
        self._run_forward()
        self._run_backward([torch.randn_like(y) if y.requires_grad else None for y in self.outputs], False)

    def capture_forward(self, pool: Any, stream: torch.cuda.Stream) -> None:
        slots = ((scales, set(range(len(scales.scale))) - scales.cold) for scales in scales_in(self.function))
        self.delayed_slots = [(scales, warm) for scales, warm in slots if warm]
        with _device.capture(self.forward_graph, stream, pool):
            self._run_forward()

    def capture_backward(self, pool: Any, stream: torch.cuda.Stream, retain: bool) -> None:
        self.output_grads = [torch.empty_like(y) if y.requires_grad else None for y in self.outputs]
        if any(y.requires_grad for y in self.outputs):
            with _device.capture(self.backward_graph, stream, pool):
                self.grads = self._run_backward(self.output_grads, retain)

    def _run_forward(self) -> None:
        args, kwargs = _torch_internals.unflatten(self.leaves, self.input_structure)
        with self._region():
            result = self.forward(*args, **kwargs)
        leaves, self.output_structure = _torch_internals.flatten(result)
        self.outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.constants = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def _run_backward(self, output_grads: Sequence[Tensor | None], retain: bool) -> list[Tensor | None]:
        """The gradients of the inputs and then of the parameters. The outputs lose their history."""
        outputs, self.outputs = [y for y in self.outputs if y.requires_grad], [y.detach() for y in self.outputs]
        sources = [*self.inputs, *self.parameters]
        if not outputs:
            return [None] * len(sources)
        wanted, given = [x for x in sources if x.requires_grad], [grad for grad in output_grads if grad is not None]
        grads = iter(torch.autograd.grad(outputs, wanted, given, retain, allow_unused=self._allow_unused))
        return [next(grads) if x.requires_grad else None for x in sources]
