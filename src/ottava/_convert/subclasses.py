"""Subclasses of `nn.Linear` that have a `forward` of their own.

That `forward` keeps running, and only its product is replaced. What it does around the product may depend on things
that no probe can see: torchtitan's, for one, communicates only while a device mesh is in force.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ottava._compile.trace import one_operator
from ottava._convert.modules import ConvertedLinear, beyond_kernels
from ottava._core import torch_internals
from ottava._core.tensors import is_dtensor

_PRODUCTS = torch.matmul, Tensor.matmul, Tensor.__matmul__


class ReplacedLinear(TorchFunctionMode):
    """Runs `linear(x, matrix, bias)` in place of each product by a matrix that has the size of `weight`."""

    def __init__(self, weight: Tensor, linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> None:
        super().__init__()
        self._shape, self._linear, self.was_used = (weight.shape[:-1].numel(), weight.shape[-1]), linear, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        if function is F.linear and given["weight"].shape == self._shape:
            self.was_used = True
            return self._linear(given["input"], given["weight"], given.get("bias"))
        if function in _PRODUCTS and len(args) == len(given) == 2 and args[1].shape == self._shape[::-1]:
            self.was_used = True
            return self._linear(args[0], args[1].t(), None)
        if function is Tensor.unflatten:  # Under a mode, the Dynamo of PyTorch 2.11 cannot trace the method.
            function = torch.unflatten
        return function(*args, **(kwargs or {}))


class ConvertedSubclass(ConvertedLinear):
    """A linear layer whose own `forward` runs, with its product in FP8."""

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if reason := "" if is_dtensor(input) else beyond_kernels(input):
            self._leave_fp8(reason)
        if reason or self._decodes_without_plan(input):
            return self._original.forward(self, input, *args, **kwargs)
        replaced = ReplacedLinear(self.weight, self._product if is_dtensor(input) else self._local_product)
        with replaced:
            y = self._original.forward(self, input, *args, **kwargs)
        # A recompute may skip the product, whose result it has kept.
        if not (replaced.was_used or torch.compiler.is_compiling()) and torch_internals.running_node_number() is None:
            self._leave_fp8("this call of its class's forward has no product that Ottava knows")
        return y

    @one_operator
    def _local_product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._product(x, weight, bias)

    def _one_node_call(self, arguments: dict[str, Any]) -> None:
        """Returns None, because the product is of tensors that are derived from the parameters."""

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        return [(*x.shape[:-1], len(arguments["weight"]))]
