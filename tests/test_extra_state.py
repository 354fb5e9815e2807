"""Saved scales: Ottava's format, the forms that Transformer Engine (TE) writes, and bad input of both."""

import contextlib
import enum
import io
import json
import math
import pickle
import sys
import types
import zipfile
import zlib
from collections import namedtuple
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ottava._extra_state import SavedScales, codec, decode, encode, unpickler

DATA = Path(__file__).parent / "data"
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


each_writer = pytest.mark.parametrize("write", [pickled, saved])


# Ottava's format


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
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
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


# TE's forms


@pytest.mark.parametrize("name", DELAYED_CASES)
def test_real_te_state_holds_the_scales_that_te_used(name):
    case = GOLDEN[name]
    assert case["scales"]
    for key, expected in case["scales"].items():
        module, _, attribute = key.partition(":scaling_")
        direction, field = attribute.split(".")
        scales = decode(case["trained_extra_state"][f"{module}._extra_state".lstrip(".")])
        assert bits([getattr(scales, f"{field}_{direction}")]) == bits([expected]), key
        assert bits(decode(encode(scales))) == bits(scales)


def test_real_te_attention_state_opens():
    scales = decode(GOLDEN["layer-default"]["trained_extra_state"]["self_attention.core_attention._extra_state"])
    assert [tuple(tensor.shape) for tensor in scales] == [(9,), (4, 9), (6,), (4, 6)]


def test_real_te_state_before_training_has_no_scales():
    states = [state for case in GOLDEN.values() for key, state in case["state"].items() if key.endswith("_extra_state")]
    assert {decode(state) for state in states} == {None}


@pytest.mark.parametrize("state", [None, {}, torch.empty(0), torch.empty(0, dtype=torch.bfloat16)])
def test_empty_forms_have_no_scales(state):
    assert decode(state) is None


@each_writer
@pytest.mark.parametrize("state", [None, {}, {"forward": {}, "backward": None}])
def test_serialized_empty_forms_have_no_scales(write, state):
    assert decode(write(state)) is None


@pytest.mark.parametrize(
    "name", ["Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling", "NVFP4BlockScaling", "CustomRecipe"]
)
def test_a_stateless_recipe_has_no_scales(recipe, name):
    state = {"recipe": recipe(name, fp8_gemm_fprop=recipe("MMParams"), fp8_quant_fwd_inp=recipe("QParams"))} | EXTRA
    assert decode(pickled(state)) is None
    assert decode(pickled({"forward": state, "backward": state})) is None


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("DelayedScaling", RECIPES),
        ("TEDelayedScaling", "megatron.core.extensions.transformer_engine"),
        ("TEDelayedScaling", "megatron.core.transformer.custom_layers.transformer_engine"),
    ],
)
def test_te_2_and_megatron_pickles_open(recipe, name, module, protocol):
    assert bits(decode(pickled({"recipe": recipe(name, module)} | FIELDS | EXTRA, protocol))) == bits(SCALES)


@each_writer
def test_a_format_pickled_by_name_opens(recipe, write):
    by_name = Calls(getattr, type(recipe().fp8_format), "HYBRID")
    assert bits(decode(write({"recipe": recipe(fp8_format=by_name)} | FIELDS))) == bits(SCALES)


def test_te_ops_state_joins_its_two_directions(recipe):
    shared = {"recipe": recipe()} | EXTRA
    assert bits(decode(pickled({"forward": shared | FORWARD, "backward": shared | BACKWARD}))) == bits(SCALES)


@pytest.mark.parametrize("write", [pickled, saved, lambda state: as_tensor(saved(state).getvalue()), dict])
@pytest.mark.parametrize("device", ["cpu", "cuda:3"])
def test_te_1_state_opens_on_the_cpu(monkeypatch, write, device):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    inverses = {"scale_inv_fwd": 1 / SCALES.scale_fwd, "scale_inv_bwd": 1 / SCALES.scale_bwd}
    buffers = {"global_fp8_buffer": {"FWD_AMAX_1": [SCALES.amax_history_fwd[0]]}, "global_fp8_state": {1: None}}
    assert bits(decode(write(FIELDS | inverses | buffers | EXTRA))) == bits(SCALES)


def test_te_1_checkpoint_file_opens_as_documented(tmp_path):
    torch.save({"_extra_state": saved(FIELDS)}, tmp_path / "te1.pt")
    with torch.serialization.safe_globals([io.BytesIO]):
        checkpoint = torch.load(tmp_path / "te1.pt", map_location="cpu", weights_only=True)
    assert bits(decode(checkpoint["_extra_state"])) == bits(SCALES)


@each_writer
def test_te_views_keep_their_offsets_and_strides(write):
    views = {name: torch.stack([tensor + 1, tensor], -1)[..., 1] for name, tensor in FIELDS.items()}
    views["amax_history_fwd"] = SCALES.amax_history_fwd.T.contiguous().T
    assert bits(decode(write(views))) == bits(SCALES)


@pytest.mark.parametrize("write", [pickled, saved, dict])
def test_non_finite_amaxes_from_te_become_zero(write):
    history = torch.tensor([[0.0, 0.0], [math.inf, 2.0], [3.0, math.nan], [1.0, 0.0]])
    scales = decode(write(FIELDS | {"amax_history_bwd": history}))
    assert scales.amax_history_bwd.tolist() == [[0, 0], [0, 2], [3, 0], [1, 0]]
    assert history[1, 0] == math.inf


# No code runs


@pytest.fixture
def canary(tmp_path, monkeypatch):
    """A module outside the allow-list, whose function `sing` records its calls."""
    (tmp_path / "canary.py").write_text("calls = []\ndef sing(*args):\n    calls.append(args)\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("canary")
    sys.modules.pop("canary", None)


@each_writer
@pytest.mark.parametrize("key", ["recipe", "scale_fwd", "unused"])
def test_a_function_outside_the_allow_list_is_refused_and_not_called(canary, write, key):
    with pytest.raises(ValueError, match=r"calls 'canary\.sing', which is not allowed"):
        decode(write(FIELDS | {key: Calls(canary.sing)}))
    assert canary.calls == []


def test_a_refused_module_is_not_imported(canary):
    blob = pickle.dumps(Calls(canary.sing))
    pickle.loads(blob)
    assert canary.calls == [()]  # An ordinary unpickler does call it.
    del sys.modules["canary"]
    with pytest.raises(ValueError, match="not allowed"):
        decode(as_tensor(blob))
    assert "canary" not in sys.modules


def test_a_call_nested_in_a_storage_is_refused_and_not_called(canary):
    storage = Calls(torch.storage._load_from_bytes, pickle.dumps(Calls(canary.sing), 2))
    scale = Calls(torch._utils._rebuild_tensor_v2, storage, 0, (3,), (1,), False, {})
    with pytest.raises(ValueError, match="not allowed"):
        decode(pickled(FIELDS | {"scale_fwd": scale}))
    assert canary.calls == []


@pytest.mark.parametrize(
    ("blob", "message"),
    [
        (b"\x80\x02cbuiltins\ngetattr\nccanary\nsing\nX\x08\0\0\0__call__\x86R)R.", "something other than a named"),
        (b"\x80\x02(icanary\nsing\n.", "opcode INST"),
        (b"\x80\x02(ccanary\nsing\no.", "opcode OBJ"),
        (b"\x80\x02ccanary\nsing\n.", "neither scales nor"),
    ],
    ids=["getattr", "INST", "OBJ", "bare name"],
)
def test_other_ways_to_reach_a_function_are_refused(canary, blob, message):
    with pytest.raises(ValueError, match=message):
        decode(as_tensor(blob))
    assert canary.calls == []


def test_a_recipe_with_a_custom_algorithm_opens_without_importing_it(canary, recipe):
    state = pickled({"recipe": recipe(amax_compute_algo=canary.sing)} | FIELDS)
    del sys.modules["canary"]
    assert bits(decode(state)) == bits(SCALES)
    assert "canary" not in sys.modules
    assert canary.calls == []


def test_allowed_names_are_not_called_either(canary, publish):
    cls = publish(type("DelayedScaling", (), {"__init__": canary.sing}))
    assert bits(decode(pickled({"recipe": Calls(cls)} | FIELDS))) == bits(SCALES)
    assert canary.calls == []


# Bad input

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
