"""One training step: its settings, its precision, and its CUDA graph."""

from dataclasses import replace

import pytest
import torch

from ottava._tools.train.data import Arithmetic
from ottava._tools.train.graph import EAGER_STEPS, GraphedStep
from ottava._tools.train.settings import Settings
from ottava._tools.train.trainer import Trainer

MODES = {
    "baseline": {"baseline": True},
    "fp32": {"precision": "fp32"},
    "bf16": {"precision": "bf16"},
    "delayed": {},
    "lean": {"memory": "lean"},
    "current": {"recipe": "current"},
    "block": {"recipe": "block"},
}
SMALL = {"hidden": 32, "layers": 1, "heads": 2, "batch": 4, "sequence": 16, "steps": 4}
FOR_GPU = {"hidden": 256, "layers": 2, "heads": 4, "batch": 32, "sequence": 128, "steps": 12, "lr": 1e-3}


def trained(given, device="cpu", graph=False):
    """The trainer after all its steps, and each step's loss and gradient norm."""
    settings = Settings.new(given, gpu=False)
    trainer, data = Trainer(settings, torch.device(device), graph=graph), Arithmetic(settings)
    return trainer, torch.stack([trainer.step(step, data.batch(step)) for step in range(settings.steps)]).cpu()


@pytest.mark.parametrize(("preset", "sizes"), [("gpt768", (768, 3072, 4, 12)), ("gpt2048", (2048, 8192, 12, 16))])
def test_presets(preset, sizes):
    s = Settings.new({"preset": preset}, gpu=False)
    assert (s.hidden, s.ffn, s.layers, s.heads, s.batch, s.sequence) == (*sizes, 32, 256)


def test_defaults_follow_the_device_and_the_options_given():
    assert Settings.new({}, gpu=False).preset == "tiny"
    assert Settings.new({}, gpu=False).precision == "fp8"
    assert Settings.new({"baseline": True}, gpu=False).precision == "bf16"
    assert Settings.new({"hidden": 96}, gpu=True) == replace(Settings.new({}, gpu=True), hidden=96, ffn=384)
    assert Settings.new({}, gpu=True).preset == "gpt768"


def test_the_learning_rate_rises_for_a_tenth_and_falls_to_a_tenth():
    settings = Settings.new({"steps": 100, "lr": 1.0}, gpu=False)
    rates = [settings.learning_rate(step) for step in range(100)]
    assert [rates[0], rates[9], rates[54], rates[99]] == pytest.approx([0.1, 1.0, 0.55, 0.1])
    assert replace(settings, steps=1).learning_rate(0) == 1.0


def test_steps_equal_a_plain_adamw_loop():
    given = {**SMALL, "baseline": True, "precision": "fp32"}
    settings = Settings.new(given, gpu=False)
    model, data = Trainer(settings, torch.device("cpu"), graph=False).model, Arithmetic(settings)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer, expected = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step in range(settings.steps):
        for group in optimizer.param_groups:
            group["lr"] = settings.learning_rate(step)
        tokens = data.batch(step).long()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        loss.backward()
        expected.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        optimizer.step()
    torch.testing.assert_close(trained(given)[1], torch.tensor(expected), rtol=1e-5, atol=0)


def test_every_mode_computes_something_of_its_own_close_to_fp32_on_fp32_weights():
    _, truth = trained({**SMALL, "baseline": True, "precision": "fp32"})
    seen = set()
    for name, mode in MODES.items():
        trainer, figures = trained({**SMALL, **mode})
        assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}, name
        assert figures[:, 0].tolist() == pytest.approx(truth[:, 0].tolist(), rel=0.01), name
        assert figures[:, 1].tolist() == pytest.approx(truth[:, 1].tolist(), rel=0.1), name
        assert figures.numpy().tobytes() not in seen, name
        seen.add(figures.numpy().tobytes())


@pytest.mark.parametrize("mode", ["baseline", "delayed"])
def test_validation_has_no_dropout_and_leaves_training_state_alone(mode):
    trainer, _ = trained({**SMALL, **MODES[mode], "dropout": 0.5})
    before = {name: tensor.clone() for name, tensor in trainer.state().items()}
    batch = Arithmetic(trainer.settings).validation_batches()[0]
    assert trainer.validation_loss(batch) == trainer.validation_loss(batch)
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)
    assert trainer.model.training


@pytest.mark.gpu
def test_each_call_of_a_graphed_step_is_one_step():
    count, python_calls = torch.zeros((), device="cuda"), []

    def step():
        python_calls.append(None)
        return count.add_(1).clone()

    graphed = GraphedStep(step, torch.optim.SGD([torch.nn.Parameter(count.clone())]))
    assert torch.stack([graphed() for _ in range(9)]).tolist() == list(range(1, 10))
    assert len(python_calls) == EAGER_STEPS + 1


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_graph_trains_as_eager_steps_do(mode):
    eager, graphed = (trained({**FOR_GPU, **MODES[mode]}, "cuda", graph)[1][:, 0] for graph in (False, True))
    assert eager[-1] < 0.9 * eager[0]
    torch.testing.assert_close(graphed, eager, rtol=5e-3, atol=0)  # Some backward kernels sum in no fixed order.


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["baseline", "bf16", "current"])
def test_dropout_in_a_graph_follows_the_step_number(mode):
    # Too low a rate to move a weight, so that on one batch only dropout changes the loss.
    trainer, _ = trained({**FOR_GPU, **MODES[mode], "dropout": 0.3, "lr": 1e-30}, "cuda", graph=True)
    batch = Arithmetic(trainer.settings).batch(0)
    first, other, again = (trainer.step(step, batch)[0].item() for step in (5, 6, 5))
    assert first == again != other


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("mode", ["baseline", "bf16", "delayed"])
def test_a_warm_step_does_not_wait_for_the_gpu(mode, graph):
    trainer, _ = trained({**FOR_GPU, **MODES[mode]}, "cuda", graph)
    batch = Arithmetic(trainer.settings).batch(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = trainer.step(0, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures.isfinite().all()
