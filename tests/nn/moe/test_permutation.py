"""Transformer Engine's `moe_*` functions, against plain indexing."""

import pytest
import torch
import torch.nn.functional as F

import ottava

MASK = [[1, 0, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1], [0, 0, 0, 1], [1, 0, 0, 0]]
TOKENS, EXPERTS = [0, 2, 4, 0, 2, 2, 3], [0, 0, 0, 2, 2, 3, 3]  # Those of each sorted row.


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(found, expected, inputs):
    incoming = [torch.randn_like(y) for y in expected]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, incoming) for each in (found, expected)))


def merged(rows, weights):
    return rows.new_zeros(5, rows.shape[1]).index_add(
        0, torch.tensor(TOKENS, device=rows.device), rows * weights[:, None]
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32])
def test_a_mask_sorts_by_expert_and_then_by_token(kernel_device, dtype):
    (x, probs), mask = leaves(kernel_device, (5, 1030), (5, 4)), torch.tensor(MASK, dtype=dtype, device=kernel_device)
    rows, weights, row_id_map = ottava.moe_permute_with_probs(x, probs, mask, 7)
    assert_same_with_gradients((rows, weights), (x[TOKENS], probs[TOKENS, EXPERTS]), (x, probs))
    assert row_id_map.dtype == torch.int32 and row_id_map[:, -1].tolist() == [2, 0, 3, 1, 1]
    assert (row_id_map[2, :3].tolist(), row_id_map[2, 4:7].tolist()) == ([5, 4, 1], [3, 2, 0])
    assert all(map(torch.equal, ottava.moe_permute(x, mask, 7), (rows, row_id_map)))


@pytest.mark.parametrize("weighted", [False, True])
def test_unpermute_sums_each_tokens_rows(kernel_device, weighted):
    rows, probs = leaves(kernel_device, (7, 1030), (5, 4))
    _, row_id_map = ottava.moe_permute(probs, torch.tensor(MASK, device=kernel_device), 7)
    row_id_map[1, :-1] = row_id_map[3, 1:4] = row_id_map[3, 5:8] = 6  # Transformer Engine leaves these undefined.
    found = ottava.moe_unpermute(rows, row_id_map, probs if weighted else None, (5, 1030))
    expected = merged(rows, probs[TOKENS, EXPERTS] if weighted else torch.ones_like(rows[:, 0]))
    assert_same_with_gradients((found,), (expected,), (rows, probs)[: 1 + weighted])


def test_padding(kernel_device):
    (x, probs), mask = leaves(kernel_device, (5, 8), (5, 4)), torch.tensor(MASK, device=kernel_device)
    rows, weights, row_id_map, offsets, counts = ottava.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0), 4)
    real = [0, 1, 2, 4, 5, 8, 9]
    assert (offsets.tolist(), counts.tolist(), weights.nonzero().flatten().tolist()) == (
        [0, 1, 1, 3],
        [4, 0, 4, 4],
        real,
    )
    assert torch.equal(rows[real], x[TOKENS]) and rows.count_nonzero() == 7 * 8
    found = ottava.moe_unpermute(
        rows.where(rows != 0, torch.nan) * weights.detach()[:, None], row_id_map, probs, pad_offsets=offsets
    )
    own = probs[TOKENS, EXPERTS]
    assert_same_with_gradients((found,), (merged(x[TOKENS], own * own.detach()),), (x, probs))
    assert ottava.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0), 1)[3] is None


@pytest.mark.parametrize("kept", [0, 4])
def test_indices(kernel_device, kept):
    (x, probs), chosen = (
        leaves(kernel_device, (3, 8), (3, 2)),
        torch.tensor([[2, 0], [1, 2], [0, 5]], device=kernel_device),
    )
    rows, row_id_map = ottava.moe_permute(x, chosen, kept, map_type="index")
    assert torch.equal(rows, x[[0, 2, 1, 0, 1, 2][: kept or None]])
    assert row_id_map.tolist() == ([3, 2, 1, 0, -1, -1] if kept else [3, 2, 1, 0, 4, 5])
    found = ottava.moe_unpermute(rows, row_id_map, probs, map_type="index")
    expected = x * (probs * (row_id_map.view(2, 3).t() >= 0)).sum(1, keepdim=True)
    assert_same_with_gradients((found,), (expected,), (x, probs))
    assert torch.equal(ottava.moe_unpermute(rows, row_id_map, map_type="index")[:3], x)


def test_chunks(kernel_device):
    (x, probs), sizes, order = (
        leaves(kernel_device, (7, 8), (7,)),
        torch.tensor([2, 0, 4, 1]),
        torch.tensor([3, 1, 0, 2]),
    )
    found = ottava.moe_sort_chunks_by_index_with_probs(x, probs, sizes.to(kernel_device), order.to(kernel_device))
    assert_same_with_gradients(found, tuple(each.roll(1, 0) for each in (x, probs)), (x, probs))
    assert torch.equal(ottava.moe_sort_chunks_by_index(x, sizes, order), found[0])


def test_a_second_derivative_is_right_or_refused(kernel_device):
    (x, probs), mask = leaves(kernel_device, (5, 8), (5, 4)), torch.tensor(MASK, device=kernel_device)
    rows, weights, row_id_map = ottava.moe_permute_with_probs(x, probs, mask, 7)

    def gradients(sums, weights):
        return torch.autograd.grad(sums.pow(3).sum() + weights.pow(3).sum(), (x, probs), create_graph=True)

    found = gradients(ottava.moe_unpermute(rows, row_id_map), weights)
    assert_same_with_gradients(found, gradients(x * mask.sum(1, keepdim=True), probs[TOKENS, EXPERTS]), (x, probs))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradients(ottava.moe_unpermute(x[TOKENS], row_id_map, probs), probs)


def test_no_tokens(kernel_device):
    x, probs = leaves(kernel_device, (0, 8), (0, 4))
    rows, weights, row_id_map = ottava.moe_permute_with_probs(x, probs, probs > 0, 0)
    y = ottava.moe_unpermute(rows, row_id_map, probs)
    assert (y.shape, weights.shape) == ((0, 8), (0,)) and torch.autograd.grad(y.sum(), x)[0].shape == (0, 8)


def test_too_small_a_result_on_the_device_drops_rows(kernel_device, monkeypatch):
    x, mask = torch.randn(5, 8, device=kernel_device), torch.tensor(MASK, device=kernel_device)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    rows, row_id_map = ottava.moe_permute(x, mask, 3)
    assert torch.equal(rows, x[::2])
    assert torch.equal(ottava.moe_unpermute(rows, row_id_map), x * mask[:, :1])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, m: ottava.moe_permute(x, m, 6), ValueError, "routing_map has 7 choices"),
        (lambda x, m: ottava.moe_permute(x[1:], m, 7), ValueError, r"must be \[5, width\]"),
        (lambda x, m: ottava.moe_permute(x, m, -1, map_type="index"), ValueError, "must not be negative"),
        (lambda x, m: ottava.moe_permute(x, m - 7, 0, map_type="index"), IndexError, "but it has -"),
        (lambda x, m: ottava.moe_permute(x.double(), m, 7), TypeError, "not torch.float64"),
        (lambda x, m: ottava.moe_permute_with_probs(x, x, m, 7), ValueError, r"probs must have shape \[5, 4\]"),
        (
            lambda x, m: ottava.moe_permute_and_pad_with_probs(x, m, m, m.sum(0).flip(0), 4),
            ValueError,
            "routing_map has",
        ),
        (lambda x, m: ottava.moe_unpermute(x, ottava.moe_permute(x, m, 7)[1]), IndexError, "from -1 to 4"),
        (lambda x, m: ottava.moe_unpermute(x, F.pad(m, (0, 1)), restore_shape=(6, 8)), ValueError, "restore_shape"),
        (lambda x, m: ottava.moe_sort_chunks_by_index(x, m.sum(0), m[0]), ValueError, "sum to the input's 5 rows"),
        (lambda x, m: ottava.moe_sort_chunks_by_index(x, m[2] + m[0], m[0]), ValueError, "each of the 4 chunks once"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.randn(5, 8), torch.tensor(MASK))
