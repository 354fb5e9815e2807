"""The kernels over several tiles, against their references. `test_options.py` holds each option to the reference."""

import pytest
import torch

from harness.compare import distance
from harness.exact_attention import totals
from ottava._core.specs import Dropout, Rotary
from ottava._ops.pattern import Cache, Pattern, Side
from ottava._ops.reference import attention as reference
from ottava._runtime import hardware
from ottava._runtime.hardware import Chip

cuda = pytest.importorskip("ottava._ops.cuda.attention")
tiles = pytest.importorskip("ottava._ops.cuda.attention_tiles")


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """Short sequences then have inner blocks, edge blocks on both sides, and blocks that are skipped."""
    monkeypatch.setattr(tiles, "tiling", lambda *_: tiles.Tiling(*[tiles.tile(32, 16, 4, 2)] * 3))
    monkeypatch.setattr(tiles, "decode_tile", lambda *_: tiles.tile(16, 16, 4, 2))


def padding(size, *gaps):
    mask = torch.zeros(1, size, dtype=torch.bool)
    for gap in gaps:
        mask[0, slice(*gap)] = True
    return Side(padding=mask)


def both(side, **fields):
    return Pattern(side, side, **fields)


def on(device, x):
    if isinstance(x, tuple):
        return type(x)._make(on(device, part) for part in x)
    return x.to(device) if torch.is_tensor(x) else x


def tensors(device, batch, queries, keys, heads=2, groups=1):
    shapes = (heads, queries), (groups, keys), (groups, keys), (heads, queries)
    return [torch.randn(batch, *shape, 16, device=device) for shape in shapes]


RANDOM = torch.Generator().manual_seed(0)
PATTERNS = {
    "window": (120, 120, Pattern(window_left=70, window_right=0)),
    "window from the end": (50, 130, Pattern(window_left=60, window_right=9, bottom_right=True)),
    "queries without keys": (100, 50, Pattern(window_right=0, bottom_right=True)),
    "padding at both ends": (120, 120, both(padding(120, (0, 35), (101, 120)), window_right=0)),
    "a hole in an inner block": (70, 70, both(padding(70, (20, 22)))),
    "packed": (140, 140, both(Side(totals(70, 3, 20), totals(75, 3, 22) + 5), window_right=0)),
    "bias of keys": (40, 40, Pattern(bias=torch.randn(1, 2, 1, 40, generator=RANDOM), window_right=0)),
    "whole bias": (
        40,
        40,
        Pattern(bias=torch.randn(1, 1, 40, 40, generator=RANDOM).mT, window_left=9, offsets=torch.ones(2)),
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_both_passes_match_the_reference(name, kernel_device):
    queries, keys, pattern = PATTERNS[name]
    heads = 2 if pattern.bias is not None or name == "packed" else 1
    pattern, (*inputs, grad) = (
        on(kernel_device, pattern._replace(scale=0.3)),
        tensors(kernel_device, 1, queries, keys, heads),
    )
    dropout = Dropout(torch.tensor(2**40 + 5, device=kernel_device), 0.25) if heads == 2 else None

    def run(ops):
        made = ops.forward(*inputs, pattern, dropout)
        return made[0], *ops.backward(grad, *inputs, pattern, dropout, made, True)

    for ours, expected in zip(run(cuda), run(reference), strict=True):
        assert (ours is None) == (expected is None)
        assert ours is None or distance(ours, expected) < 2e-6


def test_more_sequences_than_one_round_of_the_search_covers(kernel_device):
    lengths = totals(*[1, 0, 2] * 11, 3).to(kernel_device)
    arguments = *tensors(kernel_device, 1, 40, 40, heads=1)[:3], both(Side(lengths, lengths)), None
    assert distance(cuda.forward(*arguments)[0], reference.forward(*arguments)[0]) < 2e-6


DECODING = [
    {},
    {"window_left": 40, "offsets": torch.randn(3, generator=RANDOM), "slopes": torch.rand(3, 3, generator=RANDOM) / 9},
    {"bias": torch.randn(3, 3, 1, 100, generator=RANDOM), "softcap": 2.0},
]


@pytest.mark.parametrize("num_sms", [1, 12])
@pytest.mark.parametrize("fields", DECODING, ids=["plain", "window and alibi", "bias"])
def test_decoding_matches_the_reference_however_it_is_split(fields, num_sms, kernel_device, monkeypatch):
    capability = hardware.chip(kernel_device.index).capability
    monkeypatch.setattr(hardware, "chip", lambda index: Chip(capability, num_sms))
    pattern = Pattern(
        Side(totals(1, 1, 0)), Side(totals(90, 3, 7)), window_right=0, bottom_right=True, scale=0.3, **fields
    )
    query, *stored, _ = tensors(kernel_device, 3, 1, 100, heads=3)
    new, angles = torch.randn(2, 3, 1, 1, 16, device=kernel_device), torch.rand(2, 100, 8, device=kernel_device)

    def run(ops):
        cache, rotary = Cache(*(x.clone() for x in stored)), Rotary(*angles, False)
        return ops.attend_to_cache(query[:, None], *new, cache, on(kernel_device, pattern), rotary, None), *cache[:2]

    for ours, expected in zip(run(cuda), run(reference), strict=True):
        assert distance(ours, expected) < 2e-6


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("lengths", [(0, 90, 9999), (-50, 30, 10), (2**31 - 1, -(2**31), 7)], ids=str)
def test_wild_lengths_touch_nothing_outside_the_tensors(lengths, packed, kernel_device, new_memory_holds):
    """The inputs lie inside a buffer of NaN. Such lengths may leave rows of the results unwritten."""
    new_memory_holds(0.0)
    lengths, batch = torch.tensor(lengths, dtype=torch.int32, device=kernel_device), 1 if packed else 2
    buffer = torch.full((batch, 1, 300, 16), torch.nan, device=kernel_device)
    x = buffer[:, :, 130:170].normal_()
    pattern = both(Side(lengths, lengths if packed else None))
    made = cuda.forward(x, x, x, pattern, None)
    for result in (made[0], *cuda.backward(x, x, x, x, pattern, None, made, False)[:3]):
        assert result.isfinite().all()
