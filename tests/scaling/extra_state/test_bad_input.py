"""A damaged or unusable `_extra_state` is refused."""

import contextlib
import math
import pickle
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.saved_scales import (
    BACKWARD,
    EXTRA,
    FIELDS,
    FORWARD,
    REAL_TE,
    SCALES,
    Calls,
    as_bytes,
    as_tensor,
    bits,
    changed,
    outcome,
    pickled,
    rezipped,
    saved,
    seeded,
)
from ottava._scaling.extra_state import SavedScales, codec, decode, encode, unpickler

BLOBS = {
    "ours": as_bytes(encode(SCALES)),
    "pickle": REAL_TE,
    "archive": saved(FIELDS).getvalue(),
}


@pytest.mark.parametrize("form", BLOBS)
def test_every_truncation_is_refused(form):
    blob = BLOBS[form]
    assert [size for size in range(1, len(blob)) if outcome(blob[:size]) != "refused"] == []


@pytest.mark.parametrize("form", ["ours", "pickle"])
def test_trailing_bytes_are_refused(form):
    with pytest.raises(ValueError, match="damaged"):
        decode(as_tensor(BLOBS[form] + b"\0"))


@pytest.mark.parametrize("form", ["ours", "archive"])
@seeded
@given(data=st.data())
def test_corruption_under_a_checksum_never_changes_the_scales(form, data):
    blob = BLOBS[form]
    corrupt = changed(blob, data.draw(st.integers(0, len(blob) - 1)), data.draw(st.integers(1, 255)))
    assert outcome(corrupt) in ("refused", bits(SCALES))


@seeded
@given(st.integers(0, len(REAL_TE) - 1), st.integers(1, 255))
def test_a_corrupt_te_pickle_is_refused_or_gives_usable_scales(index, mask):
    with contextlib.suppress(ValueError):  # It has no checksum, so a changed value can pass.
        scales = decode(as_tensor(changed(REAL_TE, index, mask)))
        assert scales is not None
        assert all(tensor.isfinite().all() and (tensor >= 0).all() for tensor in scales)


@seeded
@given(st.sampled_from([b"?", b"\x80\x04", b"PK\x03\x04", b"\x10\0\0\0\0\0\0\0{"]), st.binary(min_size=16))
def test_noise_is_refused(signature, noise):
    assert outcome(signature + noise) == "refused"


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("scales", "uint8 tensor, not str"),
        ([], "uint8 tensor, not list"),
        (list(SCALES), "uint8 tensor, not list"),
        (torch.ones(4, dtype=torch.bfloat16), "not 1-D torch.bfloat16"),
        (torch.ones(2, 2, dtype=torch.uint8), "not 2-D"),
        (torch.ones(4, dtype=torch.uint8, device="meta"), "meta or sparse"),
        (torch.ones(4, dtype=torch.uint8).to_sparse(), "meta or sparse"),
        (FIELDS | {"scale_fwd": SCALES.scale_fwd.to_sparse()}, "no dense data for scale_fwd"),
        (FIELDS | {"scale_fwd": SCALES.scale_fwd.to("meta")}, "no dense data for scale_fwd"),
    ],
)
def test_the_wrong_kind_of_object_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        decode(state)


@pytest.mark.parametrize("write", [lambda fields: encode(SavedScales(**fields)), pickled, saved, dict])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale_fwd": None}, "no dense data for scale_fwd|not a tensor"),
        ({"scale_fwd": SCALES.scale_fwd.double()}, "torch.float32"),
        ({"scale_fwd": SCALES.scale_fwd.int()}, "torch.float32"),
        ({"scale_fwd": torch.ones(4)}, r"forward scales of shape \[4\]"),
        ({"scale_bwd": torch.ones(1, 2)}, r"backward scales of shape \[1, 2\]"),
        ({"amax_history_fwd": torch.ones(0, 3)}, "non-empty"),
        ({"amax_history_bwd": torch.ones(5, 2)}, "different lengths, 4 forward and 5 backward"),
        ({"amax_history_bwd": -torch.ones(4, 2)}, "negative amax"),
        *(({"scale_bwd": torch.tensor([1.0, bad])}, "finite and positive") for bad in (0, -1, math.inf, math.nan)),
    ],
)
def test_unusable_scales_are_refused(write, change, message):
    with pytest.raises(ValueError, match=message):
        decode(write(FIELDS | change))


@pytest.mark.parametrize("write", [pickled, saved, dict])
def test_missing_scales_are_not_mistaken_for_a_stateless_recipe(recipe, write):
    for state in (FORWARD, {"forward": FORWARD}):
        with pytest.raises(ValueError, match="no dense data for scale_bwd"):
            decode(write(state))
    ops_of_te_1 = {"input": FORWARD, "param": FORWARD, "grad_output": BACKWARD}
    for state in ({"recipe": recipe()} | EXTRA, {"weight": 1}, {0: SCALES.scale_fwd}, ops_of_te_1):
        with pytest.raises(ValueError, match="neither scales nor a recipe that needs none"):
            decode(write(state))


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (1, (3,), (1,)),
        (-1, (3,), (1,)),
        (0, (3,), (2,)),
        (2, (3,), (-1,)),
        (0, (2**40,), (0,)),
        (2**62, (3,), (1,)),
        (0, (3,), (2**62,)),
    ],
)
def test_a_view_outside_its_storage_is_refused(offset, shape, strides):
    def with_view(*view):
        rebuild, (storage, *_) = SCALES.scale_fwd.__reduce_ex__(4)
        return pickled(FIELDS | {"scale_fwd": Calls(rebuild, storage, *view, False, {})})

    assert bits(decode(with_view(0, (3,), (1,)))) == bits(SCALES)
    with pytest.raises(ValueError, match="damaged"):
        decode(with_view(offset, shape, strides))


def test_archives_that_te_does_not_write_are_refused():
    assert bits(decode(rezipped(saved(FIELDS)))) == bits(SCALES)
    with pytest.raises(ValueError, match="compressed"):
        decode(rezipped(saved(FIELDS), zipfile.ZIP_DEFLATED))
    with pytest.raises(ValueError, match="big-endian"):
        decode(rezipped(saved(FIELDS), byteorder=b"big"))
    with pytest.raises(ValueError, match="a storage of 3 values has 8 bytes"):
        decode(rezipped(saved(FIELDS), **{"data/0": bytes(8)}))


def test_size_limit_holds_in_both_directions(monkeypatch):
    state = encode(SCALES)
    monkeypatch.setattr(codec, "MAX_BYTES", len(state) - 1)
    for attempt in (lambda: encode(SCALES), lambda: decode(state), lambda: decode(saved(FIELDS))):
        with pytest.raises(ValueError, match="too large"):
            attempt()


def test_opcode_limit_holds(monkeypatch):
    monkeypatch.setattr(unpickler, "MAX_OPCODES", 100)
    with pytest.raises(ValueError, match="more than 100 opcodes"):
        decode(as_tensor(REAL_TE))


def test_a_deeply_nested_key_is_refused_without_overflowing_the_stack():
    with pytest.raises(ValueError, match="neither scales nor"):
        decode(as_tensor(b"\x80\x02})" + pickle.TUPLE1 * 200_000 + b"Ns."))
