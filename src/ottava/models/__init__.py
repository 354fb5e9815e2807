"""A plain PyTorch transformer layer, and a GPT that is built from it or from `ottava.TransformerLayer`."""

from ottava.models._baseline import BaselineLayer
from ottava.models._gpt import GPT, GPTConfig
from ottava.models._weights import copy_weights

__all__ = ["GPT", "BaselineLayer", "GPTConfig", "copy_weights"]
