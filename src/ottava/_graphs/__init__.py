"""`make_graphed_callables`: a CUDA graph for a callable's forward, and one for its backward."""

from ottava._graphs.make import make_graphed_callables

__all__ = ["make_graphed_callables"]
