"""When trials run, what is remembered of them, and what runs afterwards."""

import json
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import ottava
from ottava import _ops
from ottava._ops import attention
from ottava._runtime import hardware, trials
from ottava._runtime.hardware import Chip
from ottava._runtime.packs import files
from ottava._runtime.packs.instances import Toolchain
from ottava._runtime.trials import PASSED, Outcome

launch = pytest.importorskip("ottava._runtime.launch")

GPU, ALL = torch.device("cuda", 0), ["16-bit", "FP8", "Gluon", "attention"]
ON_GPU = SimpleNamespace(device=GPU, numel=lambda: 1, dtype=torch.bfloat16, itemsize=2, shape=(64,), is_cpu=False)
FAILED = Outcome("failed", "the check of norms raised an error")


@pytest.fixture(autouse=True)
def _trials_are_on(monkeypatch, tmp_path):
    monkeypatch.setenv("OTTAVA_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("OTTAVA_TRIALS")


@pytest.fixture
def start(monkeypatch):
    """Pose as a new process on a GPU whose trials end as given, or else pass. Returns the families that it tries."""
    for module, name in ((hardware, "support"), (_ops, "_kernels")):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def start(ends=(), triton="3.99.0", capability=90):
        tried = []
        monkeypatch.setattr(trials, "run", lambda family, *_: tried.append(family) or dict(ends).get(family, PASSED))
        monkeypatch.setattr(trials, "toolchain", lambda: Toolchain("1.0", "digest", triton))
        monkeypatch.setattr(hardware, "chip", lambda index: Chip(capability, 100))
        monkeypatch.setattr(hardware, "_outcomes", {})
        monkeypatch.setattr("ottava._core.fallback._warned", set())
        monkeypatch.setattr(launch, "GLUON", True)
        return tried

    return start


def in_use():
    kernels = _ops.select(ON_GPU) is not _ops.reference
    used = (
        kernels,
        not hardware.support(GPU).no_fp8,
        kernels and launch.GLUON,
        attention.select(ON_GPU) is not attention.reference_attention,
    )
    return [family for family, is_used in zip(ALL, used, strict=True) if is_used]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("triton", "capability", "due"),
    [
        ("3.6.0", 90, []),
        ("3.9.0", 90, []),
        ("3.7.0", 90, ALL),
        ("3.9.0", 120, ALL),
        ("3.9.0", 80, ["16-bit", "Gluon", "attention"]),
    ],
)
def test_what_we_have_not_run_is_tried_once(start, triton, capability, due):
    for expected in (due, []):
        tried = start(triton=triton, capability=capability)
        assert in_use() == (due or ALL)
        assert tried == expected


@pytest.mark.parametrize("family", ALL)
def test_a_failure_falls_back_with_a_warning_in_this_process_and_the_next(start, family):
    for is_first in (True, False):
        tried = start({family: FAILED})
        with pytest.warns(ottava.FallbackWarning, match=f"{family} kernels failed .* sm_90: {FAILED.reason}") as caught:
            assert in_use() == ([] if family == "16-bit" else [other for other in ALL if other != family])
        assert (len(caught), bool(tried)) == (1, is_first)
    if family == "attention":
        assert attention.select_dense(ON_GPU, (1, 1, 8, 64), (1, 1, 8, 64), True, 0.0) is None


@pytest.mark.parametrize("outcome", [PASSED, FAILED, Outcome("untried", "the GPU is full")])
def test_the_grouped_kernels_are_tried_at_their_own_first_use_and_run_only_if_they_pass(start, monkeypatch, outcome):
    monkeypatch.setattr(hardware, "_outcome_on_demand", hardware._outcome_on_demand.__wrapped__)
    for is_first in (True, False):
        tried = start({"grouped": outcome})
        assert in_use() == ALL and "grouped" not in tried
        tried.clear()
        with warnings.catch_warnings(record=True) as caught:
            assert (_ops.select_grouped(GPU) is _ops.reference_grouped) == (outcome != PASSED)
        assert [outcome.reason in str(warning.message) for warning in caught] == [True] * (outcome != PASSED)
        assert tried == ["grouped"] * (is_first or outcome.verdict == "untried")


def test_a_tested_triton_tries_only_what_the_gpu_tests_have_not_reached(start):
    tried = start(triton="3.6.0")
    for family in trials.ON_DEMAND:
        trials.outcomes(0, 90, alone=family)
    assert tried == ["main_grad", "Blackwell"]


@pytest.mark.parametrize("gluon", [PASSED, FAILED])
@pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
def test_a_family_on_demand_is_tried_with_gluon_only_if_that_has_passed(start, monkeypatch, gluon):
    monkeypatch.setattr(hardware, "_outcome_on_demand", hardware._outcome_on_demand.__wrapped__)
    start({"Gluon": gluon})
    hardware.support(GPU)
    monkeypatch.setattr(trials, "run", lambda *arguments: PASSED if arguments[-1] == (gluon == PASSED) else FAILED)
    assert not hardware.problem_on_demand("microscaling", GPU)


def test_a_trial_that_cannot_run_is_not_remembered(start):
    start({"16-bit": Outcome("untried", "the GPU is full")})
    with pytest.warns(ottava.FallbackWarning, match="could not be tried .*: the GPU is full"):
        assert in_use() == ["16-bit", "FP8", "attention"]
    tried = start()
    assert in_use() == tried == ALL


def test_trying_again_replaces_what_is_remembered_even_where_no_trial_is_due(start):
    for ends, expected in (({"Gluon": FAILED}, ["16-bit", "FP8", "attention"]), ({}, ALL)):
        start(ends, triton="3.9.0")
        hardware.try_again(GPU)
        tried = start(triton="3.9.0")
        with warnings.catch_warnings(action="ignore"):
            assert (in_use(), tried) == (expected, [])


def test_another_compiler_is_tried_afresh(start, monkeypatch):
    for triton, options in (("3.98.0", ""), ("3.99.0", ""), ("3.99.0", "-O1")):
        monkeypatch.setenv("PTXAS_OPTIONS", options)
        tried = start(triton=triton)
        assert in_use() == tried == ALL


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"16-bit": 3}', '{"16-bit": ["fine", ""]}', '{"x": ["passed", ""]}'])
def test_a_damaged_entry_is_replaced(start, text):
    start()
    in_use()
    (entry,) = files.cache_folder().glob("*.trials")
    entry.write_text(text)
    tried = start()
    assert in_use() == tried == list(json.loads(entry.read_text())) == ALL
    files.clear(files.cache_folder())
    assert not entry.exists()


def test_a_cache_that_cannot_be_written_costs_one_trial_in_each_process(start, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OTTAVA_CACHE_DIR", str(tmp_path / "file"))
    tried = start()
    assert in_use() == in_use() == tried == ALL


def test_one_runs_the_trials_while_the_others_wait(start, monkeypatch):
    tried, run = start(), trials.run
    monkeypatch.setattr(trials, "run", lambda *arguments: time.sleep(0.05) or run(*arguments))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(trials.outcomes, range(4), [90] * 4))
    assert (found, tried) == ([dict.fromkeys(ALL, PASSED)] * 4, ALL)


def test_the_switch(start, monkeypatch):
    monkeypatch.setenv("OTTAVA_TRIALS", "0")
    tried = start({"16-bit": FAILED})
    assert (in_use(), tried) == (ALL, [])
    monkeypatch.setenv("OTTAVA_TRIALS", "off")
    with pytest.raises(ValueError, match="OTTAVA_TRIALS must be 0 or 1"):
        trials.outcomes(0, 90)


def test_the_compiler_does_not_trace_a_trial(start):
    tried = start({"FP8": FAILED})
    compiled = torch.compile(lambda x: x + bool(hardware._trial_problems(0)[1]), backend="eager", fullgraph=True)
    with pytest.warns(ottava.FallbackWarning):
        assert compiled(torch.zeros(())) == 1
    assert tried == ALL


STEP = f"""print({trials.REPORT_PREFIX + json.dumps(Outcome("failed", "a check"))!r}, flush=True)"""


@pytest.mark.parametrize(
    ("script", "verdict", "reason"),
    [
        (f"{STEP}; sys.exit('LLVM ERROR')", "failed", "a check ended its process with status 1 (LLVM ERROR)"),
        (f"{STEP}; time.sleep(60)", "failed", "a check did not end in 3 seconds"),
        (f"{STEP}; os.kill(os.getpid(), 9)", "untried", "the trial was stopped by signal 9"),
        ("sys.exit('no torch')", "untried", "starting up ended its process with status 1 (no torch)"),
    ],
    ids=["crash", "hang", "killed", "no start"],
)
def test_a_trial_that_does_not_end_well(monkeypatch, script, verdict, reason):
    monkeypatch.setattr(trials, "_program", lambda: [sys.executable, "-c", f"import os, sys, time; {script}"])
    monkeypatch.setattr(trials, "_SECONDS", 3)
    assert trials.run("FP8", 0, 90, True) == (verdict, reason)


def test_the_real_program_with_no_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    (tmp_path / "torch.py").write_text("raise SystemExit('the working folder was imported')")
    verdict, reason = trials.run("16-bit", 0, 90, False)
    assert verdict == "untried"
    assert reason.startswith("a second process cannot use the GPU")


FIRST_USE = """
import warnings
import torch
import ottava
from ottava._runtime import hardware, launch, trials

trials.TESTED.clear()
warnings.simplefilter("error", ottava.FallbackWarning)
x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
states = torch.get_rng_state(), torch.cuda.get_rng_state()
with torch.cuda.graph(graph):
    support = hardware.support(x.device)
    y = x + 1
assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
graph.replay()
assert y.tolist() == [2] * 4
ottava.LayerNorm(4, device="cuda")(x)
assert support == hardware.possible_support(x.device) and launch.GLUON
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_every_trial_passes_on_this_gpu_at_a_first_use_inside_a_capture(device):
    support = hardware.possible_support(device)
    if support.no_kernels:
        pytest.skip("this GPU runs no kernels")
    done = subprocess.run([sys.executable, "-c", FIRST_USE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (entry,) = files.cache_folder().glob("*.trials")
    assert json.loads(entry.read_text()) == {
        name: ["passed", ""] for name in ALL if name != "FP8" or not support.no_fp8
    }
