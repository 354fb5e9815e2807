"""The kernels that work out which row goes where, and those that move rows, against plain Python and the reference."""

import pytest
import torch

from harness.modules import assert_equal
from ottava._core.groups import Runs
from ottava._ops import reference_grouped

grouped = pytest.importorskip("ottava._ops.cuda.grouped")
BOTH = pytest.mark.parametrize("ops", [grouped, reference_grouped], ids=["kernels", "reference"])


@BOTH
def test_a_layout(kernel_device, ops):
    chosen = torch.tensor([[2, 0], [-1, 2], [3, 2], [-7, 2**40]], device=kernel_device)
    groups = ops.lay_out(Runs.of_choices(chosen, 3)._replace(height=10, alignment=2))
    assert {name: x.tolist() for name, x in groups._asdict().items()} == {
        "counts": [1, 0, 3],
        "largest_first": [2, 0, 1],
        "starts": [0, 2, 2, 6],
        "firsts": [0, 1, 1, 4],
        "owners": [0, 2, 2, 3, 3],
        "sources": [1, -1, 0, 3, 5, -1, -1, -1, -1, -1],
        "places": [[2, 0], [-1, 3], [-1, 4], [-1, -1]],
    }


@pytest.mark.parametrize(("tokens", "count"), [(0, 3), (1500, 2), (90, 257)])
def test_the_layout_of_choices(kernel_device, tokens, count):
    runs = Runs.of_choices(torch.randint(-1, count + 1, (tokens, 3), device=kernel_device), count)
    assert_equal(grouped.lay_out(runs), reference_grouped.lay_out(runs))


@pytest.mark.parametrize("counts", [(1100, 0, 128, 128, 1), (0, 0), (5, -3, 2**62, 2**62, 7), (3000, 1)])
def test_the_layout_of_counts_that_may_be_wrong(kernel_device, counts):
    runs = Runs.of_counts(torch.tensor(counts, device=kernel_device), 1400)
    assert_equal(grouped.lay_out(runs), reference_grouped.lay_out(runs))


@BOTH
@pytest.mark.parametrize(
    ("sizes", "order", "expected"),
    [
        ((2, 0, 1100, 1), (3, 2, 1, 0), [1102, *range(2, 1102), 0, 1]),
        ((2, 1, -4), (1, 7, 2), [2, -1, -1]),
        ((3, 2**62), (0, 0), [0, 1, 2, 0]),
    ],
    ids=["right", "out of range", "overrunning"],
)
def test_reordered_chunks(kernel_device, ops, sizes, order, expected):
    sizes, order = (torch.tensor(x, device=kernel_device) for x in (sizes, order))
    assert ops.reorder(sizes, order, len(expected)).tolist() == expected


@BOTH
def test_inverted_places(kernel_device, ops):
    places = torch.tensor([[3, -1], [0, 4], [-9, 1]], dtype=torch.int32, device=kernel_device)
    assert ops.invert(places, 4).tolist() == [2, 5, -1, 0]


@pytest.mark.parametrize(("row", "dtype"), [((), torch.float64), ((1,), torch.float32), ((300,), torch.bfloat16)])
def test_a_source_out_of_range_takes_zeros(kernel_device, row, dtype):
    x = torch.randn(20, *row, device=kernel_device).to(dtype)
    sources = torch.arange(-3, 44, dtype=torch.int32, device=kernel_device)
    found = grouped.take(x, sources, 2)
    assert torch.equal(found[3:43], x.repeat_interleave(2, 0)) and not found[:3].any() and not found[43:].any()
    if row:
        weights = torch.randn(20, 2, device=kernel_device)
        assert_equal(*(ops.take(x, sources, 2, weights) for ops in (grouped, reference_grouped)))
        torch.testing.assert_close(*(ops.row_dots(found, x, sources, 2) for ops in (grouped, reference_grouped)))
