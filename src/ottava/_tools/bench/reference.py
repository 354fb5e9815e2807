"""The weights and inputs that every rung gets, and the results that it must come near."""

import math

import torch
from torch import Tensor

from ottava._tools.bench.layers import baseline_layer
from ottava._tools.bench.settings import DTYPE, Work
from ottava._tools.bench.stack import Inputs, Stack

# Relative distances. Rounding alone gives about 0.01, 0.12 and 0.35, and a missing term or a wrong layout about 1.
BF16_LIMIT, FP8_LIMIT, FP4_LIMIT = 0.08, 0.3, 0.6


class Reference:
    """The baseline in FP32, on weights and inputs that BF16 holds exactly."""

    def __init__(self, work: Work, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=DTYPE)

        stack = Stack(work, device, lambda work, device: baseline_layer(work, device).float())
        shape = work.batch, work.sequence, work.hidden
        self.inputs = Inputs(normal(*shape).requires_grad_(), normal(*shape))
        self.weights = {name: _scaled(name, normal(*p.shape), work.layers) for name, p in stack.parameters.items()}
        stack.load(self.weights)

        self._added, self._grad_added = (torch.empty(shape, device=device) for _ in range(2))
        for row in range(work.batch):  # One sequence at a time, because FP32 attention may keep all its scores.
            x, grad = (tensor.detach()[row : row + 1].float() for tensor in self.inputs)
            y = stack.forward(x.requires_grad_())
            y.backward(grad)
            self._added[row], self._grad_added[row] = (y - x).detach(), _gradient(x) - grad
        self._grads = {name: _gradient(parameter) for name, parameter in stack.parameters.items()}

    def compare(self, stack: Stack) -> tuple[float, str]:
        """Runs a step, and returns the largest relative distance of its output or a gradient, and which that is."""
        x, grad = self.inputs
        y = stack.forward(x)
        y.backward(grad)
        with torch.no_grad():
            # The residual path is taken out, or a layer that did nothing would look partly right.
            distances = {
                "the output": _distance(y.float() - x, self._added),
                "the input's gradient": _distance(_gradient(x).float() - grad, self._grad_added),
            }
            for name, expected in self._grads.items():
                found = _gradient(stack.parameters[name])
                distances[f"the gradient of {name}"] = _distance(found.float(), stack.arranged(name, expected))
        stack.drop_gradients(self.inputs)
        worst = max(distances, key=distances.__getitem__)
        return distances[worst], worst


def _scaled(name: str, draw: Tensor, layers: int) -> Tensor:
    """The stack adds about as much as it is given, at any depth, so that one limit serves every size."""
    if draw.ndim == 1:
        return 0.1 * draw + name.endswith("weight")
    joins_residual = name.endswith(("proj.weight", "fc2.weight"))
    return draw * (draw.shape[-1] * (layers if joins_residual else 1)) ** -0.5


def _gradient(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def _distance(found: Tensor, expected: Tensor) -> float:
    off, size = (torch.linalg.vector_norm(x).item() for x in (found - expected, expected))
    if off == 0:
        return 0.0
    return off / size if size and math.isfinite(off) else math.inf
