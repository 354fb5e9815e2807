"""The row of a weight that is stored in FP8."""

from ottava._core.formats import E4M3
from ottava._report.measure import amax_of
from ottava._report.records import FORMATS, Row, headroom
from ottava._weights.fp8_weight import Fp8Weight


def stored_row(layer: str, weight: Fp8Weight, why: str) -> Row:
    history = amax_of([weight])
    scale = 1 / float(weight.inverse_scales.max()) if history and not weight.format.block else None
    room = headroom(history[0], scale, E4M3) if history else None
    return Row(
        layer=layer, tensor="weight", precision=FORMATS[E4M3], why=why, scale=scale, amax_history=history, headroom=room
    )
