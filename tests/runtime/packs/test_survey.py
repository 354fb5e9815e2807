"""The instances that a pack gets: all that training launches, no others, and no more than the budget."""

import itertools
import random
import re

import pytest
import torch

import ottava
from ottava import FallbackWarning
from ottava._core import fallback
from ottava._runtime import hardware
from ottava._runtime.packs import archive, installed, record
from ottava._runtime.packs.instances import Compiled, toolchain
from ottava._tools.build import survey
from ottava._tools.build.survey import Size
from ottava._tools.train import trainer
from ottava._tools.train.settings import Settings

pytestmark = pytest.mark.slow

launch = pytest.importorskip("ottava._runtime.launch")
posing = pytest.importorskip("harness.posing")

BOTH = torch.float32, torch.bfloat16
SMALL = {"hidden": 256, "heads": 2, "ffn": 256, "layers": 2}
# For the default model, with FP32 weights, BF16 weights, and both. Each instance costs every user a compilation on
# first use, so raise a number here only for a kernel that is measurably faster.
BUDGET = {80: (14, 14, 24), 89: (22, 19, 31), 90: (33, 30, 49)}


def surveyed(given, capability=90, weights=BOTH, cases=None):
    settings = Settings.new(given, gpu=True)
    return survey.survey(settings, weights, capability, cases or survey.sizes(settings))


@pytest.mark.parametrize("capability", BUDGET)
def test_the_number_of_instances_is_within_its_budget(capability):
    fp32, bf16 = (surveyed({}, capability, [dtype]).instances for dtype in BOTH)
    counts = len(fp32), len(bf16), len(fp32 | bf16)
    assert all(0 < count <= most for count, most in zip(counts, BUDGET[capability], strict=True)), counts


@pytest.mark.parametrize("given", [{"hidden": 384, "heads": 3}, {"hidden": 4096, "heads": 32, "precision": "bf16"}])
def test_no_other_count_of_tokens_or_processors_needs_more(given):
    draw = random.Random(0)
    cases = [Size(*(int(2 ** draw.uniform(0, bits)) for bits in (8, 3, 12))) for _ in range(60)]
    met, listed = (surveyed(given, 90, BOTH[:1], sizes).instances for sizes in (cases, None))
    assert [instance for key, instance in met.items() if key not in listed] == []


@pytest.mark.parametrize("capability", [89, 90])
def test_no_few_rows_on_any_real_chip_need_more(capability):
    cases = [Size(num_sms, 1, tokens) for num_sms in (24, 58, 78, 114, 142) for tokens in (4, 12, 24, 48)]
    given = {"hidden": 1280, "heads": 10, "precision": "bf16"}
    met, listed = (surveyed(given, capability, BOTH[1:], sizes).instances for sizes in (cases, None))
    assert [instance for key, instance in met.items() if key not in listed] == []


def test_a_recipe_that_the_chip_lacks_is_replaced_as_in_a_run():
    block, current = (surveyed({"recipe": name}, 89, cases=[Size(8, 1, 64)]) for name in ("block", "current"))
    assert block.instances == current.instances
    assert "Current scaling runs instead" in block.notes[0]
    assert current.notes == []


def test_a_survey_leaves_the_process_as_it_was():
    state = torch.get_rng_state()
    surveyed(SMALL, 80, cases=[Size(8, 1, 64)])
    assert not hardware.support(torch.device("cpu")).kernels
    assert not fallback._warned
    assert torch.equal(torch.get_rng_state(), state)


def install_stand_ins(instances):
    """A pack whose machine code is each instance's key."""

    def stand_in(key, instance):
        boxes = [(tuple(map(int, box.split(","))), 3) for box in re.findall(r"<\w+\[(.*?)\]", str(instance.kinds))]
        return Compiled(instance.kernel, instance.capability, key.encode(), 128, 0, boxes)

    code = {key: stand_in(key, instance) for key, instance in instances.items()}
    installed.install(archive.encode(archive.Pack(toolchain(), "", False, code)))


def real_trainer(monkeypatch, given):
    """That of `ottava train`, without the emulation that it asks for on a CPU."""
    region = trainer.fp8_region
    monkeypatch.setattr(trainer, "fp8_region", lambda recipe, memory, _: region(recipe, memory, torch.device("cuda")))
    return trainer.Trainer(Settings.new(given, gpu=True), torch.device("cpu"), graph=False)


def train(run):
    batch = torch.zeros(run.settings.batch, run.settings.sequence + 1, dtype=torch.uint8)
    for step in range(2):
        run.step(step, batch)
        survey._set_scales(run.model, cold=False)  # The driver computes no amax.
    run.validation_loss(batch)


@pytest.mark.parametrize(
    "given",
    [{}, {"recipe": "current", "memory": "lean", "dropout": 0.1}, {"recipe": "block"}, {"precision": "bf16"}],
    ids=lambda given: "-".join(map(str, given.values())),
)
def test_it_lists_exactly_what_the_trainer_loads(monkeypatch, tmp_path, given):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    given = SMALL | given | {"batch": 3, "sequence": 50}
    listed = surveyed(given, 90, BOTH[:1], [Size(4, 3, 50)]).instances
    install_stand_ins(listed)
    monkeypatch.setenv("OTTAVA_RECORD_KERNELS", "run")
    monkeypatch.setattr(launch.triton, "compile", lambda *_: pytest.fail("a kernel was compiled"))
    driver = posing.pose_with_driver(monkeypatch, 90, 4)
    train(real_trainer(monkeypatch, given))
    assert {cubin.decode() for cubin in driver.loaded} == set(listed)
    assert {instance.key: instance for instance in record.read(tmp_path / "run")} == listed


@pytest.mark.filterwarnings("error::ottava.FallbackWarning")
def test_200_sequence_lengths_compile_nothing(monkeypatch):
    given = SMALL | {"layers": 1, "sequence": 200}
    install_stand_ins(surveyed(given).instances)
    monkeypatch.setattr(launch.triton, "compile", lambda *_: pytest.fail("a kernel was compiled"))
    driver = posing.pose_with_driver(monkeypatch, 90, 3)
    monkeypatch.setattr(
        posing.cublas, "product", lambda a, b, dtype, *_: torch.zeros(len(a[0]), len(b[0]), dtype=dtype)
    )
    models = [real_trainer(monkeypatch, given).model.to(dtype) for dtype in BOTH]
    for length, model in zip(range(1, 201), itertools.cycle(models)):
        before = driver.launches
        mixed = torch.autocast("cpu", torch.bfloat16, enabled=model is models[0])
        with mixed, ottava.autocast():
            x = model.layers[0](torch.zeros(2, length, 256, dtype=model.head.weight.dtype, requires_grad=True))
        x.sum().backward()
        survey._set_scales(model, cold=False)
        assert driver.launches > before


def test_kernels_that_the_pack_lacks_are_compiled_with_one_warning(monkeypatch):
    given = SMALL | {"precision": "bf16", "batch": 1, "sequence": 8}
    listed = surveyed(given, 90, BOTH[:1], [Size(4, 1, 8)]).instances
    lacking = [key for key, instance in listed.items() if instance.kernel == "sum_partials_kernel"]
    install_stand_ins({key: instance for key, instance in listed.items() if key not in lacking})
    built = []
    code = Compiled("sum_partials_kernel", 90, b"new", 128, 0, [])
    monkeypatch.setattr(launch.Kernel, "build", lambda self, instance: built.append(instance.key) or code)
    driver = posing.pose_with_driver(monkeypatch, 90, 4)
    with pytest.warns(FallbackWarning, match="in no pack") as caught:
        train(real_trainer(monkeypatch, given))
    assert sorted(built) == sorted(lacking)
    assert driver.loaded.count(b"new") == len(lacking)
    assert sum(warning.category is FallbackWarning for warning in caught) == 1
