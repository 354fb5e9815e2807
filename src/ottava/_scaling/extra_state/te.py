"""Finds the scales in the forms of `_extra_state` that Transformer Engine (TE) has written."""

import io
from typing import Any

from .errors import ExtraStateError, parsing
from .scales import SavedScales, checked_scales
from .torch_tensors import TENSOR_CALLS, Archive, rebuild_tensor
from .unpickler import Call, unpickle

_PICKLE_SIGNATURE = b"\x80"
_TE_PACKAGES = ("transformer_engine.", "transformer_engine_torch.", "ottava.")  # Megatron pickles our recipes too.
_ALLOWED_CALLS = TENSOR_CALLS | {
    "megatron.core.extensions.transformer_engine.TEDelayedScaling",
    "megatron.core.transformer.custom_layers.transformer_engine.TEDelayedScaling",
    # Some Python releases pickle an enum member, such as a recipe's format, as getattr(its class, its name).
    "builtins.getattr",
    "__builtin__.getattr",
}


def is_te(blob: bytes) -> bool:
    """Returns whether `blob` opens as a pickle or as a file from `torch.save`."""
    return blob.startswith((_PICKLE_SIGNATURE, Archive.SIGNATURE))


def read_te_bytes(blob: bytes) -> SavedScales | None:
    """Reads the output of `pickle.dumps` or `torch.save`. Only the four tensors that matter are rebuilt."""
    with parsing("pickled data"):
        archive = Archive(blob) if blob.startswith(Archive.SIGNATURE) else None
        stream = io.BytesIO(archive.read("data.pkl") if archive else blob)
        state = unpickle(stream, _is_allowed)
        if stream.read(1):
            raise ExtraStateError("is damaged: bytes follow the end of its pickle")
        records = _scale_fields(state)
        return _as_scales({name: rebuild_tensor(record, archive) for name, record in records.items()})


def read_te_dict(state: dict[str, Any]) -> SavedScales | None:
    """Reads a dictionary of tensors that is in the state dict unserialized."""
    return _as_scales(_scale_fields(state))


def _is_allowed(name: str) -> bool:
    return name in _ALLOWED_CALLS or name.startswith(_TE_PACKAGES)


def _scale_fields(state: object) -> dict[str, Any]:
    """Returns the entries that `SavedScales` names. There are none if the module had nothing to save."""
    if isinstance(state, dict) and state.keys() <= {"forward", "backward"}:  # The layout of te.ops.
        return _module_fields(state.get("forward")) | _module_fields(state.get("backward"))
    return _module_fields(state)


def _module_fields(state: object) -> dict[str, Any]:
    if state is None:
        return {}
    if isinstance(state, dict):
        fields = {name: state[name] for name in SavedScales._fields if name in state}
        recipe = state.get("recipe")
        recipe_name = recipe.name if isinstance(recipe, Call) else type(recipe).__name__
        delayed = recipe_name.endswith("DelayedScaling")
        stateless = not delayed and state.keys() <= {"recipe", "extra_fp8_variables"}
        if fields or stateless:
            return fields
    raise ExtraStateError("holds neither scales nor a recipe that needs none")


def _as_scales(fields: dict[str, Any]) -> SavedScales | None:
    if not fields:
        return None
    scales = checked_scales(fields)
    # TE records the amax of a step that overflowed, and an infinite one freezes the scale until it drops out.
    for history in (scales.amax_history_fwd, scales.amax_history_bwd):
        history.nan_to_num_(nan=0.0, posinf=0.0)
    return scales
