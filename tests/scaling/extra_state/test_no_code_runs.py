"""Loading `_extra_state` runs no code from it."""

import pickle
import sys

import pytest
import torch

from harness.saved_scales import FIELDS, SCALES, Calls, as_tensor, bits, each_writer, pickled
from ottava._scaling.extra_state import decode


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
