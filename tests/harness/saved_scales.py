"""One set of scales, and the ways to write and damage it."""

import io
import json
import pickle
import zipfile

import pytest
import torch
from hypothesis import settings

from harness import DATA
from ottava._scaling.extra_state import SavedScales, decode, encode

GOLDEN = torch.load(DATA / "te_golden.pt", weights_only=True)
DELAYED_CASES = ["linear-delayed", "norm-linear", "mlp-gelu", "layer-default", "layer-llama"]
REAL_TE = GOLDEN["linear-delayed"]["trained_extra_state"]["_extra_state"].numpy().tobytes()
RECIPES = "transformer_engine.common.recipe"

# The contents of data/extra_state_v1.safetensors, which stands for users' checkpoints: never rewrite that file.
SCALES = SavedScales(
    scale_fwd=torch.tensor([56.0, 896.0, 1.0]),
    amax_history_fwd=torch.tensor([[0.0, 0.0, 0.0], [5.625, 0.5, 0.0], [8.0, 0.25, 0.0], [4.25, 0.375, 0.0]]),
    scale_bwd=torch.tensor([114688.0, 1.0]),
    amax_history_bwd=torch.tensor([[0.0, 0.0], [0.5, 0.0], [0.125, 0.0], [0.3125, 0.0]]),
)
FIELDS = SCALES._asdict()
FORWARD = {name: tensor for name, tensor in FIELDS.items() if name.endswith("fwd")}
BACKWARD = {name: tensor for name, tensor in FIELDS.items() if name.endswith("bwd")}
EXTRA = {"extra_fp8_variables": {"num_gemms": 1, "fp8_checkpoint": True, "fp8_max_fwd": 448.0, "ids": [1, 2**40]}}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def as_tensor(blob):
    return torch.frombuffer(bytearray(blob), dtype=torch.uint8)


def as_bytes(tensor):
    return tensor.numpy().tobytes()


def bits(scales):
    """A value that is equal for two sets of scales only if they match bit for bit, NaN included."""
    return [(tensor.dtype, tuple(tensor.shape), as_bytes(tensor)) for tensor in scales]


def outcome(blob):
    """The bits that `blob` decodes to, None, or "refused". Any error but ValueError propagates."""
    try:
        scales = decode(as_tensor(blob))
    except ValueError:
        return "refused"
    return scales and bits(scales)


def changed(blob, index, mask):
    return blob[:index] + bytes([blob[index] ^ mask]) + blob[index + 1 :]


def with_metadata(**changes):
    blob = as_bytes(encode(SCALES))
    end = 8 + int.from_bytes(blob[:8], "little")
    header = json.loads(blob[8:end])
    header["__metadata__"] |= changes
    text = json.dumps(header).encode()
    return as_tensor(len(text).to_bytes(8, "little") + text + blob[end:])


def pickled(state, protocol=4):
    return as_tensor(pickle.dumps(state, protocol))


def saved(state):
    stream = io.BytesIO()
    torch.save(state, stream)
    return stream


def rezipped(stream, compression=zipfile.ZIP_STORED, **members):
    result = io.BytesIO()
    with zipfile.ZipFile(stream) as source, zipfile.ZipFile(result, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, members.get(name.partition("/")[2], source.read(name)))
    return result


class Calls:
    """Pickles as the call `function(*args)`."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


each_writer = pytest.mark.parametrize("write", [pickled, saved])
