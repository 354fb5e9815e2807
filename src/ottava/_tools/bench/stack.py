"""The layers of one rung, and a step through them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ottava._tools.bench import experts
from ottava._tools.bench.layers import interleave, rotary_angles
from ottava._tools.bench.settings import Work
from ottava.models._weights import parameters_by_baseline_name


class Inputs(NamedTuple):
    x: Tensor
    grad: Tensor  # Of the output.


class Stack:
    """`region` surrounds each forward pass. `interleaved` says how the rows of the QKV weight are ordered."""

    def __init__(
        self,
        work: Work,
        device: torch.device,
        new_layer: Callable[[Work, torch.device], nn.Module],
        region: Callable[[], AbstractContextManager[object]] = nullcontext,
        *,
        compiled: bool = False,
        interleaved: bool = False,
    ) -> None:
        layers = nn.ModuleList(new_layer(work, device) for _ in range(work.layers))
        self.parameters = (experts.parameters_by_baseline_name if work.experts else parameters_by_baseline_name)(layers)
        self._layers = [torch.compile(layer, dynamic=False) if compiled else layer for layer in layers]
        rotary = {"rotary_pos_emb": rotary_angles(work, device)} if work.llama else {}
        self._keywords = experts.routing(work, device) if work.experts else rotary
        self._work, self._region, self._interleaved = work, region, interleaved

    def arranged(self, name: str, tensor: Tensor) -> Tensor:
        """One of the baseline's parameters, or its gradient, with its rows in this stack's order."""
        return interleave(tensor, self._work) if self._interleaved and ".qkv." in name else tensor

    @torch.no_grad()
    def load(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            self.parameters[name].copy_(self.arranged(name, weight))

    def forward(self, x: Tensor) -> Tensor:
        with self._region():
            for layer in self._layers:
                x = layer(x, **self._keywords)
        return x

    def drop_gradients(self, inputs: Inputs) -> None:
        for tensor in (inputs.x, *self.parameters.values()):
            tensor.grad = None

    def step(self, inputs: Inputs) -> None:
        self.forward(inputs.x).backward(inputs.grad)
        self.drop_gradients(inputs)
