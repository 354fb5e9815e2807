"""`ottava train`, as a user runs it."""

import gzip
import hashlib
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import ottava.models
from harness.train_command import (
    BASELINE,
    PROSE,
    SAVED,
    SMALL,
    contents,
    enter_workplace,
    error,
    losses,
    metrics,
    train,
)
from ottava._tools.cli import app
from ottava._tools.train import folder, results
from ottava._tools.train.checkpoint import Checkpoint
from ottava._tools.train.data import Data
from ottava._tools.train.trainer import Trainer

can_plot = results.can_plot
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, locks or file names")


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    enter_workplace(tmp_path, monkeypatch)


def assert_same_run(one, other):
    assert losses(one) == losses(other)
    torch.testing.assert_close(*(load_file(Path(out, folder.CHECKPOINT)) for out in (one, other)), rtol=0, atol=0)


def signal_in_step(monkeypatch, number, *signals):
    """Deliver `signals` once, as step `number`, counted from 1, begins."""
    batch, pending = Data.batch, list(signals)

    def signalling(self, step):
        while step + 1 == number and pending:
            signal.raise_signal(pending.pop(0))
        return batch(self, step)

    monkeypatch.setattr(Data, "batch", signalling)


# Training


@pytest.mark.parametrize("mode", ["--baseline", "--precision fp8"])
def test_it_learns_a_text(mode):
    output = train(f"{SMALL} {mode} prose.txt --out run --steps 80 --batch 8 --lr 0.02 --validate-every 30")
    saved = metrics()
    assert saved["train"]["loss"][0] == pytest.approx(math.log(256), abs=0.1)
    assert saved["validation"]["step"] == [30, 60, 80]
    assert saved["final_validation_loss"] < 2.0  # Letter frequencies alone give 3.1.
    assert saved["tokens_per_second"] > 0
    assert f"Validation loss {saved['final_validation_loss']:.4f} after 80 steps." in output
    assert ("emulated" in output) == ("fp8" in mode)


def test_results_go_to_the_next_numbered_folder_with_a_plot(monkeypatch):
    assert "pip install matplotlib" in train(BASELINE)
    monkeypatch.setattr(results, "can_plot", can_plot)
    train(BASELINE)
    assert contents("runs/001").keys() == {folder.CHECKPOINT, folder.METRICS}
    assert contents("runs/002").keys() == {folder.CHECKPOINT, folder.METRICS, folder.PLOT}
    assert contents("runs/002")[folder.PLOT].startswith(b"\x89PNG")
    assert {path.stat().st_mode for path in Path("runs/002").iterdir()} == {Path("prose.txt").stat().st_mode}


def test_the_seed_decides_the_run():
    for out, seed in (("first", 3), ("again", 3), ("other", 4)):
        train(f"{BASELINE} --dropout 0.1 --seed {seed} --out {out}")
    assert_same_run("first", "again")
    assert losses("first") != losses("other")


def test_the_validation_loss_is_the_mean_over_held_out_bytes_of_the_saved_model():
    train(f"{BASELINE} prose.txt --precision fp32 --lr 0.05 --validation-batches 9 --out run")
    model = ottava.models.GPT(ottava.models.GPTConfig(hidden=16, layers=1, heads=2, sequence=8), baseline=True)
    model.load_state_dict({n.removeprefix("model."): t for n, t in load_file(SAVED).items() if n.startswith("model.")})
    rows = torch.tensor(list(PROSE[-90:])).unfold(0, 9, 8)  # Eleven, so the last batch is short.
    expected = torch.nn.functional.cross_entropy(model.cpu()(rows[:, :-1]).mT, rows[:, 1:])
    assert metrics()["final_validation_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    assert "6/6" in train(BASELINE)


# Stopping and resuming


@pytest.mark.parametrize(
    "mode",
    [
        "--baseline",
        "--precision bf16",
        "--precision fp32",
        "--recipe delayed",
        "--recipe current",
        "--recipe block",
        "--memory lean",
    ],
)
def test_a_run_resumed_after_ctrl_c_equals_an_unbroken_one(mode, monkeypatch):
    options = f"{SMALL} {mode} prose.txt --dropout 0.1 --validate-every 3"
    train(f"{options} --out unbroken")
    signal_in_step(monkeypatch, 3, signal.SIGINT)
    assert "Stopped at step 3 of 6" in train(f"{options} --out run", status=130)
    assert metrics()["final_validation_loss"] is None
    assert "Resuming run at step 3 of 6" in train("--resume --out run --device cpu")
    assert_same_run("run", "unbroken")


def test_sigterm_saves_too_and_the_handlers_are_put_back(monkeypatch):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    signal_in_step(monkeypatch, 2, signal.SIGTERM)
    train(f"{BASELINE} --out run", status=143)
    assert Checkpoint.read(SAVED).history.step == 2
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


@pytest.mark.parametrize(("returncode", "status"), [(-signal.SIGINT, 130), (255, 1)])
def test_ctrl_c_that_kills_the_compiler_saves_and_its_own_failure_does_not(returncode, status, monkeypatch):
    def compiling(self, batch):
        signal.raise_signal(signal.SIGINT)
        try:
            raise subprocess.CalledProcessError(returncode, "ptxas")
        except subprocess.CalledProcessError as error:
            raise RuntimeError("ptxas failed") from error

    monkeypatch.setattr(Trainer, "validation_loss", compiling)
    assert CliRunner().invoke(app, ["train", *["--device", "cpu", "--steps", "2", "--out", "run"]]).exit_code == status
    assert Path("run", folder.CHECKPOINT).exists() == (status == 130)


def test_a_second_ctrl_c_quits_at_once_and_keeps_the_last_checkpoint(monkeypatch):
    signal_in_step(monkeypatch, 4, signal.SIGINT, signal.SIGINT)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        result = CliRunner().invoke(app, f"train {BASELINE} --out run --save-every 0")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert result.exit_code != 0
    assert Checkpoint.read(SAVED).history.step == 3


@posix
@pytest.mark.slow
def test_a_killed_process_resumes_from_a_whole_checkpoint(monkeypatch):
    options = f"{BASELINE} --precision fp32 --steps 100000"
    command = [sys.executable, "-m", "ottava", "train", *options.split(), "--out", "run", "--save-every", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 120
            while not (Path("run", folder.METRICS).exists() and metrics()["step"] >= 3):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert "another run is writing to run" in error("--resume --out run")
        finally:
            process.kill()
    last = Checkpoint.read(SAVED).history.step + 2
    for command in ("--resume --out run --device cpu", f"{options} --out unbroken"):
        signal_in_step(monkeypatch, last, signal.SIGINT)
        train(command, status=130)
    assert losses()[0]["loss"] == pytest.approx(losses("unbroken")[0]["loss"], rel=1e-6)
    assert contents().keys() == {folder.CHECKPOINT, folder.METRICS}


def test_resume_takes_the_last_numbered_run_and_can_lengthen_it():
    train(BASELINE)
    train(f"{BASELINE} --seed 1")
    before = losses("runs/002")[0]["loss"]
    train("--resume --steps 9 --device cpu")
    assert (metrics("runs/001")["step"], metrics("runs/002")["step"]) == (6, 9)
    assert losses("runs/002")[0]["loss"][:6] == before


def test_resume_without_a_checkpoint_starts_and_with_a_finished_one_adds_nothing():
    assert "no checkpoint to resume from" in train(f"{BASELINE} --resume --out run")
    shutil.copytree("run", "finished")
    train(f"{BASELINE} --resume --out run")
    assert_same_run("run", "finished")


def test_resume_accepts_the_same_text_under_another_name():
    train(f"{BASELINE} prose.txt --out run")
    Path("prose.txt").rename("moved.txt")
    assert "cannot read" in error("--resume --out run")
    train("moved.txt --resume --out run --steps 7 --device cpu")
    assert metrics()["data"]["files"] == [str(Path("moved.txt").absolute())]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (BASELINE, "already holds a run"),
        ("--resume --hidden 32", "has hidden=16, not 32"),
        ("--resume --precision fp32", "has precision=bf16, not fp32"),
        ("--resume --steps 5", "has done 6 steps"),
        ("--resume prose.txt", "trained on other data"),
    ],
)
def test_a_saved_run_is_neither_overwritten_nor_resumed_as_another(options, message):
    train(f"{BASELINE} --out run")
    before = contents()
    assert message in error(f"{options} --out run")
    assert contents() == before


def test_a_diverged_run_stops_and_saves_no_nan():
    assert "lower --lr" in train(f"{BASELINE} --lr 1e30 --out run --save-every 0", status=1)
    assert all(tensor.isfinite().all() for tensor in load_file(SAVED).values())


# Bad input


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("missing.txt", "cannot read missing.txt: No such file"),
        ("prose.txt missing.txt", "cannot read missing.txt"),
        ("empty.txt", "empty.txt is empty"),
        ("empty.txt empty.txt", "the text of the 2 files is empty"),
        ("short.txt", "short.txt is too short: it has 17 bytes, and --sequence 8 needs at least 18"),
        (".", ". is a folder"),
        pytest.param(os.devnull, "is a device", marks=posix),
        ("--out prose.txt", "prose.txt is a file"),
        ("--out prose.txt/run", "cannot use prose.txt"),
        ("--steps 0", "--steps must be from 1"),
        ("--seed -1", "--seed must be from 0"),
        ("--heads 3", "--hidden (16) must be a multiple of --heads (3)"),
        ("--lr nan", "--lr must be a positive"),
        ("--dropout 1", "--dropout must be"),
        ("--save-every nan", "--save-every must be"),
        ("--baseline --precision fp8", "has no FP8"),
        ("--precision bf16 --recipe block", "--recipe block needs --precision fp8"),
        ("--baseline --memory lean", "--memory lean needs --precision fp8"),
        ("--device tpu", "--device must be cpu, cuda or cuda:N"),
        ("--device cuda:99", "--device cuda:99: "),
        ("--graph", "--graph needs a GPU"),
        pytest.param("--layers 2000000000", "this run needs over", marks=posix),
        pytest.param("--batch 2000000000", "this run needs over", marks=posix),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(options, message):
    Path("empty.txt").touch()
    Path("short.txt").write_bytes(bytes(17))
    before = contents(".")
    assert message in error(f"{SMALL} {options}")
    assert contents(".") == before


def test_running_out_of_memory_gets_a_line_and_no_empty_run_for_resume_to_find(monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "error: out of memory" in train(BASELINE, status=1)
    assert folder.latest() is None


@pytest.mark.parametrize("name", [".partial", ".partial/checkpoint.safetensors", ".partial/drafts/one", ".tmpAb12Cd"])
def test_a_run_deletes_nothing_that_it_did_not_write(name):
    mine = Path("run", name)
    mine.parent.mkdir(parents=True)
    mine.write_bytes(PROSE)
    train(f"{BASELINE} {mine} --out run")
    train("--resume --out run --steps 7 --device cpu")
    assert "already holds a run" in error(f"{BASELINE} --out run")
    assert mine.read_bytes() == PROSE
    assert set(os.listdir("run")) == {folder.CHECKPOINT, folder.METRICS, Path(name).parts[0]}


def test_a_compressed_file_is_refused_unless_the_run_began_on_it():
    packed = gzip.compress(PROSE)
    Path("book.gz").write_bytes(packed)
    refusal = "error: book.gz is compressed (gzip): decompress it first"
    assert error(f"{BASELINE} prose.txt book.gz") == refusal
    train(f"{BASELINE} prose.txt --out run")
    assert error("book.gz --resume --out run") == refusal
    replace(Checkpoint.read(SAVED), files=["book.gz"], sha256=hashlib.sha256(packed).hexdigest()).write(Path("old"))
    Path("old").replace(SAVED)
    assert "Resuming run at step 6 of 7" in train("--resume --out run --steps 7 --device cpu")


def test_another_programs_results_are_not_overwritten():
    Path(folder.METRICS).write_text("mine")
    assert "holds metrics.json but no checkpoint" in error(f"{BASELINE} --out .")
    assert Path(folder.METRICS).read_text() == "mine"


@posix
def test_file_names_are_printed_as_text():
    name, shown = "[bold]:smile:\x1b[2J\n.txt", r"[bold]:smile:\x1b[2J\n.txt"
    assert f"cannot read {shown}:" in error(BASELINE, name)
    Path(name).write_bytes(PROSE)
    output = train(BASELINE, name, "--out", name + "2")
    assert f"bytes from {shown}" in output
    assert f" in {shown}2" in output
    assert "\x1b" not in output


@posix
def test_a_folder_that_could_not_be_resumed_from_is_refused_before_training():
    assert "not a UTF-8 name" in error(BASELINE, "--out", os.fsdecode(b"caf\xe9"))


# On a GPU

ON_GPU = "--preset tiny --hidden 256 --batch 32 --sequence 128 --steps 30 --lr 1e-3 --validate-every 10"


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["--baseline", "--precision fp8", "--precision fp8 --no-graph"])
def test_a_run_resumed_on_the_gpu_follows_an_unbroken_one(mode, monkeypatch):
    options = f"{ON_GPU} {mode} --dropout 0.1"
    train(f"{options} --out unbroken")
    signal_in_step(monkeypatch, 14, signal.SIGINT)
    train(f"{options} --out run", status=130)
    assert metrics()["step"] == 14
    train(f"{options} --out run --resume")
    assert metrics()["graph"] == ("--no-graph" not in mode)
    assert metrics()["device"] == torch.cuda.get_device_name(0)
    for resumed, unbroken in zip(losses(), losses("unbroken"), strict=True):
        assert resumed["loss"] == pytest.approx(unbroken["loss"], rel=0.02)  # Some kernels sum in no fixed order.


@pytest.mark.gpu
def test_a_run_moves_between_the_cpu_and_the_gpu():
    train(f"{SMALL} prose.txt --hidden 64 --out run")
    train("--resume --out run --device cuda --steps 12")
    train("--resume --out run --device cpu --steps 14")
    assert metrics()["validation"]["step"] == [6, 12, 14]
    assert metrics()["validation"]["loss"][2] < metrics()["validation"]["loss"][0]
