"""Runs code that imports `transformer_engine` on Ottava."""

import importlib
import sys
from pathlib import Path

__all__ = ["install"]

# It holds a `transformer_engine` module and its distribution metadata. A folder on the path, unlike an entry in
# `sys.modules`, also reaches child processes and every tool that lists distributions.
_SITE = Path(__file__).resolve().parent / "_site"


def install() -> None:
    """Makes `transformer_engine` mean Ottava in this process and its `multiprocessing` children.

    Call it before importing anything that looks for Transformer Engine. Calling it again does nothing.
    """
    if (imported := sys.modules.get("transformer_engine")) is not None:
        origin = getattr(imported, "__file__", None)
        if origin is not None and Path(origin).resolve().parent == _SITE:
            return
        raise RuntimeError(
            f"Transformer Engine is already imported ({imported!r}), so Ottava cannot take its name. Call "
            "ottava.compat.install() before that import, or start the script with `ottava run`"
        )
    sys.path.insert(0, str(_SITE))
    importlib.import_module("transformer_engine")
