"""Says what ran in each layer, what FP8 did to its tensors, and what to change. See docs/diagnosis.md."""

from ottava._report.live import report
from ottava._report.result import Report
from ottava._report.saved import report_saved
from ottava._report.watching import monitor

__all__ = ["Report", "monitor", "report", "report_saved"]
