"""What `report` returns."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ottava._report.plot import draw
from ottava._report.records import FORMATS, UNKNOWN, ExpertLoad, LayerPath, NonFinite, Row
from ottava._report.table import as_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot, which holds no tensors. It prints as a table that ends with the advice."""

    rows: tuple[Row, ...]
    first_nonfinite: NonFinite | None
    advice: tuple[str, ...]
    paths: tuple[LayerPath, ...] = ()
    loads: tuple[ExpertLoad, ...] = ()

    def to_dict(self) -> dict[str, float]:
        """Returns finite floats under keys such as `fp8/layers.0.proj/input/amax`, for TensorBoard or the like."""
        flat = {"fp8/nonfinite": float(self.first_nonfinite is not None), "fp8/advice": float(len(self.advice))}
        for row in self.rows:
            figures = {
                "in_fp8": None if row.precision == UNKNOWN else float(row.precision in FORMATS.values()),
                "scale": row.scale,
                "amax": row.amax_history[-1] if row.amax_history else None,
                "headroom": row.headroom,
                "saturated": row.saturated,
                "flushed": row.flushed,
            }
            flat |= {f"fp8/{row.layer}/{row.tensor}/{name}": x for name, x in figures.items() if x is not None}
        for load in self.loads:
            flat[f"fp8/{load.layer}/imbalance"] = load.imbalance
            flat[f"fp8/{load.layer}/idle_experts"] = float(load.tokens.count(0))
        return flat

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws amax over time, and saves the figure if a `path` is given. This needs matplotlib."""
        figure = draw(self.rows)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def __repr__(self) -> str:
        return as_table(self.rows, self.advice, self.paths, self.loads)
