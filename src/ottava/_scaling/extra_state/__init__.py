"""Save and load the `_extra_state` entry of a module: its delayed scales. See docs/checkpoints.md."""

from .codec import decode, encode
from .scales import SavedScales

__all__ = ["SavedScales", "decode", "encode"]
