"""Converts between saved scales and the value of an `_extra_state` key."""

import io

import torch

from .errors import ExtraStateError
from .native import is_native, read_native, write_native
from .scales import SavedScales, checked_scales
from .te import is_te, read_te_bytes, read_te_dict

MAX_BYTES = 64 * 2**20  # A Linear with the default history of 1,024 steps takes 20 KiB.


def encode(scales: SavedScales | None) -> torch.Tensor:
    """Returns a 1-D CPU uint8 tensor, empty for None. Equal scales give equal bytes, and equal shapes equal sizes.

    Raises ValueError for scales that `decode` would refuse.
    """
    if scales is None:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    blob = write_native(checked_scales(scales._asdict()))
    _check_size(len(blob))
    return torch.frombuffer(bytearray(blob), dtype=torch.uint8)


def decode(state: object) -> SavedScales | None:
    """Returns new CPU tensors of the scales that Ottava or Transformer Engine saved, or None if it saved none.

    Runs no code from `state`. Raises ValueError if it is damaged, too large, inconsistent or of a newer version.
    """
    if state is None:
        return None
    if isinstance(state, dict):
        return read_te_dict(state)
    blob = _as_bytes(state)
    if not blob:
        return None
    if is_native(blob):
        return read_native(blob)
    if is_te(blob):
        return read_te_bytes(blob)
    raise ExtraStateError("is damaged, or in a format that is neither Ottava's nor Transformer Engine's")


def _as_bytes(state: object) -> bytes:
    if isinstance(state, io.BytesIO):
        blob = state.getvalue()
        _check_size(len(blob))
        return blob
    if not isinstance(state, torch.Tensor):
        raise ExtraStateError(f"must be a uint8 tensor, not {type(state).__name__}")
    if state.numel() == 0:  # Of any dtype: casting a whole state dict does an empty tensor no harm.
        return b""
    if state.dtype != torch.uint8 or state.ndim != 1:
        raise ExtraStateError(f"must be a 1-D uint8 tensor, not {state.ndim}-D {state.dtype}")
    if state.is_meta or state.layout != torch.strided:
        raise ExtraStateError("must be a dense tensor with data, not a meta or sparse one")
    _check_size(state.numel())
    return state.numpy(force=True).tobytes()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ExtraStateError(f"is too large: {size:,} bytes, where the limit is {MAX_BYTES:,}")
