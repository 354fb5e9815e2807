"""`convert`: FP8 for a model that was written without Ottava. See docs/converting.md."""

from ottava._convert.storage import gather_in_fp8
from ottava._convert.walk import convert

__all__ = ["convert", "gather_in_fp8"]
