"""What is not built raises, and so does what is wrong. No argument that changes results is ignored."""

import inspect

import pytest
import torch

import ottava
from harness.modules import BF16, GEMM_MODULES, MODULES, angles, arguments, assert_equal, build

TENSOR = torch.zeros(3)
# A value for each option that is not built, whichever module takes it.
NOT_BUILT = {
    **dict.fromkeys(("return_max_logit", "fp8_output", "fp8_grad"), True),
    **dict.fromkeys(("score_mod_tensors", "score_mod_bprop_tensors"), TENSOR),
    **dict.fromkeys(("score_mod", "score_mod_bprop"), print),
    "thd_attention_policies": object(),
}
# These are hints, or matter only with several ranks or with another option.
NO_EFFECT = {
    **dict.fromkeys(("sequence_parallel", "set_parallel_mode", "return_layernorm_output_gathered"), True),
    **dict.fromkeys(("save_original_input", "checkpoint_core_attention", "bf16_backward", "pad_between_seqs"), True),
    **dict.fromkeys(("bottom_right_diagonal", "qk_norm_before_rope", "ub_tp_comm_overlap", "ub_overlap_ag"), True),
    **dict.fromkeys(("seq_length", "micro_batch_size", "layer_number", "max_seqlen_q", "max_seqlen_kv"), 5),
    **dict.fromkeys(("name", "ub_name", "rng_tracker_name"), "any"),
    "parallel_mode": "column",
    "fast_zero_fill": False,
    "window_size": (-1, 0),
    "sm_margin": 4,
    "num_splits": 2,
}
KINDS = (*MODULES, "DotProductAttention")


def run(kind, at_init=(), at_call=()):
    torch.manual_seed(0)
    if kind == "DotProductAttention":
        return ottava.DotProductAttention(2, 8, **dict(at_init))(*torch.randn(3, 5, 3, 2, 8), **dict(at_call))
    return build(kind, **dict(at_init))(torch.randn(5, 2, 64), **dict(at_call))


def places(options):
    for kind in KINDS:
        for where, function in (("at_init", getattr(ottava, kind)), ("at_call", getattr(ottava, kind).forward)):
            yield from ((kind, where, name) for name in inspect.signature(function).parameters if name in options)


@pytest.mark.parametrize(("kind", "where", "name"), list(places(NOT_BUILT)))
def test_an_option_that_is_not_built_raises(kind, where, name):
    with pytest.raises(NotImplementedError, match="Ottava does not support"):
        run(kind, **{where: {name: NOT_BUILT[name]}})


@pytest.mark.parametrize("kind", KINDS)
def test_options_without_effect_are_accepted(kind):
    chosen = {"at_init": {}, "at_call": {}}
    for _, where, name in (place for place in places(NO_EFFECT) if place[0] == kind):
        chosen[where][name] = NO_EFFECT[name]
    assert chosen["at_init"]
    assert_equal(run(kind, **chosen), run(kind))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("Linear", {"out_features": -1}, "cannot have shape"),
        ("Linear", {"parameters_split": "ab"}, "tuple of names"),
        ("Linear", {"parameters_split": ("a", "a")}, "share out"),
        ("Linear", {"parameters_split": {"a": 1}}, "share out"),
        ("Linear", {"parallel_mode": "diagonal"}, "parallel_mode"),
        ("LayerNormLinear", {"normalization": "BatchNorm"}, "normalization"),
        ("LayerNormMLP", {"activation": "tanh"}, "activation"),
        ("LayerNormMLP", {"activation_params": {"limit": 1}}, "no parameter 'limit'"),
        ("MultiheadAttention", {"num_gqa_groups": 3}, "GQA groups"),
        ("MultiheadAttention", {"num_attention_heads": 65}, "at least one channel"),
        ("MultiheadAttention", {"attn_mask_type": "casual"}, "mask type"),
        ("TransformerLayer", {"attn_input_format": "hbsd"}, "format"),
        ("TransformerLayer", {"hidden_dropout": 1.5}, "hidden_dropout"),
        ("TransformerLayer", {"attention_dropout": -0.1}, "attention_dropout"),
    ],
    ids=str,
)
def test_a_bad_argument_raises(kind, options, message):
    with pytest.raises(ValueError, match=message):
        build(kind, **options)


@pytest.mark.parametrize("kind", [ottava.LayerNorm, ottava.RMSNorm])
def test_a_norm_takes_either_spelling_but_not_both(kind):
    for norm in (kind(hidden_size=8, params_dtype=BF16), kind([8], dtype=BF16)):
        assert (norm.weight.shape, norm.weight.dtype) == ((8,), BF16)
    for options in (
        {},
        {"normalized_shape": 8, "hidden_size": 8},
        {"hidden_size": 8, "dtype": BF16, "params_dtype": BF16},
    ):
        with pytest.raises(RuntimeError, match="Give"):
            kind(**options)


@pytest.mark.parametrize("kind", MODULES)
def test_an_input_of_the_wrong_width_or_device_raises(kind):
    with pytest.raises(ValueError, match="64"):
        build(kind)(torch.zeros(5, 2, 32))
    with pytest.raises(RuntimeError, match=r"the parameter \w+ is on cpu"):
        build(kind)(torch.zeros(5, 2, 64, device="meta"))


@pytest.mark.parametrize("dtype", [BF16, torch.float64, torch.int64])
@pytest.mark.parametrize("kind", GEMM_MODULES)
def test_an_input_of_the_wrong_dtype_raises(kind, dtype):
    with pytest.raises(TypeError, match=str(dtype)):
        build(kind)(torch.zeros(5, 2, 64, dtype=dtype))


@pytest.mark.parametrize("kind", ["LayerNorm", *GEMM_MODULES])
def test_a_parameter_of_the_wrong_shape_raises(kind):
    for parameter in (module := build(kind)).parameters():
        whole, parameter.data = parameter.data, parameter.data[1:]
        with pytest.raises(ValueError, match="must have shape"):
            module(torch.zeros(5, 2, 64))
        parameter.data = whole


@pytest.mark.parametrize("shapes", [[(4, 16)], [(5, 18)], [(5, 7)], [(5, 16), (5, 8)]], ids=str)
def test_angles_of_the_wrong_shape_raise(shapes):
    given = tuple(angles(*shape) for shape in shapes)
    with pytest.raises(ValueError, match=r"rotary_pos_emb|angles"):
        run("TransformerLayer", at_call={"rotary_pos_emb": given if len(given) == 2 else given[0]})


@pytest.mark.parametrize("key", [(5, 3, 1, 8), (5, 1, 2, 8), (4, 3, 2, 8), (5, 3, 16)], ids=str)
def test_keys_of_the_wrong_shape_raise(key):
    x = torch.zeros(5, 3, 2, 8)
    with pytest.raises(ValueError, match="Queries, keys and values"):
        ottava.DotProductAttention(2, 8)(x, torch.zeros(key), x)


@pytest.mark.parametrize("zero_centered", [False, True])
def test_default_initialization(zero_centered, device):
    layer = ottava.TransformerLayer(128, 128, 4, zero_centered_gamma=zero_centered)
    for name, parameter in layer.named_parameters():
        assert (parameter.device, parameter.dtype) == (device, torch.float32)
        if parameter.ndim == 2:
            assert parameter.std().item() == pytest.approx(0.023, rel=0.03)
        else:
            assert (parameter == (name.endswith("norm_weight") and not zero_centered)).all()


def test_each_init_method_covers_its_weights():
    methods = {"init_method": lambda w: w.fill_(2), "output_layer_init_method": lambda w: w.fill_(3)}
    layer = ottava.TransformerLayer(**arguments("TransformerLayer"), **methods)
    for _ in range(2):
        for name, parameter in layer.named_parameters():
            if parameter.ndim == 2:
                assert (parameter == (3 if "proj" in name or "fc2" in name else 2)).all()
                parameter.detach().zero_()
        for module in (layer.self_attention.layernorm_qkv, layer.self_attention.proj, layer.layernorm_mlp):
            module.reset_parameters()
