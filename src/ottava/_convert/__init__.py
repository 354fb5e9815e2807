"""`convert`: FP8 for a model that was written without Ottava. See docs/converting.md."""

from ottava._convert.walk import convert

__all__ = ["convert"]
