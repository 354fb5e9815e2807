"""A whole training step as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from ottava._runtime import hardware

# These compile the kernels, make the optimizer's state, and give every FP8 scale a history.
EAGER_STEPS = 3


class GraphedStep:
    """Calls `step` eagerly at first, then captures it and replays it. Every call performs exactly one step.

    `step` must read its inputs from tensors that stay in place. The result is the caller's to keep.
    """

    def __init__(self, step: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> None:
        self._step, self._optimizer = step, optimizer
        self._stream = torch.cuda.Stream()
        self._eager_steps_left = EAGER_STEPS
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self) -> Tensor:
        if self._eager_steps_left:
            self._eager_steps_left -= 1
            return self._run_on_side_stream()
        if self._captured is None:
            self._captured = self._capture()
        graph, result = self._captured
        graph.replay()
        return result.clone()

    def _run_on_side_stream(self) -> Tensor:
        # Each stream waits for the other, so neither reuses memory that the other still reads.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._step()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        # The fused optimizer runs the same kernel either way, but warns of every eager step while this is set.
        for group in self._optimizer.param_groups:
            group["capturable"] = True
        graph = torch.cuda.CUDAGraph()
        try:
            with hardware.capture(graph, self._stream):
                result = self._step()
        except RuntimeError as error:
            error.add_note("This happened while the step was being captured: --no-graph trains without a CUDA graph.")
            raise
        return graph, result
