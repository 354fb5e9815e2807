"""What the tensors that are computed on first use share: a dense mask, and the logits of a fused loss."""

from typing import Any

# The attributes and methods that read none of a tensor's values.
METADATA = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_cuda", "is_cpu", "is_meta"),
    *("is_nested", "is_sparse", "is_leaf", "size", "dim", "numel", "is_floating_point", "is_complex", "__len__"),
}


def name_of(function: Any) -> str:
    """Returns the name of what `__torch_function__` is given: a function, a method, or an attribute's getter."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name
