"""Stand-ins for Transformer Engine's recipe classes."""

import enum
import sys
import types
from collections import namedtuple

import pytest

from harness.saved_scales import (
    RECIPES,
)


@pytest.fixture
def publish(monkeypatch):
    """Make a stand-in class importable from a given module, so that pickle writes TE's names for it."""
    modules = {}

    def publish(cls, module=RECIPES):
        parts = module.split(".")
        for name in (".".join(parts[: count + 1]) for count in range(len(parts))):
            monkeypatch.setitem(sys.modules, name, modules.setdefault(name, types.ModuleType(name)))
        cls.__module__, cls.__qualname__ = module, cls.__name__
        setattr(modules[module], cls.__name__, cls)
        return cls

    return publish


@pytest.fixture
def recipe(publish):
    helper = publish(namedtuple("_FormatHelper", "max_fwd max_bwd"))
    formats = publish(enum.Enum("Format", {"HYBRID": helper(448, 57344)}))

    def recipe(name="DelayedScaling", module=RECIPES, **fields):
        instance = publish(type(name, (), {}), module)()
        vars(instance).update({"margin": 0, "fp8_format": formats.HYBRID} | fields)
        return instance

    return recipe
