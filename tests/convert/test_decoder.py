"""Whole decoder layers of Hugging Face models as fused blocks."""

import copy
import pickle
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import ottava
from harness.compare import distance
from harness.language_models import FAMILIES, batch, convert, is_fused, paths, step, worst
from ottava._convert import masks
from ottava._core.torch_internals import WatchOperators
from ottava._ops import reference
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling

pytestmark = pytest.mark.filterwarnings("error::ottava.FallbackWarning", "ignore:FP8 on the CPU")
BF16 = torch.bfloat16


def pair(causal_lm, kind="qwen3", device="cpu", dtype=torch.float32, sizes=None, **options):
    original = causal_lm(kind, device, dtype, **FAMILIES[kind] | (sizes or {})).train()
    model = copy.deepcopy(original)
    account = convert(model, **{"enabled": False} | options)
    assert list(account.left) == ["lm_head"]
    return model, original


@pytest.mark.parametrize("inputs", ["dense", "padded", "packed", "cached"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_with_fp8_off_a_family_matches_its_original(causal_lm, device, kind, inputs):
    model, original = pair(causal_lm, kind, device)
    assert worst(step(model, batch(inputs, device)), step(original, batch(inputs, device))) < 1e-4
    assert is_fused(model)


@pytest.mark.parametrize(("kind", "inputs"), [("qwen3", "packed"), ("phi3", "padded"), ("gemma3_text", "dense")])
def test_so_do_the_kernels(causal_lm, kernel_device, kind, inputs):
    model, original = pair(causal_lm, kind, kernel_device, fused_loss=True)
    given = batch(inputs, kernel_device)
    for _ in range(2):  # By then the second layer has replayed the launches of the first.
        assert worst(step(model, given, logits=False), step(original, given, logits=False)) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{}, {"memory": "lean"}, {"recipe": DelayedScaling()}, {"recipe": Float8BlockScaling()}, {"fp8_weights": True}],
    ids=["token", "lean", "delayed", "block", "fp8-weights"],
)
def test_in_fp8_the_kernels_are_as_accurate_as_the_reference(causal_lm, kernel_device, options):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    model, original = pair(causal_lm, "qwen3", kernel_device, BF16, sizes, enabled=True, **options)
    emulated, given = copy.deepcopy(original), batch("dense", kernel_device)
    convert(emulated, emulate=True, **options)
    exact = step(original.float(), given)
    for _ in range(3):
        assert 0.02 < worst(step(model, given), exact) < 1.4 * worst(step(emulated, given), exact) < 0.6
    assert is_fused(model)


@pytest.mark.parametrize("inputs", ["padded", "packed"])
def test_no_dense_mask_is_built(causal_lm, kernel_device, inputs):
    model, _ = pair(causal_lm, "mistral", kernel_device, sizes={"num_hidden_layers": 1})
    shapes = []
    with WatchOperators(
        lambda operator, args, kwargs, y: shapes.append(y.shape if torch.is_tensor(y) and all(y.stride()) else ())
    ):
        step(model, batch(inputs, kernel_device, length=23))
    assert max(list(shape).count(23) for shape in shapes) == 1


@pytest.mark.parametrize("how", ["fused", "hooked", "excluded", "eager", "dense mask", "padded", "compiled"])
def test_the_collators_lengths_separate_documents(causal_lm, device, how):
    transformers = pytest.importorskip("transformers")
    original = causal_lm("qwen3", device)
    model = copy.deepcopy(original)
    convert(model, enabled=False, exclude="layers.1" if how == "excluded" else None)
    documents = [{"input_ids": list(range(start, end))} for start, end in ((1, 8), (20, 23), (40, 51))]
    given = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    if how == "hooked":
        model.model.layers[1].mlp.register_forward_hook(lambda *args: None)
    elif how == "eager":
        model.set_attn_implementation("eager")
    elif how == "dense mask":
        given["attention_mask"] = torch.ones(1, 1, 21, 21, dtype=torch.bool).tril()
    elif how == "padded":
        given["attention_mask"] = (torch.arange(21) < 20)[None]
    elif how == "compiled":
        model.compile(fullgraph=True, backend="eager")
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}
    alone = [original(torch.tensor([x["input_ids"]], device=device)).logits for x in documents]
    with pytest.warns(ottava.FallbackWarning, match="one by one") if how in ("hooked", "eager") else nullcontext():
        logits = model(**given, use_cache=True).logits  # With a cache, transformers does not look at the positions.
    real = 20 if how == "padded" else 21
    assert distance(logits[:, :real], torch.cat(alone, 1)[:, :real]) < 1e-5


@pytest.mark.parametrize("bounds", [[7, 11], [0, 9, 7, 18], [0, 7, 19], [0, 7, 15], [0.0, 18.0], [0]], ids=str)
def test_wrong_bounds_of_documents_are_refused(causal_lm, bounds):
    with pytest.raises(ValueError, match="rise from 0 to 18"):
        pair(causal_lm)[0](torch.ones(1, 18, dtype=torch.long), cu_seq_lens_q=torch.tensor(bounds))


def test_masks_of_other_kinds_are_built_as_for_sdpa(causal_lm, device):
    utilities = pytest.importorskip("transformers.masking_utils")
    model, original = pair(causal_lm, device=device)
    dense = (torch.rand(3, 1, 14, 14) < 0.5).logical_or(torch.eye(14)).to(device)
    given = batch(device=device) | {"attention_mask": dense}
    assert worst(step(model, given), step(original, given)) < 1e-4
    options = {"batch_size": 2, "q_length": 9, "kv_length": 9, "allow_is_causal_skip": False, "config": model.config}
    blocks = utilities.or_masks(utilities.causal_mask_function, lambda row, head, query, key: query // 3 == key // 3)
    for function in (utilities.bidirectional_mask_function, blocks, utilities.sliding_window_causal_mask_function(4)):
        assert type(masks.make_mask(utilities.sdpa_mask, **options, mask_function=function)) is torch.Tensor


@pytest.mark.parametrize("inputs", ["padded", "packed"])
def test_other_code_reads_and_writes_the_mask_as_if_it_were_dense(causal_lm, inputs):
    def change(layer, args, kwargs):
        seen.append(kwargs["attention_mask"][:, :, 1:].clone())
        kwargs["attention_mask"][:, :, 8:, 7] = False

    (model, original), seen = pair(causal_lm, "mistral"), []
    for x in (model, original):
        x.model.layers[1].register_forward_pre_hook(change, with_kwargs=True)
    assert worst(step(model, batch(inputs)), step(original, batch(inputs))) < 1e-4
    assert torch.equal(*seen) and model.config._attn_implementation == "sdpa"


def test_a_layer_that_is_left_out_gets_its_mask_too(causal_lm, device):
    original = causal_lm(device=device).train()
    convert(model := copy.deepcopy(original), enabled=False, exclude="layers.0")
    assert worst(step(model, batch("packed", device)), step(original, batch("packed", device))) < 1e-4
    assert is_fused(model)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_whole_model_can_be_captured(causal_lm, device, kind):
    model, tokens = pair(causal_lm, kind, device, BF16, enabled=True)[0], batch(device=device)["input_ids"]
    graph = torch.cuda.CUDAGraph()
    # transformers builds a dense mask during a capture, for which cuDNN could not make a plan then.
    with torch.no_grad(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        expected = model(tokens, use_cache=False).logits
        with torch.cuda.graph(graph):
            logits = model(tokens, use_cache=False).logits
    graph.replay()
    assert distance(logits, expected) < 0.1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", [None, Float8CurrentScaling()])
def test_gradient_checkpointing_changes_no_bit(causal_lm, device, recipe, reentrant):
    model, _ = pair(causal_lm, device=device, dtype=BF16, enabled=True, recipe=recipe)
    expected, calls = step(model, batch("packed", device)), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    layer = model.model.layers[0]
    layer._projections = lambda x, run=layer._projections: calls.append(1) or run(x)
    assert worst(step(model, batch("packed", device)), expected) == 0
    assert len(calls) == 2 and is_fused(model)


@pytest.mark.parametrize("learned", ["", "q_norm", "o_proj", "layers.1.mlp.down_proj"])
@pytest.mark.parametrize("recipe", [None, DelayedScaling()], ids=["token", "delayed"])
def test_one_node_gives_the_bits_of_four_blocks(causal_lm, device, monkeypatch, recipe, learned):
    model, _ = pair(causal_lm, device=device, dtype=BF16, enabled=True, recipe=recipe)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(learned in name)
    apart, given = copy.deepcopy(model), batch("padded", device)
    expected = [step(model, given) for _ in range(4)]
    assert paths(model) == {("one node", "")}
    monkeypatch.setattr("ottava._blocks.function._SMALL", 0)
    assert all(worst(step(apart, given), results) == 0 for results in expected)
    assert {path for path, _ in paths(apart)} == {"blocks"}


@pytest.mark.parametrize(("dtype", "tokens", "why"), [(torch.float32, 1, "decodes"), (torch.float64, 9, "cannot read")])
def test_the_report_says_when_the_latest_call_ran_the_original_forward(causal_lm, dtype, tokens, why):
    model, _ = pair(causal_lm)
    step(model, batch())
    assert paths(model) == {("one node", "")}
    with torch.no_grad():
        model.to(dtype)(batch()["input_ids"][:, :tokens])
    ((path, reason),) = paths(model)
    assert path == "modules" and why in reason


@pytest.mark.parametrize("recipe", [None, Float8BlockScaling()], ids=["token", "block"])
def test_without_cudnn_a_row_has_the_same_bits_in_any_batch(causal_lm, kernel_device, recipe):
    is_large = torch.device(kernel_device).type == "cuda"  # On a GPU, cuDNN would take the batch that has no padding.
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128, "num_attention_heads": 16}
    model, _ = pair(causal_lm, "qwen3", kernel_device, BF16, sizes if is_large else None, enabled=True, recipe=recipe)
    tokens = batch(device=kernel_device, length=2048 if is_large else 20)["input_ids"]
    real, kept = torch.ones_like(tokens), tokens.shape[1] * 3 // 5
    real[1, -3:] = 0

    def first_row(tokens, mask=None):
        return model.model(tokens, attention_mask=mask, use_cache=False).last_hidden_state[0, :kept]

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        expected = first_row(tokens)
        with torch.no_grad():
            others = first_row(tokens), first_row(tokens, real), first_row(tokens[:1]), first_row(tokens[:1, :kept])
    assert [torch.equal(other, expected) for other in others] == [True] * 4


def test_a_move_to_its_own_device_leaves_a_mask_unbuilt(causal_lm, monkeypatch):
    hooks, (model, original) = pytest.importorskip("accelerate.hooks"), pair(causal_lm)
    for layer in model.model.layers:
        hooks.add_hook_to_module(layer, hooks.AlignDevicesHook(execution_device="cpu"))
    mask = masks.Mask.of(masks.CAUSAL, 1, 2, "cpu")
    assert mask.to("cpu", torch.float32).tolist() == [[[[1, 0], [1, 1]]]] and mask.to("meta").is_meta
    assert mask.to("cpu", memory_format=torch.contiguous_format).stride()[-1] == 1
    assert torch.ones(1).to(tensor=mask).dtype == torch.bool
    monkeypatch.delattr(masks.Mask, "dense")
    assert worst(step(model, batch("padded")), step(original, batch("padded"))) < 1e-4


def test_the_report_names_a_dense_mask_ahead_of_other_reasons(causal_lm):
    model, _ = pair(causal_lm, "gemma3_text")
    step(model, batch() | {"attention_mask": torch.ones(3, 1, 14, 14, dtype=torch.bool).tril()})
    assert paths(model) == {("blocks", "its attention is left to PyTorch's SDPA")}


def test_a_model_that_accelerate_has_dispatched_gets_a_warning(causal_lm):
    model = causal_lm()
    pytest.importorskip("accelerate").dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    with pytest.warns(UserWarning, match="convert the model before it is dispatched"):
        assert not convert(model).converted


@pytest.mark.parametrize("small", [0, 1e12], ids=["blocks", "one node"])
def test_a_recompute_leaves_out_the_last_gemm_of_its_layer(causal_lm, monkeypatch, small):
    monkeypatch.setattr("ottava._blocks.function._SMALL", small)
    model, _ = pair(causal_lm, sizes={"num_hidden_layers": 1})
    calls, gemm = [], reference.gemm
    monkeypatch.setattr(
        reference, "gemm", lambda a, b, *args, **kwargs: calls.append(b.data.shape) or gemm(a, b, *args, **kwargs)
    )
    step(model, batch())
    once, calls[:] = Counter(calls), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    step(model, batch())
    layer = model.model.layers[0]
    assert layer.mlp.down_proj.weight.shape == layer.self_attn.o_proj.weight.shape == (64, 128)
    assert Counter(calls) - once == {(256, 64): 1, (64, 128): 1}


def test_under_autocast_the_residual_stream_stays_in_fp32(causal_lm, device):
    model, original = pair(causal_lm, device=device)
    exact = step(original, batch("padded", device))
    with torch.autocast(device.type, BF16):
        ours, theirs = (worst(step(x, batch("padded", device)), exact) for x in (model, original))
        states = model(**batch(device=device), output_hidden_states=True).hidden_states
    assert ours < 1.5 * theirs
    assert {x.dtype for x in states} == {torch.float32}


def test_hidden_states_leave_it_fused_and_attention_weights_need_eager_as_before(causal_lm):
    model, original = pair(causal_lm)
    ours, theirs = (x(**batch("padded"), output_hidden_states=True).hidden_states for x in (model, original))
    assert distance(torch.stack(ours), torch.stack(theirs)) < 1e-5
    assert is_fused(model)
    model.set_attn_implementation("eager"), original.set_attn_implementation("eager")
    with pytest.warns(ottava.FallbackWarning, match="attention is not SDPA"):
        ours, theirs = (x(**batch("padded"), output_attentions=True).attentions for x in (model, original))
    assert distance(torch.stack(ours), torch.stack(theirs)) < 1e-5


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "self_attn.k_proj", "self_attn.q_norm", "mlp"])
def test_a_hook_on_a_child_runs_and_is_reported(causal_lm, name):
    model, original = pair(causal_lm)
    for x in (model, original):
        hook = x.model.layers[0].get_submodule(name).register_forward_hook
        hook(lambda module, args, y: (2 * y[0], None) if isinstance(y, tuple) else 2 * y)
    with pytest.warns(ottava.FallbackWarning, match="has a hook"):
        assert worst(step(model, batch("packed")), step(original, batch("packed"))) < 1e-4
    assert ("modules", f"{name.removeprefix('self_attn.') if 'proj' in name else name} has a hook") in paths(model)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["qwen3", "mistral"])
def test_generation_gives_the_same_scores(causal_lm, device, kind, cache):
    model, original = pair(causal_lm, kind, device)
    tokens = batch(device=device)["input_ids"]
    options = {"attention_mask": (torch.arange(14) >= torch.tensor([[0], [3], [8]])).long().to(device)}
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ours, theirs = (x.eval().generate(tokens, cache_implementation=cache, **options).logits for x in (model, original))
    assert distance(torch.stack(ours), torch.stack(theirs)) < 1e-5


@pytest.mark.parametrize("fp8_weights", [False, True])
def test_a_step_of_decoding_does_not_round_its_input(causal_lm, kernel_device, fp8_weights):
    model, original = pair(causal_lm, "llama", kernel_device, BF16, enabled=True, fp8_weights=fp8_weights)
    original.load_state_dict(ottava.export_state_dict(model))
    tokens = batch(device=kernel_device)["input_ids"]
    with torch.no_grad():
        cache = original(tokens).past_key_values
        ours, theirs = (x(tokens[:, :1], past_key_values=copy.deepcopy(cache)).logits for x in (model, original))
    assert distance(ours, theirs) < 0.02
    assert all("decoding" in row.why for row in ottava.report(model).rows if row.tensor == "input")


@pytest.mark.parametrize("fp8_weights", [False, True])
def test_by_default_a_row_does_not_depend_on_its_batch_or_on_later_tokens(causal_lm, fp8_weights):
    model, original = pair(causal_lm, enabled=True, fp8_weights=fp8_weights)
    tokens = batch(length=40)["input_ids"]
    with torch.no_grad():
        whole, alone = model(tokens).logits[:1, :9], model(tokens[:1, :9]).logits
        assert distance(alone, whole) < 1e-3 < 0.02 < distance(alone, original(tokens[:1, :9]).logits)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "llama"])
def test_a_second_derivative_through_frozen_weights_under_autocast(causal_lm, kind, hooked):
    def both_gradients(model):
        x = model.requires_grad_(False).get_input_embeddings()(batch()["input_ids"]).requires_grad_()
        with torch.autocast("cpu"), torch.autograd.graph.save_on_cpu() if hooked else nullcontext():
            loss = model(inputs_embeds=x, labels=batch()["labels"], use_cache=False).loss
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    model, original = pair(causal_lm, kind)
    with sdpa_kernel(SDPBackend.MATH):
        expected = both_gradients(original)
    assert max(map(distance, both_gradients(model), expected)) < 0.1  # Both round to BF16.


@pytest.mark.parametrize("inputs", ["dense", "padded", "packed"])
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_a_second_derivative(causal_lm, device, kind, inputs):
    def penalty_gradients(model):
        grads = torch.autograd.grad(model(**batch(inputs, device)).loss, list(model.parameters()), create_graph=True)
        return torch.cat(
            [x.flatten() for x in torch.autograd.grad(sum(x.square().sum() for x in grads), model.parameters())]
        )

    model, original = pair(causal_lm, kind, device)
    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty_gradients(original)
    if device.type == "cuda" and inputs == "dense":
        pytest.skip("dense attention in FP32 is PyTorch's own there, which has no second derivative")
    assert distance(penalty_gradients(model), expected) < 1e-4


@pytest.mark.parametrize("inputs", ["padded", "packed"])
def test_each_layer_compiles_as_one_graph(causal_lm, inputs):
    original = causal_lm("mistral", **FAMILIES["mistral"]).train()
    convert(model := copy.deepcopy(original), enabled=False, exclude="layers.1" if inputs == "packed" else None)
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    assert worst(step(model, batch(inputs)), step(original, batch(inputs))) < 1e-4
    assert is_fused(model)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_compiled_layers_run_what_eager_ones_do(causal_lm, device, dtype, checkpointed):
    model, _ = pair(causal_lm, device=device, dtype=dtype, sizes={"num_hidden_layers": 1}, enabled=True)
    if checkpointed:
        model.gradient_checkpointing_enable()
    with torch.autocast(device.type, BF16):
        expected = step(model, batch(device=device))
        torch.compiler.reset()
        model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
        assert worst(step(model, batch(device=device)), expected) < 1e-6


def test_what_has_taken_the_place_of_sdpa_is_called(causal_lm, monkeypatch):
    model, original = pair(causal_lm)
    stock = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: 2 * stock(*a, **k))
    for inputs in ("dense", "packed"):
        assert worst(step(model, batch(inputs)), step(original, batch(inputs))) < 1e-4


def test_small_key_and_value_projections_count_with_the_queries(causal_lm):
    model = causal_lm()
    assert list(convert(model, min_features=64).left) == ["lm_head"]
    account = convert(causal_lm(), min_features=64, exclude="layers.0.*.o_proj")
    assert account.left["model.layers.0"] == "not fused: its self_attn.k_proj is left"
    assert "too small" in account.left["model.layers.0.self_attn.k_proj"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("granite", {"residual_multiplier": 0.5}),
        ("olmo2", {}),
        ("glm", {}),
        ("phi3", {"resid_pdrop": 0.1}),
        ("cohere", {}),
        ("ministral3", {}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_a_look_alike_is_left_to_its_own_forward(causal_lm, kind, options):
    original = causal_lm(kind, **options)
    model = copy.deepcopy(original)
    assert convert(model, enabled=False).left["model.layers.1"].startswith("not fused: it")
    assert worst(step(model, batch("padded")), step(original, batch("padded"))) < 1e-4


CHANGES = {
    "clamp": lambda run, x, tables: run(x, tables).clamp(-1e4, 1e4),
    "rotation": lambda run, x, tables: run(x, (tables[0], -tables[1])),
    "gradient": lambda run, x, tables: run(x.detach(), tables),
    "chance": lambda run, x, tables: run(x, tables) * (torch.rand(()) < 0.999),
}


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_what_a_subclass_does_differently_is_noticed(causal_lm, change):
    model = causal_lm()
    stock = type(model.model.layers[0].self_attn)

    class Changed(stock):
        def forward(self, hidden_states, position_embeddings, steer=0, **kwargs):
            def run(x, tables):
                return stock.forward(self, x, tables, **kwargs)[0] + steer

            return CHANGES.get(change, lambda run, *rest: run(*rest))(run, hidden_states, position_embeddings), None

    model.model.layers[0].self_attn.__class__ = Changed
    original = copy.deepcopy(model)
    assert ("model.layers.0" in convert(model, enabled=False).left) == (change is not None)
    if change is None:
        with pytest.warns(ottava.FallbackWarning, match="argument"):
            assert distance(model(**batch(), steer=2.0).logits, original(**batch(), steer=2.0).logits) < 1e-5


@pytest.mark.parametrize("change", ["function", "method", "dropout"])
def test_a_change_after_conversion_takes_effect(causal_lm, monkeypatch, change):
    model, original = pair(causal_lm, "phi3")
    kind = type(model.model.layers[0].self_attn)
    if change == "function":
        monkeypatch.setattr(f"{kind.__module__}.apply_rotary_pos_emb", lambda query, key, *_: (query, key))
    elif change == "method":
        monkeypatch.setattr(kind, "forward", lambda self, hidden_states, **_: (hidden_states, None))
    else:
        model.model.layers[0].resid_mlp_dropout.p = original.model.layers[0].resid_mlp_dropout.p = 1.0
    with pytest.warns(ottava.FallbackWarning, match="changed since"):
        assert distance(model(**batch()).logits, original(**batch()).logits) < 1e-5


def test_a_pickle_and_a_saved_folder_keep_working(causal_lm, tmp_path):
    model, original = pair(causal_lm, enabled=True, fused_loss=True)
    loaded = pickle.loads(pickle.dumps(model))
    assert worst(step(loaded, batch("packed"), logits=False), step(model, batch("packed"), logits=False)) == 0
    model.save_pretrained(tmp_path)
    assert "ottava" not in (tmp_path / "config.json").read_text().lower()
    assert worst(step(type(original).from_pretrained(tmp_path), batch()), step(original, batch())) < 1e-5
