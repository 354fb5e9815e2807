"""One autograd node for each fused block, all built from the steps in `steps`."""

from ottava._autograd.feedforward import mlp
from ottava._autograd.norm import normalize
from ottava._autograd.padding import joined
from ottava._autograd.projection import project, project_heads

__all__ = ["joined", "mlp", "normalize", "project", "project_heads"]
