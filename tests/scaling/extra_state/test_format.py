"""Ottava's own format for `_extra_state`."""

import io
import math
import pickle
import zlib

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.saved_scales import (
    DATA,
    FIELDS,
    SCALES,
    as_bytes,
    as_tensor,
    bits,
    changed,
    outcome,
    pickled,
    saved,
    seeded,
    with_metadata,
)
from ottava._scaling.extra_state import SavedScales, decode, encode


@st.composite
def any_scales(draw):
    def tensor(elements, *shape):
        count = math.prod(shape)
        return torch.tensor(draw(st.lists(elements, min_size=count, max_size=count))).reshape(shape)

    scale = st.floats(min_value=0, exclude_min=True, allow_infinity=False, width=32)
    amax = st.floats(min_value=0, width=32) | st.just(math.nan)
    rows, fwd, bwd = (draw(st.integers(1, 5)) for _ in range(3))
    return SavedScales(tensor(scale, fwd), tensor(amax, rows, fwd), tensor(scale, bwd), tensor(amax, rows, bwd))


@seeded
@given(any_scales())
def test_round_trip_is_exact_and_size_depends_only_on_shapes(scales):
    state = encode(scales)
    assert (state.dtype, state.ndim, state.device.type) == (torch.uint8, 1, "cpu")
    assert bits(decode(state)) == bits(scales)
    assert state.shape == encode(SavedScales(*map(torch.ones_like, scales))).shape


def test_no_scales_is_an_empty_tensor():
    state = encode(None)
    assert (state.dtype, state.shape) == (torch.uint8, (0,))
    assert decode(state) is None


def test_version_1_fixture_opens():
    assert bits(decode(as_tensor((DATA / "extra_state_v1.safetensors").read_bytes()))) == bits(SCALES)


def test_encode_writes_the_version_1_fixture():
    assert as_bytes(encode(SCALES)) == (DATA / "extra_state_v1.safetensors").read_bytes()


def test_safetensors_reads_the_documented_format(tmp_path):
    path = tmp_path / "scales.safetensors"
    path.write_bytes(as_bytes(encode(SCALES)))
    checksum = zlib.crc32(b"".join(map(as_bytes, SCALES)))
    with safetensors.safe_open(path, framework="pt") as file:
        assert file.metadata() == {"format": "ottava.scales", "version": "1", "crc32": f"{checksum:08x}"}
        assert bits(map(file.get_tensor, FIELDS)) == bits(SCALES)


def test_state_survives_both_checkpoint_formats():
    checkpoint = {"a._extra_state": encode(SCALES), "b._extra_state": encode(None), "c._extra_state": encode(None)}
    through_torch = torch.load(io.BytesIO(saved(checkpoint).getvalue()), weights_only=True)
    for loaded in (through_torch, safetensors.torch.load(safetensors.torch.save(checkpoint))):
        assert bits(decode(loaded["a._extra_state"])) == bits(SCALES)
        assert decode(loaded["b._extra_state"]) is None


def test_a_header_length_that_looks_like_a_pickle_is_still_ours():
    states = (with_metadata(padding=" " * count) for count in range(256))
    assert bits(decode(next(state for state in states if state[0] == pickle.PROTO[0]))) == bits(SCALES)


def test_strided_tensors_encode_and_decode_like_contiguous_ones():
    views = SavedScales(*(torch.stack([tensor, tensor + 1], -1).requires_grad_()[..., 0] for tensor in SCALES))
    state = encode(views)
    assert torch.equal(state, encode(SCALES))
    assert bits(decode(state.repeat_interleave(2)[::2])) == bits(SCALES)


@pytest.mark.parametrize("write", [lambda fields: encode(SavedScales(**fields)), pickled, saved, dict])
def test_decoded_tensors_are_copies(write):
    state = write({name: tensor.clone() for name, tensor in FIELDS.items()})
    for tensor in decode(state):
        tensor.add_(1)
    assert bits(decode(state)) == bits(SCALES)


def test_default_device_and_dtype_do_not_matter():
    te_state, previous = pickled(FIELDS), torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            empty, ours, theirs = encode(None), decode(encode(SCALES)), decode(te_state)
    finally:
        torch.set_default_dtype(previous)
    assert empty.device.type == "cpu"
    assert bits(ours) == bits(theirs) == bits(SCALES)


@pytest.mark.gpu
def test_tensors_on_the_gpu_give_results_on_the_cpu():
    state = encode(SavedScales(*(tensor.cuda() for tensor in SCALES)))
    assert torch.equal(state, encode(SCALES))
    assert bits(decode(state.cuda())) == bits(SCALES)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"version": "2"}, "version 2, newer than 1: upgrade Ottava"),
        ({"version": "10", "crc32": "another scheme"}, "version 10, newer than 1: upgrade Ottava"),
        ({"version": "0"}, "damaged"),
        ({"version": "one"}, "damaged"),
        ({"crc32": "00000000"}, "checksum"),
        ({"format": "pt"}, "Ottava did not write"),
    ],
)
def test_bad_metadata_is_refused(metadata, message):
    with pytest.raises(ValueError, match=message):
        decode(with_metadata(**metadata))


@pytest.mark.parametrize("mask", [0x01, 0x02, 0x80])
def test_a_flipped_bit_anywhere_in_our_format_is_refused(mask):
    blob = as_bytes(encode(SCALES))
    assert [index for index in range(len(blob)) if outcome(changed(blob, index, mask)) != "refused"] == []
