"""How a build chooses its architectures and its number of jobs."""

import os

import pytest

from ottava._runtime.packs.instances import PackError
from ottava._tools.build import architectures, jobs

GIB = 2**30


@pytest.mark.parametrize(
    ("text", "capabilities"),
    [
        *(
            (text, [90])
            for text in ("90", "9.0", "sm_90a", "9.0+PTX", "9.0a", "SM90", "compute_90", "90-real", "Hopper")
        ),
        ("80;90", [80, 90]),
        (" 9.0, 8.0  8.6+PTX;;90; ", [80, 86, 90]),
        ("7.5;10.0;120f;sm_103a", [75, 100, 103, 120]),
        ("all", [80, 86, 89, 90, 100, 120]),
    ],
)
def test_spellings(text, capabilities):
    assert architectures.choose(text).capabilities == capabilities


@pytest.mark.parametrize(
    "text", ["", ";", "9", "91", "900", "9.0.0", "-90", "90;h100", "gfx942", "sm_", "90+", "native"]
)
def test_nonsense_is_an_error(text, monkeypatch):
    monkeypatch.setattr(architectures, "_present", list)
    with pytest.raises(PackError, match="--arch"):
        architectures.choose(text)


def test_the_order_in_which_architectures_are_looked_for(monkeypatch):
    monkeypatch.setattr(architectures, "_present", list)
    assert architectures.choose(None).capabilities == [80, 86, 89, 90, 100, 120]
    monkeypatch.setattr(architectures, "_present", lambda: [120])
    assert architectures.choose(None).capabilities == architectures.choose("native").capabilities == [120]
    assert architectures.choose(None, recorded=[90, 90]).capabilities == [90]
    for name, capability in (("TORCH_CUDA_ARCH_LIST", 80), ("NVTE_CUDA_ARCHS", 86), ("OTTAVA_CUDA_ARCHS", 89)):
        monkeypatch.setenv(name, str(capability))
        assert architectures.choose(None, recorded=[90]) == ([capability], name)
    assert architectures.choose("100").capabilities == [100]
    monkeypatch.setenv("OTTAVA_CUDA_ARCHS", "")
    assert architectures.choose(None).capabilities == [86]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pose(cores, free_gib, **control_group):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
        monkeypatch.setattr(jobs, "_MEMINFO", tmp_path / "meminfo")
        monkeypatch.setattr(jobs, "_CGROUP", tmp_path)
        (tmp_path / "meminfo").write_text(f"MemTotal: 999999999 kB\nMemAvailable: {free_gib * 2**20} kB\n")
        for name, text in control_group.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return pose


@pytest.mark.parametrize(
    ("cores", "free_gib", "control_group", "count"),
    [
        (16, 100, {"cpu.max": "max 100000", "memory.max": "max"}, 16),
        (16, 3, {}, 3),
        (16, 0, {}, 1),
        (64, 100, {"cpu.max": "250000 100000"}, 3),
        (64, 100, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        (64, 100, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        (64, 100, {"memory.max": 5 * GIB}, 4),
    ],
)
def test_jobs_fit_the_machine(machine, cores, free_gib, control_group, count):
    machine(cores, free_gib, **control_group)
    assert jobs.choose(None) == jobs.choose(0) == count


def test_the_order_in_which_jobs_are_looked_for(machine, monkeypatch):
    machine(16, 100)
    monkeypatch.setenv("MAX_JOBS", "3")
    monkeypatch.setenv("NVTE_BUILD_MAX_JOBS", "")
    assert jobs.choose(None) == 3
    monkeypatch.setenv("NVTE_BUILD_MAX_JOBS", "5")
    assert (jobs.choose(None), jobs.choose(7)) == (5, 7)
    monkeypatch.setenv("NVTE_BUILD_MAX_JOBS", "many")
    with pytest.raises(PackError, match="NVTE_BUILD_MAX_JOBS must be a number"):
        jobs.choose(None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "[b]90"], "--arch has '[b]90'"),
        (["--jobs", "-1"], "--jobs must be a number"),
        (["--hidden", "100"], "must be a multiple of --heads"),
        (["--precision", "bf16", "--recipe", "block"], "needs --precision fp8"),
        (["--precision", "fp32", "--weights", "bf16"], "needs --weights fp32"),
        (["--recorded", "run", "--hidden", "64"], "--hidden cannot be given too"),
        (["--recorded", "absent"], "the record absent is refused"),
        (["--out", "."], "--out must name a file"),
    ],
)
def test_a_bad_option_is_one_line_and_writes_nothing(kernels, tmp_path, arguments, message):
    pytest.importorskip("triton")
    (line,) = kernels("build", *arguments, status=1).splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == []


def test_an_old_architecture_is_skipped_with_a_note(kernels):
    pytest.importorskip("triton")
    printed = kernels("build", "--arch", "7.5")
    assert "sm_75 is skipped: it runs plain PyTorch" in printed
    assert "Compiled 0 of 0" in printed
