"""`load_checkpoint` and `export_state_dict`."""

import copy
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import ottava
from harness import DATA
from harness.modules import assert_equal, build, step


def model(fp8_weights=False):
    with ottava.quantized_model_init(fp8_weights):
        parts = ottava.LayerNorm(32, device="cpu"), *(ottava.Linear(32, 32, device="cpu") for _ in range(2))
    result = nn.Sequential(nn.Linear(32, 32), *parts)
    step(result, torch.randn(4, 32), "delayed")
    return result


def snapshot(module):
    return {key: value.float().clone() for key, value in module.state_dict().items()}


def test_plain_pytorch_weights_load_strictly_and_come_back(tmp_path):
    stock = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32))
    ours, expected = model(), copy.deepcopy(stock.state_dict())
    ours.load_state_dict(stock.state_dict(), strict=True)
    safetensors.torch.save_file(ottava.export_state_dict(ours), tmp_path / "plain.safetensors")
    stock[2].reset_parameters()
    stock.load_state_dict(safetensors.torch.load_file(tmp_path / "plain.safetensors"), strict=True)
    assert_equal(stock.state_dict(), expected)


def test_an_export_for_te_has_its_keys_and_no_scales():
    for case in torch.load(DATA / "te_golden.pt", weights_only=True).values():
        if case["recipe"]:
            module = getattr(ottava, case["module"])(*case["args"], params_dtype=torch.bfloat16, **case["kwargs"])
            module.load_state_dict(case["state"] | case.get("trained_extra_state", {}))
            exported = ottava.export_state_dict(module, "te")
            assert list(exported) == list(case["state"])
            assert_equal({key: value.cpu() for key, value in exported.items()}, case["state"])


@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_files_hold_plain_tensors(tmp_path, save, fp8_weights):
    source, target = model(fp8_weights), model(fp8_weights)
    assert {type(value) for value in source.state_dict().values()} == {torch.Tensor}
    save(source.state_dict(), tmp_path / "file")
    ottava.load_checkpoint(target, tmp_path / "file")
    assert_equal(snapshot(target), snapshot(source))


def test_the_first_format_of_fp8_weights_loads():
    saved = safetensors.torch.load_file(DATA / "fp8_weights_v1.safetensors")
    parts = {"tensor": None, "squares": ottava.recipe.Float8BlockScaling()}
    stored, plain = nn.ModuleDict(), nn.ModuleDict({name: nn.Linear(144, 16) for name in parts})
    for name, recipe in parts.items():
        with ottava.quantized_model_init(recipe=recipe):
            stored[name] = ottava.Linear(144, 16, device="cpu")
    ottava.load_checkpoint(stored, DATA / "fp8_weights_v1.safetensors")
    ottava.load_checkpoint(plain, DATA / "fp8_weights_v1.safetensors")
    assert_equal(snapshot(stored), {key: value.float() for key, value in saved.items()})
    for layer in plain.values():
        torch.testing.assert_close(layer.weight, torch.linspace(1, 9, 144).expand(16, 144), rtol=2**-4, atol=0)


@pytest.mark.parametrize("fp8_weights", [False, True])
def test_fp8_weights_that_transformer_engine_saved(fp8_weights):
    with ottava.quantized_model_init(fp8_weights):
        layers = nn.ModuleDict({name: ottava.Linear(144, 16) for name in ("tensor", "current", "squares")})
    ottava.load_checkpoint(layers, DATA / "te_fp8_weights.pt")
    for layer in layers.values():
        values = layer.weight.detach().clone().cpu()
        torch.testing.assert_close(values, torch.linspace(1, 9, 144).expand(16, 144), rtol=2**-3, atol=0)


DAMAGE = {
    "scales cut short": lambda state: state.update({"3._extra_state": state["3._extra_state"][:-3]}),
    "no inverse scale": lambda state: state.pop("3.weight_scale_inv"),
    "bad inverse scale": lambda state: state["3.weight_scale_inv"].fill_(torch.nan),
    "too many inverse scales": lambda state: state.update({"3.weight_scale_inv": torch.ones(2)}),
    "wrong shape": lambda state: state.update({"3.bias": torch.zeros(31)}),
    "not a tensor": lambda state: state.update({"3.bias": "text"}),
    "sparse": lambda state: state.update({"3.bias": torch.ones(32).to_sparse()}),
    "integers": lambda state: state.update({"3.bias": torch.ones(32).long()}),
    "surplus extra state": lambda state: state.update({"4._extra_state": None}),
    "missing": lambda state: state.pop("3.bias"),
    "surplus": lambda state: state.update({"4.bias": torch.zeros(32)}),
}


@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_changes_nothing(damage, fp8_weights):
    state, target = model(True).state_dict(), model(fp8_weights)
    before = snapshot(target)
    DAMAGE[damage](state)
    with pytest.raises(ValueError, match=r"[34]\.(bias|weight|_extra_state)"):
        ottava.load_checkpoint(target, state)
    assert_equal(snapshot(target), before)


@pytest.mark.parametrize("kind", ["Linear", "MultiheadAttention", "TransformerLayer"])
def test_our_own_modules_check_their_scales_before_they_load_anything(kind):
    state, target = build(kind).state_dict(), build(kind)
    before, last = snapshot(target), list(state)[-1]
    with pytest.raises(ValueError, match=last):
        target.load_state_dict(state | {last: torch.ones(9, dtype=torch.uint8)})
    assert_equal(snapshot(target), before)


@pytest.mark.parametrize("keep", [0, 0.02, 0.5, 0.999])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_file_that_is_cut_short(tmp_path, save, keep):
    save(model().state_dict(), path := tmp_path / "file")
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(ValueError, match="is damaged" if keep else "is empty"):
        ottava.load_checkpoint(model(), path)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_newer_pickle_protocol_is_not_called_damage(tmp_path, protocol):
    torch.save(model().state_dict(), path := tmp_path / "file", pickle_protocol=protocol)
    with pytest.raises(ValueError, match=r"pickle_protocol above 3.*Save it again"):
        ottava.load_checkpoint(model(), path)


def test_a_flipped_bit_in_a_torch_file(tmp_path):
    source = model()
    torch.save(source.state_dict(), path := tmp_path / "file")
    data = bytearray(path.read_bytes())
    data[data.index(source[3].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="checksum"):
        ottava.load_checkpoint(model(), path)


def test_a_tensor_that_is_marked_as_a_folder(tmp_path):
    torch.save(model().state_dict(), path := tmp_path / "file")
    data = bytearray(path.read_bytes())
    data[data.rindex(b"file/data/0PK") - 8] ^= 0x10  # Its attributes in the archive's directory have no checksum.
    path.write_bytes(data)
    with pytest.raises(ValueError, match="marked as a folder"):
        ottava.load_checkpoint(model(), path)


@pytest.mark.parametrize("fp8_weights", [False, True])
def test_tied_weights_must_agree(fp8_weights):
    source, target = model(fp8_weights), model(fp8_weights)
    target[3].weight = target[2].weight
    before = snapshot(target)
    with pytest.raises(ValueError, match=r"2\.weight and 3\.weight are tied"):
        ottava.load_checkpoint(target, source.state_dict())
    assert_equal(snapshot(target), before)
    source[3].weight = source[2].weight
    ottava.load_checkpoint(target, copy.deepcopy(source.state_dict()))
    assert_equal(snapshot(target), snapshot(source))


def test_a_tied_weight_that_diverged_still_loads():
    source, target = model(), model()
    for each in (source, target):
        each[3].weight = each[2].weight
    source[2].weight.data[0, :2] = torch.tensor([torch.nan, torch.inf])
    ottava.load_checkpoint(target, copy.deepcopy(source.state_dict()))
    torch.testing.assert_close(target[3].weight, source[3].weight, rtol=0, atol=0, equal_nan=True)


def test_a_loose_load_must_load_something():
    with pytest.raises(ValueError, match="none of the checkpoint's keys, such as 'model'"):
        ottava.load_checkpoint(model(), {"model": model().state_dict(), "step": 3}, strict=False)


def test_a_part_that_was_made_in_inference_mode_stops_the_whole_load():
    target = model()
    with torch.inference_mode():
        target[3] = ottava.Linear(32, 32, device="cpu")
    before = snapshot(target)
    with pytest.raises(ValueError, match="inference mode"):
        ottava.load_checkpoint(target, model().state_dict())
    assert_equal(snapshot(target), before)


def test_wrappers_that_rename_keys():
    plain, wrapped = model(True), nn.Sequential(*map(checkpoint_wrapper, model(True)))
    ottava.load_checkpoint(wrapped, get_model_state_dict(plain))
    assert_equal(ottava.export_state_dict(wrapped, "te"), ottava.export_state_dict(plain, "te"))
    with pytest.raises(ValueError, match="lacks"):
        ottava.load_checkpoint(wrapped, {})


def test_the_extra_state_of_another_library():
    class Counter(nn.Module):
        count = 1

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = int(state)

    target, state = model().extend([Counter(), Counter()]), model().state_dict()
    before = target[0].weight.clone()
    for extra in ({"4._extra_state": 2}, {"4._extra_state": 2, "5._extra_state": "many"}):
        with pytest.raises(ValueError, match=r"5\._extra_state"):
            ottava.load_checkpoint(target, state | extra)
        assert (target[4].count, torch.equal(target[0].weight, before)) == (1, True)


def test_no_code_from_a_file_runs(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"0.weight": Touch()}, tmp_path / "file")
    with pytest.raises(ValueError, match="more than tensors"):
        ottava.load_checkpoint(model(), tmp_path / "file")
    assert not (tmp_path / "ran").exists()


def test_an_index_cannot_leave_its_folder(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"0.weight": "../other"}}))
    with pytest.raises(ValueError, match="outside its folder"):
        ottava.load_checkpoint(model(), tmp_path)
