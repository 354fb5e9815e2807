"""Makes Transformer Engine's submodules on demand, under its name and under Ottava's.

`api` is always the `ottava` package. It is passed in because it imports this file.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ottava import recipe
from ottava._core import absent
from ottava.compat import _queries
from ottava.compat._layout import SOURCES, SUBMODULES

_TE_VERSION = "2.20.2+ottava"  # The release whose API Ottava follows. The metadata in `_site` repeats it.
_TE, _TE_PYTORCH = "transformer_engine", "transformer_engine.pytorch"
_PACKAGES = ("ottava", _TE, _TE_PYTORCH)


def serve_as_ottava(api: ModuleType) -> None:
    sys.meta_path.append(_Importer("ottava", api))


def serve_as_transformer_engine(package: ModuleType, api: ModuleType) -> None:
    # First, because an editable install of the real one has a finder that claims its submodules too.
    sys.meta_path.insert(0, _Importer(_TE, api))
    vars(package).update(__path__=[], __version__=_TE_VERSION)
    _fill(package, api)


def attribute(api: ModuleType, module: str, name: str) -> Any:
    """Returns an attribute of one of these modules, or of `ottava`, as its `__getattr__`."""
    if f"{module}.{name}" in SUBMODULES:
        return importlib.import_module(f"{module}.{name}")
    if name in _names(api, module):
        for source in _sources(api, module):
            if name in source.__all__:
                return getattr(source, name)
        if name in absent.NAMES:
            return absent.placeholder(name)
    raise AttributeError(_why_not(module, name) or f"module {module!r} has no attribute {name!r}")


def _sources(api: ModuleType, module: str) -> Sequence[ModuleType]:
    """Returns the modules in which the names of this one are looked up."""
    own = SOURCES.get(module.rpartition(".")[2])
    return (api, recipe, _queries) if own is None else (own,)


def _names(api: ModuleType, module: str) -> Sequence[str]:
    if module in ("ottava", _TE_PYTORCH):
        own = [name for name in api.__all__ if name != "__version__"]
        return [*own, *absent.TOP_LEVEL, "QuantizedTensor", "get_device_compute_capability", "get_cudnn_version"]
    return SUBMODULES.get(module, ())


def _why_not(module: str, name: str) -> str:
    """Returns why a name is absent, or nothing where Python's own message is the right one."""
    if module in _PACKAGES and name in absent.MODULES:
        return absent.explain(name)
    if (module == _TE or module in SUBMODULES) and not name.startswith("__"):
        return f"Ottava, which stands in for Transformer Engine here, has no {module}.{name}"
    return ""


def _fill(module: ModuleType, api: ModuleType) -> None:
    """Placeholders stay out of `dir` and `import *`."""
    working = {name for source in _sources(api, module.__name__) for name in source.__all__}
    names = [name for name in _names(api, module.__name__) if name in working]
    children = [path.rpartition(".")[2] for path in SUBMODULES if path.rpartition(".")[0] == module.__name__]
    vars(module).update(
        {name: attribute(api, module.__name__, name) for name in names},
        __all__=names,
        __getattr__=partial(attribute, api, module.__name__),
        __dir__=lambda: sorted({*vars(module), *children}),
    )


class _Importer:
    """The finder and loader of the submodules of `package`."""

    def __init__(self, package: str, api: ModuleType) -> None:
        self._prefix, self._api = f"{package}.", api

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith(self._prefix):
            return None
        if fullname in SUBMODULES:
            # As packages, so that `from module import missing` comes here as well.
            return ModuleSpec(fullname, self, is_package=True)  # type: ignore[arg-type]
        module, _, name = fullname.rpartition(".")
        if reason := _why_not(module, name):
            raise ModuleNotFoundError(reason)  # With a `name`, `from ... import` would drop the message.
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        _fill(module, self._api)
