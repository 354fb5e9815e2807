"""Context parallelism and the loss over shared classes, on real ranks, against one rank that has everything."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ottava
from harness.modules import build
from harness.ranks import counting_bytes, on_ranks
from ottava._nn.context_parallel import thd_get_partitioned_indices

LENGTH, BOUNDS = 48, torch.tensor([0, 16, 16, 40], dtype=torch.int32)  # One sequence is empty, and 8 tokens are unused.
REAL = torch.tensor([0, 13, 13, 37], dtype=torch.int32)
PACKED = {"attn_mask_type": "padding_causal", "cu_seqlens_q": REAL, "cu_seqlens_q_padded": BOUNDS}


def own_tokens(rank, size, bounds=(0,)):
    """Transformer Engine's order, written out."""
    chunks = [
        torch.arange(start, end).view(2 * size, -1) for start, end in zip(bounds, [*bounds[1:], LENGTH], strict=True)
    ]
    return torch.cat([each[[rank, -1 - rank]].flatten() for each in chunks])


def summed(x):
    dist.all_reduce(x := x.clone())
    return x


def compare(module, group, inputs, own, dim, learned=(), local=None, **options):
    """`inputs` have tokens along `dim`. `local` has the options that differ when a rank has only its `own` tokens."""
    shared, results = copy.deepcopy(module), []
    shared.set_context_parallel_group(group, None, None, "a2a+p2p" if isinstance(group, list) else "p2p")
    shared = copy.deepcopy(shared)
    for each, tokens, given in ((module, torch.arange(LENGTH), options), (shared, own, options | (local or {}))):
        y = each(*(x.index_select(dim, tokens) for x in inputs), **given)
        results.append((y, torch.autograd.grad(y.sin().sum(), [*inputs, *learned, *each.parameters()])))
    (whole, expected), (part, found) = results
    torch.testing.assert_close(
        (part, tuple(map(summed, found))), (whole.index_select(dim, own), expected), rtol=1e-4, atol=1e-4
    )
    return shared


def attention(rank, group):
    own, packed = own_tokens(rank, 4), own_tokens(rank, 4, BOUNDS.tolist())
    for heads, groups in ((8, 4), (8, 2), (6, 2), (3, 3)):  # The last three repeat keys, and the last two pad heads.
        module = ottava.DotProductAttention(heads, (8, 4), groups, softmax_type="learnable", device="cpu")
        module.softmax_offset.data.normal_()
        qkv = [torch.randn(LENGTH, 2, n, dim, requires_grad=True) for n, dim in ((heads, 8), (groups, 8), (groups, 4))]
        compare(module, group, qkv, own, 0, window_size=(7, 0), core_attention_bias_type="alibi")
        compare(module, group, [x[:, 0] for x in qkv], packed, 0, qkv_format="thd", **PACKED)
    counted, heads = ottava.DotProductAttention(8, 8, 4, device="cpu"), [torch.ones(12, 2, n, 8) for n in (8, 4, 4)]
    counted.set_context_parallel_group(dist.group.WORLD)
    with counting_bytes() as counts:
        counted(*(x.requires_grad_() for x in heads)).sum().backward()
    assert counts == {"all_to_all": 2 * sum(x.nbytes for x in (*heads, heads[0]))}
    bias, mask = torch.randn(1, 3, LENGTH, LENGTH, requires_grad=True), torch.rand(2, 1, LENGTH, LENGTH) < 0.3
    options = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias, "attention_mask": mask}
    local = {"core_attention_bias": bias[:, :, own], "attention_mask": mask[:, :, own]}
    options |= {"qkv_format": "bshd", "attn_mask_type": "arbitrary"}
    compare(module, group, [x.transpose(0, 1) for x in qkv], own, 1, [bias], local, **options)


def layers(rank):
    angles, x = ottava.RotaryPositionEmbedding(16)(LENGTH).cpu(), torch.randn(LENGTH, 2, 64, requires_grad=True)
    layer = compare(build("TransformerLayer"), dist.group.WORLD, [x], own_tokens(rank, 4), 0, rotary_pos_emb=angles)
    assert "context parallelism" in repr(ottava.report(layer))
    with pytest.raises(RuntimeError, match="without its cp_group"):
        pickle.loads(pickle.dumps(layer))(x)
    with pytest.raises(ValueError, match="multiple of 8"):
        layer(x[:3])
    layer.set_context_parallel_group(None)
    assert torch.equal(layer(x)[:3], layer(x * (torch.arange(LENGTH) < 3)[:, None, None])[:3])
    packed = build("MultiheadAttention", qkv_format="thd")
    compare(
        packed, dist.group.WORLD, [x[:, 0]], own_tokens(rank, 4, BOUNDS.tolist()), 0, rotary_pos_emb=angles, **PACKED
    )


def loss(rank):
    logits, target = torch.randn(3, 5, 40) * 4, torch.randint(10, 30, (3, 5))
    target[0, :2], weights = -7, torch.randn(3, 5)
    for smoothing in (0.2, 0.0):
        if not smoothing:  # Masked classes: the first of a shard, and a whole shard.
            logits[..., 0], logits[..., 30:] = -1e9, -torch.inf
        whole = logits.clone().requires_grad_()
        expected = F.cross_entropy(whole.mT, target, ignore_index=-7, reduction="none", label_smoothing=smoothing)
        found = ottava.parallel_cross_entropy(whole.chunk(4, 2)[rank], target, smoothing, False, dist.group.WORLD, -7)
        grads = [torch.autograd.grad(y, whole, weights)[0] for y in (found, expected)]
        torch.testing.assert_close((found, summed(grads[0])), (expected, grads[1]))
        mean = ottava.parallel_cross_entropy(logits, target.flatten(), smoothing, True, ignore_idx=-7)
        torch.testing.assert_close(mean, expected.sum() / 13)
    with pytest.raises(IndexError, match="40 classes"):
        ottava.parallel_cross_entropy(logits[..., :10], target.abs() + 30, dist_process_group=dist.group.WORLD)


def everything(rank):
    attention(rank, dist.group.WORLD)
    mesh = dist.init_device_mesh("cpu", (2, 2))
    attention(rank, [mesh.get_group(1), mesh.get_group(0)])
    layers(rank)
    loss(rank)


@pytest.mark.slow
def test_four_ranks_match_one():
    on_ranks(4, everything)


@pytest.mark.parametrize("packed", [False, True])
def test_a_rank_rotates_its_tokens_by_their_own_positions(device, packed):
    angles, x = ottava.RotaryPositionEmbedding(8)(LENGTH), torch.randn(LENGTH, 2, 3, 8, device=device)
    x, options = (x[:, 0], {"tensor_format": "thd", "cu_seqlens": BOUNDS.to(device)}) if packed else (x, {})
    own = own_tokens(1, 4, BOUNDS.tolist() if packed else (0,))
    found = ottava.apply_rotary_pos_emb(x[own], angles, cp_size=4, cp_rank=1, **options)
    assert torch.equal(found, ottava.apply_rotary_pos_emb(x, angles, **options)[own])
    assert thd_get_partitioned_indices(BOUNDS, LENGTH, 4, 1).tolist() == own_tokens(1, 4, BOUNDS.tolist()).tolist()
