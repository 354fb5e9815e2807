"""Attention and the layer around it in FP64, one sequence at a time, with every mask written out."""

import itertools
import math

import torch
import torch.nn.functional as F


def totals(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def padding(*rows):
    """A mask `[batch, 1, 1, tokens]` from pictures of its rows, in which a dot is padding."""
    return torch.tensor([[mark == "." for mark in row] for row in rows])[:, None, None]


def batch_first(x, qkv_format):
    return {"bshd": x, "sbhd": x.transpose(0, 1), "thd": x[None]}[qkv_format]


def from_batch_first(x, qkv_format):
    return x[0] if qkv_format == "thd" else batch_first(x, qkv_format)


def sequences(x, options, side, mask=None):
    """For each sequence of `x`, its row of the batch and the indices of its real tokens."""
    name = f"cu_seqlens_{side}" if f"cu_seqlens_{side}" in options else "cu_seqlens_q"
    lengths = options.get(name)
    if options.get("qkv_format") == "thd":
        starts = options.get(f"{name}_padded", lengths).tolist()
        return [(0, list(range(at, at + n))) for at, n in zip(starts, lengths.diff().tolist(), strict=False)]
    lengths = [x.shape[1]] * len(x) if lengths is None else lengths.diff().tolist()
    hidden = [[False] * x.shape[1]] * len(x) if mask is None else mask.flatten(1).tolist()
    return [(row, [i for i in range(n) if not hidden[row][i]]) for row, n in enumerate(lengths)]


def alibi_slopes(heads):
    n = 2 ** math.floor(math.log2(heads))
    slopes = [2 ** (-8 * k / n) for k in range(1, n + 1)] + [2 ** (-4 * k / n) for k in range(1, 2 * n, 2)]
    return torch.tensor(slopes[:heads], dtype=torch.float64)


def attention(query, key, value, options, offset=None):
    """`options` has the arguments of `DotProductAttention` and its `forward`. It computes in the inputs' dtype."""
    qkv_format, kind = options.get("qkv_format", "sbhd"), options.get("attn_mask_type", "causal")
    query, key, value = (batch_first(x, qkv_format) for x in (query, key, value))
    batch, size, heads, dim = query.shape
    key, value = (x.repeat_interleave(heads // x.shape[2], 2) for x in (key, value))
    full = batch, heads, size, key.shape[1]
    mask, pads = options.get("attention_mask"), (None, None)
    if isinstance(mask, tuple):
        mask, pads = None, mask
    elif "padding" in kind:
        mask, pads = None, (None if options.get("attention_type") == "cross" else mask, mask)
    left, right = options.get("window_size") or (-1, -1)
    right = 0 if "causal" in kind else right
    from_end = "bottom_right" in kind if "causal" in kind else options.get("bottom_right_diagonal") in (None, True)
    bias_type, cap = options.get("core_attention_bias_type"), options.get("softcap")
    if options.get("softmax_type") == "off-by-one":
        offset = query.new_zeros(heads)

    out = query.new_zeros(batch, size, heads, value.shape[3])
    both = zip(sequences(query, options, "q", pads[0]), sequences(key, options, "kv", pads[1]), strict=True)
    for number, ((row, i), (_, j)) in enumerate(both):
        if not i or not j:
            continue
        shift = j[-1] - i[-1] if from_end else j[0] - i[0]
        i, j = torch.tensor(i, device=query.device), torch.tensor(j, device=query.device)
        ahead = j - (i[:, None] + shift)
        scores = torch.einsum("ihd,jhd->hij", query[row, i], key[row, j])
        bias = options["core_attention_bias"].expand(full)[row][:, i][..., j] if "scale" in (bias_type or "") else 0
        scores = (scores + (bias if bias_type == "pre_scale_bias" else 0)) * options.get("softmax_scale", dim**-0.5)
        scores = cap * torch.tanh(scores / cap) if cap else scores
        scores = scores + (bias if bias_type == "post_scale_bias" else 0)
        if bias_type == "alibi":
            slopes = options.get("alibi_slopes", alibi_slopes(heads)).to(scores)
            scores = scores - (slopes if slopes.ndim == 1 else slopes[number])[:, None, None] * ahead.abs()
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        hidden = hidden if mask is None else hidden | mask.expand(full)[row][:, i][..., j]
        scores = scores.masked_fill(hidden, -math.inf)
        peak = scores.detach().amax(2, keepdim=True).nan_to_num(neginf=0)
        weights = (scores - peak).exp()
        total = weights.sum(2, keepdim=True) + (0 if offset is None else (offset[:, None, None] - peak).exp())
        out[row, i] = torch.einsum("hij,jhd->ihd", (weights / (total + (total == 0))).to(value), value[row, j])
    return from_batch_first(out.flatten(2), qkv_format)


def rotated(x, angles, options, side="q", past=None):
    qkv_format = options.get("qkv_format", "sbhd")
    x, width = batch_first(x, qkv_format), angles.shape[3]
    positions = torch.arange(x.shape[1]).repeat(len(x), 1)
    if qkv_format == "thd":
        positions[:] = 0
        for number, (_, tokens) in enumerate(sequences(x, options, side)):
            positions[0, tokens] = torch.arange(len(tokens)) + (0 if past is None else past[number])
    elif past is not None:
        positions += torch.tensor(past)[:, None]
    angle, channels = angles[positions, 0].to(x), torch.arange(width)
    pairs = options.get("rotary_pos_interleaved")
    first, second = channels.view(-1, 2).T if pairs else channels.view(2, -1)
    y = x.clone()
    y[..., first] = x[..., first] * angle[..., first].cos() - x[..., second] * angle[..., first].sin()
    y[..., second] = x[..., second] * angle[..., second].cos() + x[..., first] * angle[..., second].sin()
    return from_batch_first(y, qkv_format)


def _within(parameters, child):
    return {name.removeprefix(f"{child}."): p for name, p in parameters.items() if name.startswith(f"{child}.")}


def _norm(x, p, prefix, eps):
    if f"{prefix}bias" in p:
        return F.layer_norm(x, x.shape[-1:], p[f"{prefix}weight"], p[f"{prefix}bias"], eps)
    return F.rms_norm(x, x.shape[-1:], p[f"{prefix}weight"], eps)


def _heads(x, p, counts, options):
    """The projections of `x` whose names and numbers of heads are in `counts`."""
    if "weight" not in p:
        return [F.linear(x, p[f"{n}_weight"], p[f"{n}_bias"]).unflatten(-1, (k, -1)) for n, k in counts.items()]
    y, sizes = F.linear(x, p["weight"], p["bias"]), list(counts.values())
    if not options.get("qkv_weight_interleaved", True):
        return y.unflatten(-1, (sum(sizes), -1)).split(sizes, -2)
    shares = [size // sizes[-1] for size in sizes]
    return [part.flatten(-3, -2) for part in y.unflatten(-1, (sizes[-1], sum(shares), -1)).split(shares, -2)]


def multihead(x, p, options):
    """The output, and the input of the first projection."""
    heads = options["num_attention_heads"]
    groups = options.get("num_gqa_groups", heads)
    first = next(filter(None, (_within(p, n) for n in ("qkv", "layernorm_qkv", "query_layer", "layernorm_query"))))
    x = _norm(x, first, "layer_norm_", 1e-5) if "layer_norm_weight" in first else x
    if options.get("attention_type") == "cross":
        (query,) = _heads(x, first, {"query": heads}, options)
        key, value = _heads(
            options["encoder_output"], _within(p, "key_value"), {"key": groups, "value": groups}, options
        )
    else:
        query, key, value = _heads(x, first, {"query": heads, "key": groups, "value": groups}, options)

    def normed(t, name):
        eps = options.get("qk_norm_eps", 1e-6)
        if options.get("qk_norm_type") == "L2Normalization":
            return t / (t.square().sum(-1, keepdim=True) + eps).sqrt()
        return _norm(t, p, name, eps) if "qk_norm_type" in options else t

    def placed(t, name, side):
        if "rotary_pos_emb" not in options:
            return normed(t, name)
        if options.get("qk_norm_before_rope"):
            return rotated(normed(t, name), options["rotary_pos_emb"], options, side)
        return normed(rotated(t, options["rotary_pos_emb"], options, side), name)

    query, key = placed(query, "q_norm.", "q"), placed(key, "k_norm.", "kv")
    context = attention(query, key, value, options, p.get("core_attention.softmax_offset"))
    return F.linear(context, p["proj.weight"], p["proj.bias"]), x


def layer(x, p, options):
    options = options | {"qkv_format": options.get("attn_input_format", "sbhd")}
    post_norm, mlp = options.get("apply_residual_connection_post_layernorm"), _within(p, "layernorm_mlp")

    def feed_forward(x):
        normed = _norm(x, mlp, "layer_norm_", 1e-5)
        inner = F.gelu(F.linear(normed, mlp["fc1_weight"], mlp["fc1_bias"]), approximate="tanh")
        return F.linear(inner, mlp["fc2_weight"], mlp["fc2_bias"]), normed

    own = {name: option for name, option in options.items() if "_kv" not in name}
    own["attn_mask_type"] = options.get("self_attn_mask_type", "causal")
    y, normed = multihead(x, _within(p, "self_attention"), own)
    if options.get("parallel_attention_mlp"):
        return x + y + feed_forward(x)[0]
    x = y + (normed if post_norm else x)
    if options.get("layer_type") == "decoder":
        cross = {name: options.get(f"enc_dec_{name}") for name in ("window_size", "bottom_right_diagonal")}
        cross["attn_mask_type"] = options.get("enc_dec_attn_mask_type", "no_mask")
        cross |= {"attention_type": "cross", "attention_mask": options.get("enc_dec_attn_mask")}
        y, normed = multihead(x, _within(p, "inter_attention"), options | cross)
        x = y + (normed if post_norm else x)
    y, normed = feed_forward(x)
    x = y + (normed if post_norm else x)
    return _norm(x, p, "layernorm.", 1e-5) if options.get("output_layernorm") else x
