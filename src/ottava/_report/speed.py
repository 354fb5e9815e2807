"""Says when FP8 is likely to be slower than BF16."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from ottava._core.sizes import ALIGNMENT
from ottava._report.advice import leave_out
from ottava._report.layers import Gemm
from ottava._report.precision import is_emulated, is_padded
from ottava._report.records import printable
from ottava._scaling.state import LatestCall

# Multiply-adds of a model's mean GEMM. A layer of four then takes the GPU about as long as it takes a slow host.
_PAYS_FROM = 7e10
_NARROW = 512  # As `convert` has it.


class Work(NamedTuple):
    layer: str
    gemm: Gemm
    latest: LatestCall
    exclude: str | None

    @property
    def multiply_adds(self) -> int:
        return self.latest.tokens * self.gemm.inputs * self.gemm.outputs

    def __str__(self) -> str:
        return f"{printable(self.layer)} ({self.gemm.inputs} to {self.gemm.outputs} on {self.latest.tokens:,} tokens)"


def advise(works: Sequence[Work]) -> Iterator[str]:
    works = [work for work in works if work.latest.recipe and work.multiply_adds and not is_emulated(work.latest)]
    # The host runs ahead of the GPU, so large GEMMs hide the launches of small ones.
    if works and (mean := fmean(work.multiply_adds for work in works)) < _PAYS_FROM:
        yield (
            "FP8 may be slower than BF16 here in eager mode: the host sets the pace, and FP8 has more kernels to "
            f"launch. The mean GEMM has {mean:.1e} multiply-adds, and on an H100 the GPU sets the pace from about "
            f"{_PAYS_FROM:.0e}. The smallest is {min(works, key=lambda work: work.multiply_adds)}. Use more tokens a "
            "call, or CUDA graphs (make_graphed_callables), which remove that cost."
        )
    if narrow := [work for work in works if min(work.gemm.inputs, work.gemm.outputs) < _NARROW]:
        yield (
            f"FP8 is likely slower than BF16 in {_listed(narrow)}: with a side under {_NARROW}, rounding the operands "
            f"takes longer than the GEMM saves. {leave_out(narrow[0].exclude)}"
        )
    if padded := [work for work in works if is_padded(work.gemm)]:
        yield f"Each call pads the operands of {_listed(padded)}, which is slow. Use multiples of {ALIGNMENT}."


def _listed(works: Sequence[Work]) -> str:
    return str(works[0]) + (f" and {len(works) - 1} more" if len(works) > 1 else "")
