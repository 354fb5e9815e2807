"""`convert(model, fused_loss=True)`."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import ottava
from harness.compare import distance
from harness.language_models import batch, convert, is_fused, step, worst
from harness.ranks import on_ranks
from ottava._blocks import loss as loss_block
from ottava._core.torch_internals import WatchOperators

pytestmark = pytest.mark.filterwarnings("error::ottava.FallbackWarning", "ignore:FP8 on the CPU")


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    monkeypatch.setattr(loss_block, "CHUNK", 16)


def has_memory(x):
    return type(x) is torch.Tensor and not x.is_meta and 0 not in x.stride()


def pair(original, **options):
    model = copy.deepcopy(original.train())
    convert(model, **{"enabled": False, "fused_loss": True} | options)
    return model, original


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma3_text", {"final_logit_softcapping": 2.0, "head_dim": 32}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("phi", {}),
        ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    ],
)
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": torch.tensor(50)}], ids=["mean", "items"])
def test_it_follows_the_models_own_treatment_of_its_logits(causal_lm, device, kind, options, extra):
    model, original = pair(causal_lm(kind, device, **options))
    given, rows = batch(device=device) | extra, []
    given["labels"] = given["labels"].where(given["labels"] % 5 > 0, -100)
    with WatchOperators(lambda op, args, kwargs, y: has_memory(y) and rows.append(y.shape)):
        ours = step(model, given, logits=False)
    assert worst(ours, step(original, given, logits=False)) < 1e-4
    assert not any(shape[-1:] == (96,) and shape[:-1].numel() in (39, 42) for shape in rows)


@pytest.mark.parametrize("head", ["frozen", "hooked", "fp8"])
def test_other_heads(causal_lm, device, head):
    model, original = pair(causal_lm(device=device), **{"include": "lm_head", "enabled": True} if head == "fp8" else {})
    for x in (model, original):
        x.lm_head.requires_grad_(head != "frozen")
        if head == "hooked":
            x.lm_head.register_forward_hook(lambda module, args, y: y.flip(-1))
    error = worst(*(step(x, batch(device=device), logits=False) for x in (model, original)))
    assert 0.01 < error < 0.2 if head == "fp8" else error < 1e-4


def test_logits_are_computed_when_they_are_read(causal_lm):
    model, original = pair(causal_lm("gemma3_text", final_logit_softcapping=2.0))
    output, expected = model(**batch()), original(**batch())
    assert (output.logits.shape, output.logits.dtype) == (expected.logits.shape, expected.logits.dtype)
    with pytest.warns(ottava.FallbackWarning, match="computed after all"):
        for read in (lambda x: x[..., :-1, :].contiguous().argmax(-1), lambda x: 1 - x[1, 2:, 5], torch.exp):
            assert distance(read(output.logits), read(expected.logits)) < 1e-5
        for result in (output, expected):
            (result.loss + result.logits.square().mean()).backward()
    assert distance(model.lm_head.weight.grad, original.lm_head.weight.grad) < 1e-5
    assert distance(output.logits, expected.logits) < 1e-5
    output = model(**batch())
    output.loss.backward()
    with pytest.raises(RuntimeError, match="read them before backward"):
        output.logits.sum()


@pytest.mark.parametrize("head", ["plain", "converted"])
def test_a_functional_call_keeps_its_parameters_for_the_logits_and_for_backward(causal_lm, head):
    def results(model):
        parameters = {name: (2 * x.detach()).requires_grad_() for name, x in model.named_parameters()}
        output = torch.func.functional_call(model, parameters, (), batch())
        logits = output.logits.detach()
        return logits, *torch.autograd.grad(output.loss, parameters.values())

    models = pair(causal_lm(), include=["*", "lm_head"] if head == "converted" else None)
    with pytest.warns(ottava.FallbackWarning, match="computed after all"):
        assert max(map(distance, *map(results, models))) < 1e-4


@pytest.mark.parametrize("use", ["logits", "backward"])
@pytest.mark.parametrize("change", ["write", "swap", "adapter"])
def test_a_head_that_has_changed_is_not_called_again(causal_lm, change, use):
    peft = pytest.importorskip("peft")
    model, _ = pair(peft.get_peft_model(causal_lm(), peft.LoraConfig(target_modules=["lm_head"])))
    output, weight = model(**batch()), model.lm_head.base_layer.weight
    if change == "write":
        weight.mul_(2)
    elif change == "swap":
        weight.data = weight.data * 2
    else:
        model.disable_adapter_layers()
    with pytest.raises(RuntimeError, match="have changed since the model was called"):
        output.logits.sum() if use == "logits" else output.loss.backward()


def test_what_would_lose_a_write_or_a_gradient_is_refused(causal_lm):
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x + x)

    logits = pair(causal_lm())[0](**batch()).logits
    for misuse in (lambda: logits.div_(2), lambda: logits.__setitem__(0, 1), lambda: Doubled.apply(logits)):
        with pytest.raises(RuntimeError, match="without fused_loss"):
            misuse()


def test_without_labels_or_training_the_logits_are_plain(causal_lm):
    model, original = pair(causal_lm())
    with pytest.warns(ottava.FallbackWarning, match="without labels"):
        assert type(model(batch()["input_ids"]).logits) is type(model.eval()(**batch()).logits) is torch.Tensor
    assert (type(model).__name__, type(model.lm_head)) == ("LlamaForCausalLM", torch.nn.Linear)
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    convert(model)
    assert type(model) is type(original)


@pytest.mark.parametrize("head", [{"target_modules": ["q_proj", "lm_head"]}, {"target_parameters": ["lm_head.weight"]}])
def test_it_reaches_through_peft(causal_lm, head):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"target_modules": ["q_proj"]} | head, init_lora_weights=False, task_type="CAUSAL_LM")
    model, original = pair(peft.get_peft_model(causal_lm(), config))
    assert type(model(**batch()).logits) is not torch.Tensor
    assert worst(step(model, batch(), logits=False), step(original, batch(), logits=False)) < 1e-4


def test_a_wrapped_head_gives_all_its_logits_and_a_wrapped_forward_is_refused(causal_lm):
    model, original = pair(causal_lm())
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.warns(ottava.FallbackWarning, match="head is wrapped"):
        assert distance(model(**batch()).loss, original(**batch()).loss) < 1e-5
    original.forward = original.forward
    with pytest.raises(ValueError, match="before you wrap it"):
        convert(original, fused_loss=True)


def test_a_model_without_such_a_head_is_refused_and_left_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    with pytest.raises(ValueError, match="linear_cross_entropy"):
        convert(model, fused_loss=True)
    assert type(model[0]) is torch.nn.Linear


def train_on_ranks(rank, original):
    """The ranks have different numbers of chunks."""
    loss_block.CHUNK, mesh = 16, dist.init_device_mesh("cpu", (2,))
    batches = batch("packed", length=14), batch("packed", length=4)
    steps = [step(original, given, logits=False) for given in batches]
    for layout in ("ddp", "head in the root", "head on its own"):
        model = wrapped = pair(original)[0]
        if layout == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        else:
            own = [[model.model.norm, model.lm_head]] if layout == "head on its own" else []
            for modules in (*model.model.layers, *own, model):
                fully_shard(modules, mesh=mesh)
        model.zero_grad()
        output = wrapped(**batches[rank])
        output.loss.backward()
        for name, parameter in model.named_parameters():
            grad = parameter.grad if layout == "ddp" else parameter.grad.full_tensor()
            assert distance(grad, (steps[0][name] + steps[1][name]) / 2) < 1e-4
        assert is_fused(model) and type(output.logits) is not torch.Tensor


@pytest.mark.slow
def test_ddp_and_fsdp2_keep_the_layers_and_the_loss_fused(causal_lm):
    on_ranks(2, train_on_ranks, causal_lm("qwen3"))
