"""The cases of the microscaled formats. Their casts must give the reference's bytes exactly."""

import importlib
from functools import partial
from typing import Any

from ottava._core.formats import BLOCK_2D, E5M2, Cast, QuantFormat
from ottava._core.groups import Runs
from ottava._core.microscaling import MXFP8, NVFP4
from ottava._core.operands import OutputSpec, SavedPreact
from ottava._core.specs import Activation, Heads, Norm
from ottava._ops.trial.inputs import BF16, FP32, TOKENS, WIDTH, Case, Inputs

_TRANSFORMED = NVFP4._replace(hadamard=True)


def _cast(new: Inputs, format: QuantFormat) -> OutputSpec:
    cast = Cast.to(format)._replace(stochastic=format.hadamard, seed=new.dropout().seed)
    return OutputSpec(cast, columnwise=True)


def _bytes(ops: Any, new: Inputs, format: QuantFormat) -> Any:
    rowwise, columnwise, _ = ops.cast(new.noise(TOKENS, WIDTH), BF16, _cast(new, format))
    return rowwise.data, rowwise.scales, columnwise.data, columnwise.scales


def _gemms(ops: Any, new: Inputs, format: QuantFormat) -> Any:
    x, weight = (ops.cast(new.noise(height, WIDTH), BF16, _cast(new, format)) for height in (TOKENS, 48))
    y = ops.gemm(x.rowwise, weight.rowwise, BF16, "fast", new.noise(48), residual=new.noise(TOKENS, 48))
    return y, ops.gemm(x.columnwise, x.columnwise, FP32, "promoted")


def _fused(ops: Any, new: Inputs) -> Any:
    spec, norm = _cast(new, MXFP8), Norm(new.noise(WIDTH), None, 1e-5, False, False)
    normalized, _ = ops.normalize(new.noise(TOKENS, WIDTH), norm, spec._replace(columnwise=False))
    hidden = ops.activate(SavedPreact(new.noise(TOKENS, 2 * WIDTH)), BF16, Activation("swish", gated=True), spec)
    grads, heads = [new.noise(3, count, 45, 128) for count in (2, 1, 1)], Heads(2, 1, 128, True, True)
    return normalized, hidden, ops.merge_heads(*grads, heads, new.rotary(45, 128), spec)


def experts(ops: Any, new: Inputs) -> Any:
    """Each expert has a tensor's scale of its own. The second is empty."""
    grouped = importlib.import_module(f"{ops.__name__}.grouped")
    groups = grouped.lay_out(Runs.of_counts(new.totals(130, 0, 1), TOKENS))
    x = grouped.gather(new.noise(TOKENS, WIDTH) * new.noise(TOKENS, 1), groups, BF16, _cast(new, _TRANSFORMED))
    weight = grouped.cast_groups([new.noise(3 * 48, WIDTH)], 3, BF16, OutputSpec(Cast.to(NVFP4))).rowwise
    y = grouped.gemm(x.rowwise, weight, groups, 48, False, BF16, "fast")
    return grouped.combine(y, groups.places), grouped.wgrad(x.columnwise, x.columnwise, groups, FP32)


def casts() -> dict[str, Case]:
    formats = {
        "MXFP8": MXFP8,
        "MXFP8 in E5M2 and 128x128 blocks": MXFP8._replace(dtype=E5M2, block=BLOCK_2D),
        "NVFP4 in 16x16 blocks": NVFP4._replace(block=(16, 16)),
        "NVFP4 with its transform and stochastic rounding": _TRANSFORMED,
    }
    return {name: partial(_bytes, format=format) for name, format in formats.items()} | {"fused casts": _fused}


def gemms() -> dict[str, Case]:
    return {"a GEMM in MXFP8": partial(_gemms, format=MXFP8), "a GEMM in NVFP4": partial(_gemms, format=_TRANSFORMED)}
