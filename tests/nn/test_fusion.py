"""How far a layer is fused, the reason that `report` gives for it, and subclasses of the modules."""

import copy

import pytest
import torch

import ottava
from harness.modules import build, step
from harness.released import converted


def ran(model, x, **call):
    model(x, **call)
    (path,) = ottava.report(model).paths
    return path.path, path.why


@pytest.mark.parametrize(
    ("options", "path", "why"),
    [
        ({}, "one node", ""),
        ({"qk_norm_type": "RMSNorm"}, "blocks", "it has QK norm"),
        ({"inner": 40}, "blocks", "a size is zero, or a width is not a multiple of 16"),
        ({"parallel_attention_mlp": True}, "modules", "its attention and its MLP run in parallel"),
        ({"apply_residual_connection_post_layernorm": True}, "modules", "a norm's output is returned"),
    ],
)
def test_the_path_of_a_layer_and_its_reason(options, path, why):
    assert ran(build("TransformerLayer", **options), torch.randn(5, 2, 64)) == (path, why)


def test_the_reason_follows_the_latest_call():
    layer, x = build("TransformerLayer"), torch.randn(5, 2, 64)
    with layer.self_attention.proj.register_forward_hook(lambda *_: None):
        assert ran(layer, x) == ("modules", "proj has a hook")
        assert "(model): not fully fused, because proj has a hook." in repr(ottava.report(layer))
    assert ran(layer, x) == ("one node", "")
    bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.zeros(5, 5)}
    assert ran(layer, x, **bias)[0] == "blocks"
    assert ottava.report(copy.deepcopy(layer)).paths == ()


@pytest.mark.filterwarnings("ignore:FP8 on the CPU")
def test_a_converted_mlp_takes_the_same_decision():
    model, x = converted(), torch.randn(5, 32)
    assert ran(model, x) == ("blocks", "")
    model[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    with pytest.warns(ottava.FallbackWarning, match="because up_proj has a hook"):
        assert ran(model, x) == ("modules", "up_proj has a hook")


class Annotated(ottava.LayerNormMLP):
    """Sets attributes before and after the constructor, as Megatron's subclasses do."""

    def __init__(self, *args, **kwargs):
        self.tp_size = 1
        super().__init__(*args, **kwargs)
        self.tp_size, self.tp_group, self.sequence_parallel = 1, None, False


class Halved(ottava.LayerNormMLP):
    def forward(self, x, is_first_microbatch=None):
        y, bias = super().forward(x, is_first_microbatch)
        return y / 2, bias / 2


def test_a_subclass_stays_fused_unless_it_has_its_own_forward():
    layer, x = build("TransformerLayer"), torch.randn(5, 2, 64)
    expected, state = step(layer, x), layer.layernorm_mlp.state_dict()
    for kind, path in ((Annotated, "one node"), (Halved, "modules")):
        layer.layernorm_mlp = kind(64, 96, return_bias=True, device="cpu")
        layer.layernorm_mlp.load_state_dict(state)
        assert ran(layer, x)[0] == path
        assert torch.equal(layer(x), expected["output"]) == (kind is Annotated)
