"""`ottava bench`, as a user runs it. What only a GPU has is posed by stand-ins, but for the last test."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import ottava
from ottava._runtime import hardware
from ottava._runtime.hardware import Chip
from ottava._tools.bench import ladder, layers, meters, rungs, table
from ottava._tools.bench.reference import BF16_LIMIT, FP4_LIMIT, FP8_LIMIT
from ottava._tools.bench.results import Ladder, Result, Status, fp8_pays_from
from ottava._tools.bench.settings import Preset, Settings, Work
from ottava._tools.bench.stack import Inputs, Stack
from ottava._tools.cli import app
from ottava._tools.train import results
from ottava._tools.train.settings import Recipe

SMALL = "--device cpu --hidden 32 --heads 4 --batch 2 --sequence 16 --rounds 1 --seconds 0"
LLAMA = "--style llama --kv-heads 2"
LADDER = ["baseline", "modules-bf16", "modules-fp8", "layer-fp8"]
can_plot = results.can_plot


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(results, "can_plot", lambda: False)  # A chart takes longer than these runs.
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)  # So does importing the compiler.
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def bench(options, *verbatim, status=0):
    result = CliRunner().invoke(app, ["bench", *SMALL.split(), *options.split(), *verbatim], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def report():
    return json.loads(Path("runs/bench/bench.json").read_text())


def figures():
    (work,) = report()["works"]
    return work["rungs"]


def row(output, name):
    (line,) = (line for line in output.splitlines() if line.startswith(f"{name} "))
    return line.removeprefix(name).strip()


def install(monkeypatch, modules):
    """Make these modules importable, and leave the other peers absent."""
    find_spec = importlib.util.find_spec
    present = {name.partition(".")[0] for name in modules} | {"triton"}
    peers = ("transformer_engine", "torchao", "triton")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name in present if name in peers else find_spec(name, *rest)
    )
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)


def test_the_table_and_the_json_hold_the_same_figures():
    output = bench("--rounds 3")
    assert "FP8 is emulated" in output
    assert "Launches and memory are not counted" in output
    assert "pip install matplotlib" in output
    saved, found = report(), figures()
    assert (saved["device"], saved["fp8_emulated"], saved["versions"]["torch"]) == ("cpu", True, torch.__version__)
    assert list(found) == LADDER
    for name, rung in found.items():
        assert len(rung["rounds_ms"]) == 3
        assert rung["ms"] == statistics.median(rung["rounds_ms"])
        assert rung["speedup"] == pytest.approx(found["baseline"]["ms"] / rung["ms"])
        assert rung["tokens_per_second"] == pytest.approx(32 / (rung["ms"] / 1e3))
        assert rung["tflops"] == pytest.approx(saved["works"][0]["flops"] / (rung["ms"] / 1e3) / 1e12)
        assert rung["launches"] is rung["kept_bytes"] is None
        cells = row(output, name).split()
        assert (cells[0], cells[-1]) == (f"{rung['ms']:,.2f}", f"{rung['error']:.3f}")


@pytest.mark.parametrize(
    ("options", "recipe", "memory"),
    [
        ("--layers 2", "DelayedScaling", "default"),
        (f"{LLAMA} --memory lean", "DelayedScaling", "lean"),
        ("--recipe current --ffn 50 --sequence 13", "Float8CurrentScaling", "default"),
        (f"{LLAMA} --recipe block", "Float8BlockScaling", "default"),
        ("--recipe nvfp4", "NVFP4BlockScaling", "default"),
    ],
)
def test_each_rung_runs_in_the_precision_that_it_names(monkeypatch, options, recipe, memory):
    asked, autocast = set(), ottava.autocast

    def recording(**keywords):
        asked.add((type(keywords["recipe"]).__name__, keywords["memory"]))
        return autocast(**keywords)

    monkeypatch.setattr(ottava, "autocast", recording)
    bench(options)
    assert asked == {(recipe, memory)}
    quantized = (0.2, FP4_LIMIT) if "nvfp4" in options else (0.04, FP8_LIMIT)
    for name, rung in figures().items():
        least, most = quantized if "fp8" in name else (0.001, 0.04)
        assert least < rung["error"] < most, name


def test_sizes_that_are_not_given_follow_those_that_are():
    def sizes(work):
        return work.hidden, work.ffn, work.heads, work.kv_heads

    assert sizes(Work.new(Preset.GPT768, {"hidden": 1024, "heads": 8})) == (1024, 4096, 8, 8)
    assert sizes(Work.new(Preset.LLAMA8B, {"hidden": 2048, "heads": 16})) == (2048, 7168, 16, 8)
    assert sizes(Work.new(Preset.LLAMA8B, {"style": "gpt"})) == (4096, 14336, 32, 32)
    swept = Work.new(Preset.LLAMA8B, {}).sweep("8192,512,512")
    assert list(map(sizes, swept)) == [(512, 1792, 4, 1), (8192, 28672, 64, 16)]


@pytest.mark.parametrize("given", [{"layers": 2}, {"style": "llama", "kv_heads": 2}])
def test_flops_are_those_that_pytorch_counts_with_attention_halved(given):
    work, meta = Work.new(Preset.TINY, given), torch.device("meta")
    x = torch.empty(work.batch, work.sequence, work.hidden, dtype=layers.DTYPE, device=meta)
    stack = Stack(work, meta, layers.baseline_layer)
    with FlopCounterMode(display=False) as counter:
        stack.step(Inputs(x.clone().requires_grad_(), x))
    counts = counter.get_flop_counts()["Global"]
    assert work.flops == sum(counts.values()) - counts[torch.ops.aten.bmm] // 2


def _wrong_output(self, x, forward):
    return forward(self, x) + x


def _wrong_gradient(self, x, forward):
    self.self_attention.proj.bias.requires_grad_(False)
    return forward(self, x)


def _not_a_number(self, x, forward):
    return forward(self, x) * torch.nan


def _crash(self, x, forward):
    raise RuntimeError("[red]no \x1b[0m kernel\nsecond line")


def _out_of_memory(self, x, forward):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (_wrong_output, f", and the limit is {BF16_LIMIT}"),
        (_wrong_gradient, "the gradient of 0.proj.bias is off by 1.000"),
        (_not_a_number, "the error in the output is not finite"),
        (_crash, r"RuntimeError: [red]no \x1b[0m kernel"),
        (_out_of_memory, "out of memory: use a smaller --batch"),
    ],
)
def test_a_rung_that_fails_is_shown_and_not_timed(monkeypatch, fault, reason):
    forward, milliseconds, timed = layers.ModulesLayer.forward, meters.milliseconds, []
    monkeypatch.setattr(layers.ModulesLayer, "forward", lambda self, x: fault(self, x, forward))
    monkeypatch.setattr(meters, "milliseconds", lambda *arguments: timed.append(1) or milliseconds(*arguments))
    line = row(bench("", status=1), "modules-bf16")
    assert line.startswith("failed: ")
    assert reason in line
    found = figures()
    assert [rung["status"] for rung in found.values()] == ["ok", "failed", "failed", "ok"]
    assert found["modules-fp8"]["ms"] is None
    assert len(timed) == 2


def test_the_check_sees_a_wrong_qkv_layout(monkeypatch):
    monkeypatch.setattr(Stack, "arranged", lambda self, name, tensor: tensor)
    assert row(bench("", status=1), "layer-fp8").startswith("failed: ")


def test_the_baseline_is_not_held_to_a_limit(monkeypatch):
    monkeypatch.setattr(ladder, "BF16_LIMIT", 0)
    bench("", status=1)
    assert [rung["status"] for rung in figures().values()] == ["ok", "failed", "ok", "ok"]


def test_a_rung_that_fails_in_a_later_round_loses_its_figures(monkeypatch):
    turns = iter([1.0, 2.0, 3.0, 4.0, None, 2.0, 3.0, 4.0, 2.0, 3.0, 4.0])
    monkeypatch.setattr(meters, "milliseconds", lambda *_: float(next(turns)))
    assert row(bench("--rounds 3", status=1), "baseline").startswith("failed: TypeError")
    found = figures()
    assert [rung["rounds_ms"] for rung in found.values()] == [[], [2.0] * 3, [3.0] * 3, [4.0] * 3]
    assert found["layer-fp8"]["speedup"] is None


def test_steps_run_back_to_back_for_the_time_asked(monkeypatch):
    log = []
    monkeypatch.setattr(meters, "perf_counter", lambda: log.count("step") / 64)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: log.append("wait"))
    stack = SimpleNamespace(step=lambda inputs: log.append("step"))
    inputs = SimpleNamespace(x=SimpleNamespace(device=torch.device("cuda", 0)))
    assert meters.milliseconds(stack, inputs, 0.5) == 1000 / 64
    assert log[-34:] == ["wait", *["step"] * 32, "wait"]


def test_peers_that_cannot_run_are_listed(monkeypatch):
    install(monkeypatch, {"torchao": None})
    output = bench("--peers torchao,te")
    assert row(output, "te").startswith("not installed")
    assert row(output, "torchao") == "unavailable: it needs a GPU with FP8 tensor cores"
    assert list(figures()) == [*LADDER, "te", "torchao"]


@pytest.mark.parametrize("imported", [False, True])
def test_ottava_under_the_name_of_te_is_not_timed_as_te(monkeypatch, imported):
    monkeypatch.syspath_prepend(ottava.compat._SITE)
    monkeypatch.setattr(rungs, "_no_tensor_cores", lambda device: None)
    if imported:  # Not run, because that would change this process for good.
        alias = importlib.util.module_from_spec(importlib.util.find_spec("transformer_engine"))
        alias.__version__ = "2.20.2+ottava"
        monkeypatch.setitem(sys.modules, "transformer_engine", alias)
    assert row(bench("--peers te"), "te") == "not installed: transformer_engine means Ottava in this process"
    assert "transformer_engine" not in report()["versions"]


def test_peers_are_checked_and_timed(monkeypatch):
    compiled, converted, recipes = [], [], set()

    def te_autocast(enabled, recipe):
        recipes.add(type(recipe))
        return ottava.autocast(enabled, recipe=recipe, emulate=True)

    te = SimpleNamespace(TransformerLayer=ottava.TransformerLayer, autocast=te_autocast)
    float8 = SimpleNamespace(convert_to_float8_training=lambda layer: converted.append(layer) or layer)
    modules = {"transformer_engine.pytorch": te, "transformer_engine.common.recipe": ottava.recipe}
    install(monkeypatch, modules | {"torchao.float8": float8})
    monkeypatch.setattr(rungs, "_no_tensor_cores", lambda device: None)
    monkeypatch.setattr(torch, "compile", lambda layer, dynamic: compiled.append(layer) or layer)
    bench(f"{LLAMA} --peers all --recipe current")
    found = figures()
    assert [name for name, rung in found.items() if rung["ms"]] == [*LADDER, "compile", "te", "torchao"]
    assert found["te"]["error"] == found["layer-fp8"]["error"]
    assert recipes == {ottava.recipe.Float8CurrentScaling}
    assert len(compiled) == 2
    assert compiled[1:] == converted


@pytest.mark.parametrize(
    ("capability", "recipe", "unavailable"),
    [
        (80, Recipe.DELAYED, ["modules-fp8", "layer-fp8", "te"]),
        (89, Recipe.DELAYED, []),
        (89, Recipe.BLOCK, ["modules-fp8", "layer-fp8"]),
    ],
)
def test_a_fallback_is_not_timed_as_fp8(monkeypatch, capability, recipe, unavailable):
    install(monkeypatch, {"transformer_engine": None})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(hardware, "chip", lambda index: Chip(capability, 100))
    monkeypatch.setattr(hardware, "triton_problem", lambda: "")
    monkeypatch.setattr(hardware, "support", hardware.support.__wrapped__)
    found = rungs.rungs(Settings(recipe=recipe, peers=("compile", "te")), torch.device("cuda", 0))
    assert {rung.name: rung.obstacle[0] for rung in found if rung.obstacle} == dict.fromkeys(
        unavailable, Status.UNAVAILABLE
    )


@pytest.fixture
def counters(monkeypatch):
    """An allocator in which a stack takes 10 MiB, its forward 3 more and its backward 2 more; and a log of events."""
    state, log = SimpleNamespace(now=500, peak=0), []

    def allocating(method, during, after):
        def wrapper(*arguments, **keywords):
            state.peak = max(state.peak, state.now + during)
            state.now += after
            return method(*arguments, **keywords)

        return wrapper

    monkeypatch.setattr(Stack, "load", allocating(Stack.load, 50, 10))
    monkeypatch.setattr(Stack, "forward", allocating(Stack.forward, 3, 3))
    monkeypatch.setattr(Stack, "drop_gradients", allocating(Stack.drop_gradients, 2, -3))
    monkeypatch.setattr(meters, "is_gpu", lambda device: True)
    monkeypatch.setattr(meters, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: state.now * 2**20)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: state.peak * 2**20)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: setattr(state, "peak", state.now))
    # The real profiler, with the CPU's operators in place of the GPU's kernels.
    profile, milliseconds = torch.profiler.profile, meters.milliseconds
    on_cpu = {"activities": [torch.profiler.ProfilerActivity.CPU]}
    monkeypatch.setattr(torch.profiler, "profile", lambda **given: log.append("profile") or profile(**given | on_cpu))
    monkeypatch.setattr(meters, "DeviceType", SimpleNamespace(CUDA=torch.autograd.DeviceType.CPU))
    monkeypatch.setattr(meters, "milliseconds", lambda stack, *rest: log.append(stack) or milliseconds(stack, *rest))
    return log


def test_rounds_alternate_and_launches_are_counted_last(counters):
    output = bench("--rounds 2")
    assert len(set(counters[:4])) == 4
    assert counters == counters[:4] * 2 + ["profile"] * 8
    for name, rung in figures().items():
        assert (rung["kept_bytes"], rung["peak_bytes"]) == (3 * 2**20, 15 * 2**20 + 2 * (2 * 16 * 32) * 2)
        assert 0 < rung["forward_launches"] < rung["launches"]
        assert row(output, name).split()[5:9] == [str(rung["forward_launches"]), str(rung["launches"]), "3", "15"]


def test_times_stand_where_the_profiler_sees_nothing(counters, monkeypatch):
    monkeypatch.setattr(meters, "_profiled", lambda function, device: (function(), []))
    assert row(bench(""), "layer-fp8").endswith("launches are not counted: the profiler saw no work on the GPU")
    assert all(rung["ms"] and rung["launches"] is None for rung in figures().values())


def test_a_sweep_says_where_fp8_pays_and_never_profiles(counters, monkeypatch):
    turns = iter([1.0, 1.0, 2.0, 2.0, 4.0, 3.0, 2.5, 2.0])
    monkeypatch.setattr(meters, "milliseconds", lambda *_: next(turns))
    output = bench("--sweep 64,32")
    assert row(output, "gain").split() == ["0.50", "1.50"]
    assert "FP8 pays from width 64." in output
    assert [(work["sizes"]["hidden"], work["sizes"]["heads"]) for work in report()["works"]] == [(32, 4), (64, 8)]
    assert report()["fp8_pays_from"] == 64
    assert counters == []


@pytest.mark.parametrize(
    ("fp8_ms", "width", "verdict"),
    [
        ([0.5, 2, 0.5], 192, "FP8 pays from width 192."),
        ([0.5, 0.5, None], 64, "FP8 pays from width 64."),
        ([0.5, 0.5, 1], None, "FP8 does not pay at width 192"),
        ([None, None, None], None, "No width has a time"),
    ],
)
def test_fp8_pays_only_where_it_goes_on_paying(fp8_ms, width, verdict):
    ladders = [
        Ladder(
            work, {"baseline": Result(False, rounds_ms=[1]), "layer-fp8": Result(True, rounds_ms=[ms] if ms else [])}
        )
        for work, ms in zip(Work.new(Preset.TINY, {}).sweep("64,128,192"), fp8_ms, strict=True)
    ]
    assert fp8_pays_from(ladders) == width
    assert table.sweep_lines(ladders)[-1].startswith(verdict)


@pytest.mark.parametrize("options", ["", "--sweep 32,64"])
def test_chart(counters, monkeypatch, options):
    pytest.importorskip("matplotlib")
    install(monkeypatch, {})
    monkeypatch.setattr(meters, "launches", lambda *_: (1, 2, 0.1))
    monkeypatch.setattr(results, "can_plot", can_plot)
    assert "Saved bench.json and bench.png" in bench(f"{options} --peers te")
    assert Path("runs/bench/bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_chart_that_this_run_did_not_draw_is_kept_and_pointed_out():
    Path("[b]old").mkdir()
    Path("[b]old/bench.png").write_text("mine")
    for _ in range(2):  # The second run replaces the results of the first.
        output = bench("--out [b]old")
        assert "Saved bench.json in [b]old" in output
        assert "bench.png is not from this run" in output
    assert Path("[b]old/bench.png").read_text() == "mine"


@pytest.mark.parametrize("name", ["bench.json", "bench.png"])
def test_another_programs_results_are_not_overwritten(monkeypatch, name):
    monkeypatch.setattr(results, "can_plot", lambda: True)
    Path(name).write_text('{"format_version": 1}')
    assert f"error: {name} is not from an earlier ottava bench" in bench("--out .", status=1)
    assert Path(name).read_text() == '{"format_version": 1}'


def test_a_terminal_is_told_of_each_stage(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    output = bench("")
    assert output.index("checking layer-fp8") < output.index("round 1 of 1") < output.index("tokens/s")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch 0", "--batch must be from 1"),
        ("--hidden -4", "--hidden must be from 1"),
        ("--heads 5", "--hidden (32) must be a multiple of --heads (5)"),
        ("--kv-heads 2", "only with --style llama"),
        ("--style llama --kv-heads 3", "--heads (4) must be a multiple of --kv-heads (3)"),
        ("--style llama --hidden 12", "to be even, not 3"),
        ("--sweep 32,[red]", "not 32,[red]"),
        ("--sweep 0,32", "must be from 1"),
        (f"{LLAMA} --sweep 24", "a multiple of 16"),
        ("--peers te,jax", "not te,jax"),
        ("--rounds 0", "--rounds must be from 1"),
        ("--seconds nan", "--seconds must be from 0"),
        ("--device tpu", "--device must be"),
        ("--batch 2000000000 --sequence 2000000", "use a smaller --batch"),
        ("--out file", "file is a file"),
        ("--out file/inside", "cannot use file"),
    ],
)
def test_bad_input_gets_one_line(options, message):
    Path("file").touch()
    (line,) = bench(options, status=1).splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert os.listdir() == ["file"]


def test_a_reference_that_does_not_fit_gets_one_line(monkeypatch):
    monkeypatch.setattr(ottava.models.BaselineLayer, "forward", lambda self, x: _out_of_memory(self, x, None))
    assert bench("", status=1).splitlines()[-1].startswith("error: cannot run the baseline in FP32: out of memory")


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu():
    """In a process of its own, because the profiler slows whatever follows it."""
    options = "--hidden 256 --heads 4 --batch 4 --sequence 256 --peers none --rounds 2 --seconds 0.02"
    done = subprocess.run(
        [sys.executable, "-m", "ottava", "bench", *options.split()],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    timed = {name: rung for name, rung in figures().items() if rung["ms"]}
    assert list(timed) == (LADDER if ottava.is_fp8_available() else LADDER[:2])
    for rung in timed.values():
        assert 0 < rung["kept_bytes"] < rung["peak_bytes"], done.stdout
        assert 0 < (rung["forward_launches"] or 0) < rung["launches"], done.stdout
        assert rung["busy_ms"] > 0
