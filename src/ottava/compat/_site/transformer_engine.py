"""Ottava under Transformer Engine's name. Only `ottava run` and `ottava.compat.install` put this folder on the path."""

import sys

import ottava
from ottava.compat import _callers, _importer

_importer.serve_as_transformer_engine(sys.modules[__name__], ottava)
_callers.adapt(ottava)
