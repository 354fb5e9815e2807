"""`ottava inspect`."""

import json
import math
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn
from typer.testing import CliRunner

from harness import DATA
from harness.reports import batch, converted, delayed, feed, linear, train, transformer
from ottava._report import report
from ottava._tools.cli import app
from ottava.recipe import Format

SAVERS = [torch.save, safetensors.torch.save_file]


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)


def figures(path):
    return json.loads(inspect(path, "--json").stdout)


def error(path, *options):
    result = inspect(path, *options)
    assert result.exit_code == 1 and result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    return result.stderr


@pytest.mark.parametrize(
    "options",
    [{}, {"margin": 2}, {"fp8_format": Format.E4M3}, {"fp8_format": Format.E4M3, "amax_compute_algo": "most_recent"}],
)
@pytest.mark.parametrize("save", SAVERS)
def test_a_file_shows_what_its_model_showed(save, options, device, tmp_path):
    model = transformer(device)
    for step in range(3):
        train(model, batch(device, step) / 4**step, delayed(**options))
    save(model.state_dict(), tmp_path / "file")
    assert list(figures(tmp_path / "file").items()) == list(report(model).to_dict().items())


def test_a_spike_is_traced_in_a_state_dict_inside_a_dict(device, tmp_path):
    model = nn.Sequential(*(linear(device) for _ in range(11)))
    for index, layer in enumerate(model):
        feed(layer, delayed(), [1, 500 if index in (2, 10) else 1, 1], device)
    saved = {"step": 3, "model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters()).state_dict()}
    saved["itself"] = saved
    torch.save(saved, tmp_path / "nested.pt")
    assert "input of model.2 jumped 500-fold" in inspect(tmp_path / "nested.pt").stdout
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert "input of 2 jumped 500-fold" in inspect(tmp_path).stdout


def test_what_train_wrote(tmp_path):
    pytest.importorskip("matplotlib")
    shutil.copy(DATA / "train_v1_fp8.safetensors", tmp_path / "checkpoint.safetensors")
    result = inspect(tmp_path, "--plot", tmp_path / "amax.png")
    assert "E5M2" in result.stdout and "exp_avg" not in result.stdout and (tmp_path / "amax.png").stat().st_size
    assert "PyTorch baseline" in inspect(DATA / "train_v1_baseline.safetensors").stdout
    assert "cannot write" in error(tmp_path, "--plot", tmp_path / "absent" / "amax.png")


def test_the_scales_that_te_saved(tmp_path):
    case = torch.load(DATA / "te_golden.pt", weights_only=True)["layer-default"]
    torch.save(case["state"] | case["trained_extra_state"], tmp_path / "te.pt")
    found = figures(tmp_path / "te.pt")
    assert found["fp8/layernorm_mlp.fc2/weight/scale"] == case["scales"]["layernorm_mlp:scaling_fwd.scale"][4]
    assert found["fp8/layernorm_mlp.fc2/grad/scale"] == case["scales"]["layernorm_mlp:scaling_bwd.scale"][2]
    assert not any("core_attention" in key for key in found)


def test_fp8_weights(device, tmp_path):
    model = converted(device, fp8_weights=True)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "file")
    assert figures(tmp_path / "file") == report(model).to_dict()
    for name in ("te_fp8_weights.pt", "fp8_weights_v1.safetensors"):
        assert "stored in FP8" in inspect(DATA / name).stdout


def test_weights_that_are_not_finite_and_names_that_are_not_plain(tmp_path):
    torch.save({"[red]a\x1b]0;\n.weight": torch.full((2, 2), math.inf)}, tmp_path / "file")
    text = inspect(tmp_path / "file").stdout
    assert r"'[red]a\x1b]0;\n.weight' holds infinity or NaN" in text and "\x1b" not in text


@pytest.mark.parametrize("source", ["train_v1_fp8.safetensors", "fp8_weights_v1.safetensors", "te_fp8_weights.pt"])
@pytest.mark.parametrize("share", [0, 0.01, 0.99])
def test_a_file_that_is_cut_short(source, share, tmp_path):
    whole = (DATA / source).read_bytes()
    (tmp_path / "cut").write_bytes(whole[: int(share * len(whole))])
    assert ("is damaged" if share else "is empty") in error(tmp_path / "cut")


def test_a_flipped_bit_in_a_run(tmp_path):
    whole = bytearray((DATA / "train_v1_fp8.safetensors").read_bytes())
    whole[-9] ^= 1
    (tmp_path / "flipped").write_bytes(whole)
    assert "checksum" in error(tmp_path / "flipped")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a\n._extra_state": torch.ones(9, dtype=torch.uint8)}, "_extra_state is damaged"),
        ({"weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}, "are missing"),
        ({"step": 1}, "no weight matrices"),
        ([1], "not a state dict"),
    ],
)
def test_contents_that_make_no_sense(state, message, tmp_path):
    torch.save(state, tmp_path / "file")
    assert message in error(tmp_path / "file")


def test_paths_with_nothing_to_read(tmp_path):
    assert r"absent\n: No such file" in error(tmp_path / "absent\n")
    assert "has none of" in error(tmp_path)
