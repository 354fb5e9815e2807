"""`ottava generate`"""

import pytest
import torch
from typer.testing import CliRunner

from ottava._tools.cli import app
from ottava._tools.generate import Decoder, load_model

SENTENCE = "naïve \x1b[31m[b]cafés\n"
SIZES = ["--preset", "tiny", "--layers", "1", "--sequence", "24", "--batch", "8", "--steps", "60", "--device", "cpu"]


def command(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.fixture(
    scope="module", params=[["--precision", "fp32"], ["--precision", "fp32", "--baseline"]], ids=["ours", "baseline"]
)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "text").write_text(SENTENCE * 100, encoding="utf-8")
    result = command("train", folder / "text", *SIZES, *request.param, "--out", folder / "out")
    assert result.exit_code == 0, result.output
    return folder / "out"


@pytest.mark.parametrize("weights", [(), ("--fp8-weights",)])
def test_it_recites_what_it_learned_as_text_and_past_its_context(run, weights):
    count = 4 * len(SENTENCE.encode()) - 3
    result = command("generate", run, "--prompt", "na", "--tokens", count, "--temperature", 0, *weights)
    assert result.stdout == 4 * SENTENCE.replace("\x1b", "\\x1b")


def test_a_seed_decides_the_draw(run):
    first, again, other = (
        command("generate", run / "checkpoint.safetensors", "--tokens", 30, "--temperature", 5, "--seed", seed).stdout
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("fp8_weights", [False, True])
def test_cached_and_uncached_decoding_agree(run, device, fp8_weights):
    model, text = load_model(run, device, fp8_weights), SENTENCE.encode()
    assert model.layers[0].layernorm_mlp.primary_weights_in_fp8 == fp8_weights
    decoder = Decoder(model, graph=device.type == "cuda")
    cached = torch.stack([decoder.feed(new).clone() for new in (text[:5], *(bytes([byte]) for byte in text[5:]))])
    uncached = model(torch.tensor([list(text)], device=device))[0, 4:].float()
    assert (cached - uncached).norm() < max(torch.finfo(model.head.weight.dtype).eps, 1e-5) * uncached.norm()


def test_a_long_prompt_is_cut_with_a_note(run):
    result = command("generate", run, "--prompt", SENTENCE * 3, "--tokens", 2)
    assert (result.exit_code, "only the last 24 bytes" in result.stderr) == (0, True)


@pytest.mark.parametrize(("name", "message"), [("missing", "no such file"), ("", "no such file"), ("junk", "damaged")])
def test_a_bad_checkpoint_gets_one_line(tmp_path, name, message):
    (tmp_path / "junk").write_bytes(b"junk" * 9)
    result = command("generate", tmp_path / name)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
