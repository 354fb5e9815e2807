"""`ottava train` on several ranks, in real processes, against one process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from harness import training
from ottava._scaling import extra_state
from ottava._tools.cli import app
from ottava._tools.train import folder, machine
from ottava._tools.train.checkpoint import Checkpoint
from ottava._tools.train.ranks import Ranks
from ottava._tools.train.settings import Parallel, Settings, TrainError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")]

# Neither two ranks nor three divide the batch. The last of the validation's 11 rows is a batch of its own.
SMALL = (
    "prose.txt --device cpu --hidden 16 --layers 2 --heads 2 --batch 5 --sequence 8 --steps 6 --lr 0.02 "
    "--validate-every 3"
)
FP32 = f"{SMALL} --precision fp32"
modes = pytest.mark.parametrize("mode", ["ddp", "fsdp"])


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prose.txt").write_bytes(b"The quick brown fox jumps over the lazy dog.\n" * 20)


def train(count, options, faults=None, status=0):
    """What each rank printed. No `count` means a process without a group."""
    ended = training.as_ranks(count, options, faults) if count else [training.alone(options, (faults or {}).get(0))]
    assert [each.status for each in ended] == [status] * len(ended), "\n".join(each.output for each in ended)
    return [each.output for each in ended]


def errors(outputs):
    assert not any("Traceback" in output for output in outputs), outputs
    return [line for output in outputs for line in output.splitlines() if line.startswith("error: ")]


def stop_in(step, rank=0):
    return {rank: (training.signal_in_step, step, signal.SIGINT)}


def saved(out="run"):
    return Checkpoint.read(Path(out, folder.CHECKPOINT))


def metrics(out="run"):
    return json.loads(Path(out, folder.METRICS).read_text())


def assert_same_losses(one, other, rel):
    one, other = saved(one).history, saved(other).history
    assert one.train_loss == pytest.approx(other.train_loss, rel=rel, abs=0)
    assert one.validation_loss == pytest.approx(other.validation_loss, rel=rel, abs=0)


def torchrun(count, options):
    where = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = f"-m torch.distributed.run {where} --nproc-per-node {count} -m ottava train {options}"
    environment = os.environ | training.LOOPBACK
    with subprocess.Popen(
        [sys.executable, *command.split()], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=training.PATIENCE)
        finally:
            process.terminate()  # Unlike a kill, this reaches the ranks.
    assert process.returncode == 0, output
    return output


# Training


@modes
def test_uneven_shares_train_as_one_process_does(mode):
    train(None, f"{FP32} --out alone")
    first, *others = train(3, f"{FP32} --parallel {mode}")
    assert_same_losses("runs/001", "alone", 1e-5)
    # AdamW and clipping hide a wrong factor in the gradients from the losses, but not always from the moments.
    shared, alone = ({n: t for n, t in saved(out).tensors.items() if "exp_avg." in n} for out in ("runs/001", "alone"))
    torch.testing.assert_close(shared, alone, rtol=1e-3, atol=1e-6)
    assert f"{'DDP' if mode == 'ddp' else 'FSDP2'} over gloo: ranks 3, batch 1 or 2 each" in first
    assert not any("GPT" in output or "validation" in output for output in others)
    assert (metrics("runs/001")["ranks"], metrics("runs/001")["parallel"]) == (3, mode)
    assert os.listdir("runs") == ["001"]


@modes
def test_fp8_follows_one_process_and_saves_the_same_scales(mode):
    train(None, f"{SMALL} --out alone")
    train(3, f"{SMALL} --parallel {mode} --out run")
    assert_same_losses("run", "alone", 5e-3)
    name = "model.layers.0.layernorm_mlp._extra_state"
    shared, alone = (extra_state.decode(saved(out).tensors[name]) for out in ("run", "alone"))
    torch.testing.assert_close(shared.amax_history_fwd, alone.amax_history_fwd, rtol=0.2, atol=0)
    torch.testing.assert_close(shared.amax_history_bwd, alone.amax_history_bwd, rtol=0.2, atol=0)


@pytest.mark.parametrize(("dropout", "parts"), [(0, 1), (0.5, 2)])
def test_dropout_differs_between_ranks(dropout, parts):
    faults = dict.fromkeys(range(2), (training.give_each_rank_the_same_row,))
    outputs = train(2, f"{FP32} --batch 2 --steps 1 --dropout {dropout}", faults)
    assert len({line for output in outputs for line in output.splitlines() if line.startswith("part ")}) == parts


def test_torchrun_starts_it():
    train(None, f"{FP32} --out alone")
    assert torchrun(2, f"{FP32} --out run").count("DDP over gloo: ranks 2") == 1
    assert_same_losses("run", "alone", 1e-5)
    assert Path("run", folder.PLOT).exists()


# Stopping and resuming


@modes
def test_a_signal_to_one_rank_saves_once_and_resumes_to_the_same_bits(mode):
    options = f"{SMALL} --dropout 0.1 --parallel {mode}"
    train(2, f"{options} --out unbroken --save-every 0")
    twice = training.signal_in_step, 4, signal.SIGTERM, signal.SIGTERM  # From a scheduler, and again from torchrun.
    faults = {0: (training.print_writes,), 1: (training.several, (training.print_writes,), twice)}
    outputs = train(2, f"{options} --out run", faults, status=143)
    assert [output.count(f"writing {folder.CHECKPOINT}") for output in outputs] == [1, 0]
    assert "Stopped at step 4 of 6" in outputs[0]
    train(2, f"--resume --out run --device cpu --parallel {mode}")
    assert_same_losses("run", "unbroken", 0)
    torch.testing.assert_close(saved().tensors, saved("unbroken").tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "rel"), [("--baseline --precision fp32", 1e-5), ("--precision fp8", 5e-3)])
def test_a_run_moves_between_world_sizes_and_modes(kind, rel):
    train(None, f"{SMALL} {kind} --out alone")
    train(2, f"{SMALL} {kind}", stop_in(1), status=130)
    train(None, "--resume --device cpu", stop_in(2), status=130)
    train(3, "--resume --device cpu --parallel fsdp", stop_in(3, rank=2), status=130)
    train(1, "--resume --device cpu --parallel fsdp", stop_in(5), status=130)
    assert CliRunner().invoke(app, "generate runs/001 --tokens 2 --device cpu").exit_code == 0
    assert "at step 5 of 6" in train(1, "--resume --device cpu")[0]
    assert_same_losses("runs/001", "alone", rel)


# Errors


@pytest.mark.parametrize(
    ("options", "faults", "message"),
    [
        ("--batch 1", {}, "error: --batch 1 is shared among the ranks, so it cannot feed 2"),
        ("--graph", {}, "error: --graph does not work under torchrun"),
        ("--out prose.txt/run", {}, "error: cannot use prose.txt"),
        ("--lr 1e30", {}, "lower --lr"),
        ("", {0: (training.fill_the_disk,)}, "error: cannot write"),
        ("", {1: (os.chdir, "empty")}, "error: rank 1: cannot read prose.txt"),
        ("", {1: (os.chdir, "other")}, "error: ranks 0 and 1 differ in their data"),
    ],
)
def test_a_mistake_on_any_rank_gets_one_line_and_ends_them_all(options, faults, message):
    for name in ("empty", "other"):
        Path(name).mkdir()
    Path("other/prose.txt").write_bytes(bytes(100))
    (line,) = errors(train(2, f"{FP32} {options}", faults, status=1))
    assert message in line
    assert folder.latest() is None


def test_a_rank_that_fails_inside_a_step_says_why_and_the_checkpoint_stays():
    faults = {1: (training.before_step, 3, training.exhaust_memory)}
    other, failed = errors(train(2, f"{FP32} --out run --save-every 0", faults, status=1))
    assert failed.startswith("error: rank 1: out of memory")
    assert other.startswith("error: rank 0 lost touch with another rank")
    assert saved().history.step == 2


def test_parallel_without_torchrun_is_refused():
    (line,) = errors(train(None, f"{FP32} --parallel fsdp", status=1))
    assert "--parallel fsdp needs torchrun" in line


def test_each_rank_takes_a_gpu_of_its_own(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda index: None)
    second = Ranks(Parallel.DDP, rank=3, size=4, local_rank=1, local_size=2)
    assert machine.select_device(None, second) == torch.device("cuda", 1)
    assert current == [1]
    with pytest.raises(TrainError, match="every rank on one GPU"):
        machine.select_device("cuda:0", second)
    with pytest.raises(TrainError, match="this machine has 2: lower --nproc-per-node"):
        machine.select_device("cuda", Ranks(Parallel.DDP, rank=2, size=3, local_rank=2, local_size=3))


def test_a_model_too_large_for_one_device_is_not_refused_when_sharded():
    settings = Settings.new({"preset": "gpt2048", "batch": 8}, gpu=True)
    assert settings.least_memory_of_a_rank(8, sharded=False) == settings.least_memory_bytes
    assert settings.least_memory_of_a_rank(8, sharded=True) == settings.least_memory_bytes // 4


# On a GPU


@pytest.mark.gpu
@modes
def test_one_rank_over_nccl_trains_and_resumes_as_a_plain_process_does(mode):
    options = "--preset tiny --hidden 256 --batch 32 --sequence 128 --steps 30 --lr 1e-3 --validate-every 10"
    for command in (f"{options} --out alone", "--resume --out alone --steps 40"):
        assert CliRunner().invoke(app, f"train {command} --no-graph", catch_exceptions=False).exit_code == 0
    output = torchrun(1, f"{options} --out run --parallel {mode}")
    torchrun(1, f"--resume --out run --steps 40 --parallel {mode}")
    assert f"{'DDP' if mode == 'ddp' else 'FSDP2'} over NCCL, without a CUDA graph: ranks 1" in output
    assert (metrics()["device"], metrics()["parallel"]) == (torch.cuda.get_device_name(0), mode)
    assert_same_losses("run", "alone", 0.02)  # Some kernels sum in no fixed order.
