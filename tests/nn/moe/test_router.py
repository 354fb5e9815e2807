"""Transformer Engine's `router`, on logits whose results can be worked out by hand."""

import pytest
import torch

from ottava.router import fused_compute_score_for_moe_aux_loss, fused_moe_aux_loss, fused_topk_with_score_function

ODDS = torch.tensor([[9.0, 1 / 9, 3.0, 4.0]])  # The sigmoids of their logarithms are 0.9, 0.1, 0.75 and 0.8.
DEFAULTS = {
    "topk": 2,
    "use_pre_softmax": False,
    "score_function": "softmax",
    **dict.fromkeys(("num_groups", "group_topk", "scaling_factor", "expert_bias")),
}
SIGMOID, ROOTS = {"score_function": "sigmoid"}, torch.tensor([10.0, 5.0]).log().sqrt()


def route(logits, **options):
    return fused_topk_with_score_function(logits, **DEFAULTS | options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [9 / 13, 0, 0, 4 / 13]),
        ({"use_pre_softmax": True, "scaling_factor": 2.0}, [162 / 145, 0, 0, 72 / 145]),
        (SIGMOID, [9 / 17, 0, 0, 8 / 17]),
        (SIGMOID | {"topk": 1}, [0.9, 0, 0, 0]),
        (SIGMOID | {"expert_bias": torch.tensor([0, 1.0, 0, 0])}, [0.9, 0.1, 0, 0]),
        (SIGMOID | {"num_groups": 2, "group_topk": 1}, [0, 0, 75 / 155, 80 / 155]),
        ({"score_function": "sqrtsoftplus"}, [ROOTS[0] / ROOTS.sum(), 0, 0, ROOTS[1] / ROOTS.sum()]),
    ],
)
def test_the_weights_and_the_map(options, expected):
    probs, routing_map = route(ODDS.log(), **options)
    torch.testing.assert_close(probs, torch.tensor([expected]))
    assert torch.equal(routing_map, probs > 0)


def test_gradients_reach_only_the_chosen_and_are_finite():
    logits = ODDS.log().requires_grad_()
    route(logits)[0][0, 0].backward()
    torch.testing.assert_close(logits.grad, torch.tensor([[36 / 169, 0, 0, -36 / 169]]))
    low = torch.tensor([[-200.0, 1.0, 2.0]], requires_grad=True)
    assert torch.autograd.grad(route(low, score_function="sqrtsoftplus")[0][0, 1], low)[0].isfinite().all()


def test_the_other_forms_of_the_map():
    logits = torch.tensor([[[0, 0, 2, 0, 0, 0, 0, 3, 0, 1]]], dtype=torch.bfloat16)
    probs, bits = route(logits, topk=3, routing_map_format="bitmap_u8")
    assert (probs.dtype, bits.dtype, bits.tolist()) == (torch.bfloat16, torch.uint8, [[[0b10000100, 0b10]]])
    indices = torch.empty(1, 1, 3, dtype=torch.int16)
    assert route(logits, topk=3, topk_indices=indices)[1] is indices and indices.tolist() == [[[7, 2, 9]]]


def test_the_balancing_loss():
    routing_map, scores = fused_compute_score_for_moe_aux_loss(ODDS.log().repeat(3, 1), 2, "sigmoid")
    torch.testing.assert_close(scores[0], torch.tensor([0.9, 0.1, 0.75, 0.8]) / 2.55)
    assert routing_map[0].tolist() == [True, False, False, True]
    for total in (3, torch.tensor(3)):
        assert fused_moe_aux_loss(scores, routing_map.sum(0), total, 4, 2, 0.1) == pytest.approx(0.1 * 2 * 1.7 / 2.55)
    assert fused_moe_aux_loss(torch.full((6, 4), 0.25), torch.full((4,), 3), 6, 4, 2, 0.1) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"topk": 5}, "topk is 5"),
        ({"score_function": "tanh"}, "score_function must be one of"),
        ({"expert_bias": torch.zeros(4)}, "needs the score_function"),
        ({"num_groups": 3, "group_topk": 1}, "must divide the 4 experts"),
        ({"num_groups": 4, "group_topk": 1}, "do not have topk=2 experts"),
        ({"routing_map_format": 2}, "routing_map_format must be one of"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        route(ODDS, **options)
